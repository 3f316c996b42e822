// The names and the bytes that serve DeepSeek V4 and V4.1, windows and interleaved shards.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <mla/mla.hpp>
#include <type_traits>
#include <vector>

namespace {

static_assert(!mla::default_config::sliding_window && mla::default_config::shard_interleave == 1);
static_assert(mla::decode_args<>{}.window == 0 && mla::context_shard{}.interleave == 1 &&
              mla::context_shard{0, 2, nullptr, 4}.interleave == 4);
static_assert(mla::top_k{.slots = nullptr, .k = 1, .stride = 2, .lengths = nullptr}.k == 1);
constexpr mla::top_k_positions named{.positions = nullptr,
                                     .k = 1,
                                     .stride = 2,
                                     .lengths = nullptr,
                                     .table = nullptr,
                                     .table_rows = 3,
                                     .table_width = 4,
                                     .table_stride = 5,
                                     .requests = nullptr};
static_assert(named.table_stride == 5 && mla::merge_args<float, mla::bf16>{}.width == 512);

struct two_caches : mla::default_config {
  using cache = mla::ds_v41;
  using extra_cache = mla::ds_v41_fp4;
  using paging = mla::top_k;
  static constexpr int rope = 0;
};
static_assert(
    mla::decode_args<two_caches>{.extra = {.cache = {.pages = 1}, .pages = {.k = 2}}}.extra.pages.k == 2);
constexpr mla::quantize_output_args<mla::bf16, mla::fp8_e4m3fn> projected{
    .tokens = 0,
    .heads = 8,
    .input = {},
    .rotary = {},
    .codes = {},
    .scales = {.data = nullptr, .token_stride = 1, .group_stride = 2, .block_stride = 3}};
static_assert(projected.groups == 1 && projected.block == 128);
static_assert(decltype(projected)::width == 512 && decltype(projected)::rotated_width == 64);
static_assert(mla::group_scales{nullptr, 1, 2, 3}.block_stride == 3 && mla::group_scales{}.block_stride == 1);
static_assert(std::is_same_v<decltype(mla::cpu::quantize_output(projected, 1)), mla::status>);
static_assert(mla::tile{1, 2, 3, 4, true}.non_temporal && !mla::tile{}.non_temporal);
static_assert(mla::merge_args<float>{.sinks = nullptr}.parts == 0 && MLA_VERSION >= 200);

template <class Format>
struct whole_rows : mla::default_config {
  using cache = Format;
  using output = float;
  using paging = mla::top_k_positions;
  static constexpr int rope = 0;
};

/// FNV-1a.
template <class T>
std::uint32_t digest(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  std::uint32_t hash = 2166136261U;
  for (std::size_t i = 0; i < values.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 16777619U;
  return hash;
}

/// Appends 2 pages of 3 tokens, whose size changes every 16 values. Then gathers them, and attends to each.
template <class Config>
void expect(int row_bytes, int page_bytes, std::uint32_t written, std::uint32_t read) {
  constexpr int tokens = 6;
  ASSERT_EQ(mla::packed_row_bytes<Config>, row_bytes);
  ASSERT_EQ(mla::packed_scale_bytes<Config>, 0);
  std::vector<float> values(std::size_t{tokens} * 512);
  for (int i = 0; i < tokens * 512; ++i)
    values[i] = std::ldexp(static_cast<float>((i * 7919 % 2003) - 1001), (i / 16 % 11) - 14);
  const std::int32_t slots[tokens] = {4, 0, 5, 2, 1, 3};
  std::vector<std::uint8_t> memory(std::size_t{2} * page_bytes);
  const auto cache = mla::packed_cache<Config>(memory.data(), 2, 3);
  ASSERT_EQ(cache.latent.outer_stride, page_bytes);
  ASSERT_TRUE(mla::cpu::append(
                  mla::append_args<Config>{tokens, {values.data(), 512}, {&values[448], 512}, slots, cache})
                  .ok());
  EXPECT_EQ(digest(memory), written);

  std::vector<float> gathered(values.size());
  ASSERT_TRUE(mla::cpu::gather(mla::gather_args<Config>{.tokens = tokens,
                                                        .latent = {gathered.data(), 512},
                                                        .rope = {&gathered[448], 512},
                                                        .slots = slots,
                                                        .cache = cache})
                  .ok());
  EXPECT_EQ(digest(gathered), read);

  const std::vector<mla::bf16> q(values.size());
  const std::int32_t table[2] = {0, 1};
  const std::int32_t requests[tokens] = {};
  std::vector<float> out(values.size());
  mla::decode_args<Config> args;
  args.batch = args.tokens = tokens;
  args.heads = args.splits = 1;
  args.q = mla::packed_query<Config>(q.data(), 1);
  args.cache = cache;
  args.pages = {slots, 1, 1, nullptr, table, 1, 2, 2, requests};
  args.out = mla::packed_output<Config>(out.data(), 1);
  args.sm_scale = 1;
  ASSERT_EQ(mla::cpu::decode(args).message(), "success");
  EXPECT_TRUE(out == gathered);
}

TEST(Stored, V4) { expect<whole_rows<mla::ds_v4>>(584, 1760, 0xE8A3F31F, 0x185A2FBA); }
TEST(Stored, V4Fnuz) { expect<whole_rows<mla::ds_v4_fnuz>>(584, 1760, 0xFC1ECEE7, 0x185A2FBA); }
TEST(Stored, V41) { expect<whole_rows<mla::ds_v41>>(528, 1584, 0x587C0D81, 0xC01CA91C); }
TEST(Stored, V41Fp4) { expect<whole_rows<mla::ds_v41_fp4>>(288, 864, 0x4F135286, 0xC5F194C2); }

}  // namespace
