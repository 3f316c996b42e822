// The names of the indexer, and the bytes of its keys.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mla/mla.hpp>
#include <mla/reference.hpp>
#include <optional>
#include <type_traits>
#include <vector>

namespace {

static_assert(mla::index_width == 128 && mla::max_selected >= 4096 && mla::corrupt_position == -2);
static_assert(mla::default_select_config::heads == 64 && mla::select_args<>{}.causal);
static_assert(std::is_same_v<mla::select_args<>::query_type, mla::fp8_e4m3fn>);
static_assert(mla::index_keys<mla::mxfp4>{.codes = {}, .scales = {}, .pages = 1, .page_size = 2}.page_size ==
              2);
static_assert(
    std::is_convertible_v<mla::index_keys<mla::mxfp4, mla::access::write>, mla::index_keys<mla::mxfp4>>);
static_assert(mla::reference::hopper_score_error >= mla::reference::fp32_score_error);

template <class Keys>
struct indexer_config : mla::default_select_config {
  using keys = Keys;
  static constexpr int heads = 16;
};

/// In a page of 16 keys, the second is all zeros but for a 6 in column 17. `code` is the byte that holds it.
template <class Keys, class Query, class Scales>
void expect(int key_bytes, int code_offset, std::uint8_t code, Scales scales) {
  ASSERT_EQ(mla::index_key_bytes<Keys>, key_bytes);
  std::vector<std::uint8_t> page(std::size_t{16} * key_bytes);
  std::vector<std::uint8_t> wanted = page;
  wanted[code_offset] = code;
  std::memcpy(&wanted[(16 * (key_bytes - 4)) + 4], &scales, 4);

  std::vector<float> key(128);
  key[17] = 6;
  const std::int32_t slot = 1;
  const auto keys = mla::packed_index_keys<Keys>(page.data(), 1, 16);
  ASSERT_TRUE(mla::cpu::append(mla::append_keys_args<Keys, float>{1, {key.data(), 128}, &slot, keys}).ok());
  EXPECT_EQ(page, wanted);

  const std::vector q(std::size_t{16} * 128, mla::from_float<Query>(0.5F));
  const std::vector weights(16, 2.0F);
  const std::int32_t table = 0;
  const std::int32_t length = 4;
  std::array<std::int32_t, 2> positions{};
  std::array<float, 4> scores{};
  mla::select_args<indexer_config<Keys>> args{.batch = 1,
                                              .tokens = 1,
                                              .q = {q.data(), 2048, 128},
                                              .weights = {weights.data(), 16},
                                              .qo_indptr = nullptr,
                                              .keys = keys,
                                              .pages = {&table, 1, 1, &length},
                                              .causal = true,
                                              .visible = nullptr,
                                              .k = 2,
                                              .positions = {positions.data(), 2},
                                              .scores = {scores.data(), 4},
                                              .scores_width = 4};
  ASSERT_TRUE(mla::cpu::workspace_size(args, args.workspace_bytes).ok());
  std::vector<std::byte> workspace(args.workspace_bytes);
  args.workspace = workspace.data();
  ASSERT_TRUE(mla::cpu::select_tokens(args).ok());
  EXPECT_EQ(scores, (std::array<float, 4>{0, 96, 0, 0}));
  EXPECT_EQ(positions, (std::array<std::int32_t, 2>{1, 3}));
  EXPECT_TRUE(mla::reference::judge(args, mla::reference::fp32_score_error).ok());

  EXPECT_TRUE(mla::cpu::validate(args).ok());
  const mla::reference::selection_verdict verdict = mla::reference::judge(args, 0);
  EXPECT_TRUE(verdict.score_error == 0 && verdict.failure.empty());
  const std::optional<std::vector<mla::reference::key_score>> exact = mla::reference::score_keys(args, 0);
  const mla::reference::key_score best = exact ? exact->at(1) : mla::reference::key_score{};
  EXPECT_TRUE(best.score == 96 && best.magnitude == 96 && best.rounding >= 0);
}

TEST(IndexerKeys, Fp8) {
  expect<mla::fp8_e4m3fn, mla::fp8_e4m3fn>(132, 145, 0x7C, 0x1p-6F);
  expect<mla::fp8_e4m3fnuz, mla::fp8_e4m3fnuz>(132, 145, 0x7C, 0x1p-5F);
}

TEST(IndexerKeys, Shuffled) {
  expect<mla::shuffled_e4m3fn, mla::fp8_e4m3fn>(132, 273, 0x7C, 0x1p-6F);
  expect<mla::shuffled_e4m3fnuz, mla::fp8_e4m3fnuz>(132, 273, 0x7C, 0x1p-5F);
}

TEST(IndexerKeys, Mxfp4) {
  expect<mla::mxfp4, mla::fp8_e4m3fn>(68, 72, 0x70, std::array<std::uint8_t, 4>{127, 1, 1, 1});
}

}  // namespace
