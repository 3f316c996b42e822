// A user's first program: over one cached token, the output is that token's latent part.
#include <cstdint>
#include <cstdio>
#include <mla/mla.hpp>
#include <vector>

static_assert(MLA_VERSION >= 100);

int main() {
  using config = mla::default_config;
  const std::vector<mla::bf16> q(576);
  const std::vector<mla::bf16> row(576, mla::from_float<mla::bf16>(3.0F));
  std::vector<mla::bf16> out(512);
  const std::int32_t indptr[] = {0, 1};
  const std::int32_t indices[] = {0};

  mla::decode_args<config> args;
  args.batch = args.tokens = args.heads = args.splits = 1;
  args.q = mla::packed_query<config>(q.data(), 1);
  args.cache = mla::packed_cache<config>(row.data(), 1, 1);
  args.pages = {.indptr = indptr, .indices = indices, .index_count = 1};
  args.out = mla::packed_output<config>(out.data(), 1);
  args.sm_scale = 0.1352F;
  const mla::status status = mla::cpu::decode(args);
  std::puts(status.message().c_str());
  return status.ok() && mla::to_float(out[511]) == 3.0F ? 0 : 1;
}
