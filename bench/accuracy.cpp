// What each cache format costs in accuracy: float64 attention over the rows that `append` wrote, against
// float64 attention over the values that it was given. No kernel's own rounding enters.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <type_traits>
#include <vector>

#include "../examples/support/random.hpp"
#include "mla/mla.hpp"
#include "mla/reference.hpp"

namespace {

constexpr int length = 4096;
constexpr int heads = 64;
constexpr int latent = 512;
constexpr int width = 576;

struct inputs {
  const char* name;
  float sm_scale;
  std::vector<mla::bf16> q;
  std::vector<mla::bf16> rows;
};

std::vector<mla::bf16> normal(int rows, std::uint64_t seed) {
  const support::buffer<mla::bf16> values(std::int64_t{rows} * width);
  support::fill_normal(values, seed);
  return values.to_host();
}

/// Multiplies every 64th column.
std::vector<mla::bf16> with_outliers(std::vector<mla::bf16> values, float factor) {
  for (std::size_t i = 0; i < values.size(); i += 64)
    values[i] = mla::from_float<mla::bf16>(mla::to_float(values[i]) * factor);
  return values;
}

template <class Format>
struct config : mla::default_config {
  using cache = Format;
};

/// [heads, latent]. fp8 gets the scale that dynamic quantisation would find.
template <class Format>
std::vector<double> attend_through(const inputs& data) {
  const support::buffer<std::byte> rows(std::int64_t{length} * mla::packed_row_bytes<config<Format>>);
  const support::buffer<std::byte> block_scales(std::int64_t{length} *
                                                mla::packed_scale_bytes<config<Format>>);
  std::vector<std::int32_t> slots(length);
  std::iota(slots.begin(), slots.end(), 0);
  float scale = 1;
  if constexpr (std::is_same_v<Format, mla::fp8_e4m3fn> || std::is_same_v<Format, mla::fp8_e4m3fnuz>) {
    std::vector<Format> unused(data.rows.size());
    support::check(mla::cpu::quantize(mla::quantize_args<mla::bf16, Format>{
        data.rows.data(), unused.data(), std::ssize(unused), nullptr, &scale}));
  }

  mla::append_args<config<Format>> append;
  append.tokens = length;
  append.latent = {data.rows.data(), width};
  append.rope = {data.rows.data() + latent, width};
  append.slots = slots.data();
  append.cache = mla::packed_cache<config<Format>>(rows.data(), length, 1, block_scales.data());
  append.cache.scale = &scale;
  support::check(mla::cpu::append(append));

  const std::int32_t indptr[] = {0, length};
  mla::decode_args<config<Format>> args;
  args.batch = args.tokens = 1;
  args.heads = heads;
  args.q = mla::packed_query<config<Format>>(data.q.data(), heads);
  args.cache = append.cache;
  args.pages = {indptr, slots.data(), length};
  args.sm_scale = data.sm_scale;
  std::vector<double> out;
  for (const mla::reference::row& row : mla::reference::attend(args, 0))
    out.insert(out.end(), row.out.begin(), row.out.end());
  return out;
}

double relative_error(const std::vector<double>& got, const std::vector<double>& exact) {
  double squared_error = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) squared_error += (got[i] - exact[i]) * (got[i] - exact[i]);
  return std::sqrt(squared_error / std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0));
}

void print_row(const inputs& data) {
  const std::vector<double> exact = attend_through<mla::bf16>(data);
  std::printf("| %s | %.4f | %.3f | %.3f | %.3f | %.3f |\n", data.name, data.sm_scale,
              relative_error(attend_through<mla::fp8_e4m3fn>(data), exact),
              relative_error(attend_through<mla::fp8_e4m3fnuz>(data), exact),
              relative_error(attend_through<mla::ds_v32>(data), exact),
              relative_error(attend_through<mla::mxfp4>(data), exact));
}

}  // namespace

int main() {
  return support::run_main([] {
    std::puts("| Values | `sm_scale` | e4m3fn | e4m3fnuz | `ds_v32` | MXFP4 |\n|---|---|---|---|---|---|");
    const std::vector<mla::bf16> q = normal(heads, 1);
    const std::vector<mla::bf16> rows = normal(length, 2);
    for (const float sm_scale : {0.0F, 1.0F / 24, 0.1352F}) print_row({"N(0,1)", sm_scale, q, rows});
    // Dividing q's columns leaves the logits as they were.
    print_row({"with outliers", 0.1352F, with_outliers(q, 1.0F / 16), with_outliers(rows, 16)});
    return 0;
  });
}
