// Kinds of fault that other MLA decode libraries have shipped, each with a small input whose answer is known
// on paper. The reference must agree with that answer too. Where a value does not exist in every format, a
// nearby one that does takes its place.
#include <algorithm>
#include <cmath>
#include <limits>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

constexpr double nothing_seen = -std::numeric_limits<double>::infinity();

MLA_SUITE(KnownFaults, true);
MLA_SUITE(KnownPrecisionFaults, !c.fast);
MLA_SUITE(KnownFp8Faults, c.cache == format::fp8_e4m3fn || c.cache == format::fp8_e4m3fnuz);

float one(int /*request*/, int /*token*/) { return 1; }

TEST_P(KnownFaults, OffsetsWrapAt2Or4GiB) {
  problem far = make(crafted({.lengths = {1, 1, 1, 1}, .page_size = 1},
                             [](int request, int) { return static_cast<float>(request + 1); }));
  // The pages on either side of both limits: rows 1,864,135, 1,864,136, 3,728,270 and 3,728,271 of bf16.
  const std::int64_t page_bytes = far.args.latent.outer_stride * far.args.latent.element_bytes;
  const auto at_2_gib = static_cast<int>((std::int64_t{1} << 31) / page_bytes);
  const auto at_4_gib = static_cast<int>((std::int64_t{1} << 32) / page_bytes);
  ASSERT_TRUE(run_in_large_pool(far, {at_2_gib, at_2_gib + 1, at_4_gib, at_4_gib + 1}));
  EXPECT_TRUE(far.is_right());
  for (const int request : range(0, 4)) EXPECT_TRUE(has_result(far, request, request + 1, 0));
}

TEST_P(KnownFaults, TokensSkippedOrCountedTwice) {
  for (const int page_size : {2, 8, 16, 64}) {
    spec marked = crafted({.lengths = {130}, .page_size = page_size}, one);
    marked.edit_row = [](int, int token, std::span<float> values) {
      std::ranges::fill(values, 0.0F);
      values[token] = 1;
    };
    problem decoded = make(marked);
    ASSERT_TRUE(decoded.decodes_right());
    for (int column = 0; column < config().latent; ++column) {
      const double expected = column < 130 ? 1.0 / 130 : 0;
      ASSERT_NEAR(decoded.out(0, 0, column), expected, expected / 128)
          << "page size " << page_size << ", column " << column;
    }
  }
}

TEST_P(KnownFaults, NanInAPagesTail) {
  problem poisoned = make(crafted({.lengths = {13}, .page_size = 4}, one));
  problem zeroed = make(crafted({.lengths = {13}, .page_size = 4, .zero_unused = true}, one));
  ASSERT_TRUE(poisoned.decodes_right());
  ASSERT_TRUE(zeroed.decodes_right());
  EXPECT_TRUE(has_result(poisoned, 0, 1, std::log(13)));
  EXPECT_TRUE(same_bits(poisoned.bits(), zeroed.bits()));
}

TEST_P(KnownFaults, PaddingRequests) {
  problem padded = make(crafted({.lengths = {3, 0, 1, 0}}, one));
  ASSERT_TRUE(padded.decodes_right());
  EXPECT_TRUE(has_result(padded, 0, 1, std::log(3)));
  EXPECT_TRUE(has_result(padded, 1, 0, nothing_seen));
  EXPECT_TRUE(has_result(padded, 2, 1, 0));
  EXPECT_TRUE(has_result(padded, 3, 0, nothing_seen));
}

TEST_P(KnownFaults, EmptyOrStaleSplits) {
  const int length = sized(520, 2048, 2048);
  for (const int splits : sized(ints{automatic, 8}, ints{automatic, 1, 32}, ints{automatic, 1, 8, 16, 32})) {
    problem longer = make(
        crafted({.lengths = {length + 70, length + 70}, .splits = splits}, [](int, int) { return 6.0F; }));
    problem shorter = make(crafted({.lengths = {1, length}, .splits = splits}, one));
    shorter.args.workspace = longer.args.workspace;
    shorter.use_stream(longer.stream());
    longer.upload();
    for (int round = 0; round < sized(1, 1, 2); ++round) {
      shorter.upload();
      ASSERT_TRUE(longer.enqueue());
      ASSERT_TRUE(shorter.enqueue());
      ASSERT_TRUE(shorter.download());
      EXPECT_TRUE(has_result(shorter, 0, 1, 0)) << splits << " splits";
      EXPECT_TRUE(has_result(shorter, 1, 1, std::log(length))) << splits << " splits";
    }
  }
}

TEST_P(KnownFaults, MaskMissingOrNotRemovable) {
  for (const int heads : {4, 16, 128}) {
    for (const bool causal : {true, false}) {
      problem two = make(crafted({.lengths = {2}, .each_queries = 2, .heads = heads, .causal = causal},
                                 [](int, int token) { return 2.0F * static_cast<float>(token); }));
      ASSERT_TRUE(two.decodes_right());
      EXPECT_TRUE(causal ? has_result(two, 0, 0, 0) : has_result(two, 0, 1, std::log(2)))
          << heads << " heads";
      EXPECT_TRUE(has_result(two, 1, 1, std::log(2))) << heads << " heads";
    }
  }
}

TEST_P(KnownFp8Faults, TheTwoEncodingsConfused) {
  const bool fn = config().cache == format::fp8_e4m3fn;
  const ints codes{0x38, 0x40, 0x7E, 0x01, fn ? 0x80 : 0x7F};
  const auto expected =
      fn ? std::vector<double>{1, 2, 448, 0x1p-9, 0} : std::vector<double>{0.5, 1, 224, 0x1p-10, 240};
  problem row = make(crafted({.lengths = {1}}, one));
  for (const int i : range(0, 5)) row.row(row.args.latent, 0, 0)[i] = static_cast<std::uint8_t>(codes[i]);
  ASSERT_TRUE(row.decodes_right());
  for (const int i : range(0, 5)) EXPECT_EQ(row.out(0, 0, i), expected[i]) << "code " << codes[i];
}

TEST_P(KnownPrecisionFaults, SmallProbabilitiesLost) {
  spec tail = crafted(
      {.lengths = {2048}, .splits = 1}, [](int, int token) { return token == 0 ? 0.0F : 1.0F; },
      [](int, int token) { return token == 0 ? 0.0F : -1.0F; });
  tail.sm_scale = 7;
  problem decoded = make(tail);
  ASSERT_TRUE(decoded.decodes_right());
  EXPECT_TRUE(has_result(decoded, 0, 0.6512, 1.0531));
}

TEST_P(KnownFaults, AScaleDroppedOrDoubled) {
  const auto index = [](int, int token) { return static_cast<float>(token); };
  problem scaled = make(crafted({.lengths = {2}, .q_scale = 0.5F, .cache_scale = 4}, index, index));
  ASSERT_TRUE(scaled.decodes_right());
  EXPECT_TRUE(has_result(scaled, 0, 3.5232, 2.1269));
}

TEST_P(KnownFaults, LseBasesMixed) {
  problem shards = make(crafted({.lengths = {2, 8}}, one));
  shards.args.lse_base = lse_base::two;
  ASSERT_TRUE(shards.decodes_right());
  EXPECT_TRUE(has_result(shards, 0, 1, 1));
  EXPECT_TRUE(has_result(shards, 1, 1, 3));
}

TEST_P(KnownFaults, SplitsFrozenAtGraphCapture) {
  const int length = sized(700, 5000, 100000);
  problem growing = make(crafted({.lengths = {length}}, one));
  growing.set_lengths({1});
  growing.upload();
  const backend::graph graph(growing.stream(), [&] { EXPECT_TRUE(growing.enqueue()); });
  const backend::graph first_half(growing.stream(),
                                  [&] { EXPECT_TRUE(growing.enqueue(entry::decode_partials)); });
  growing.set_lengths({length});
  growing.upload_tables();
  graph.replay();
  ASSERT_TRUE(growing.download());
  EXPECT_TRUE(has_result(growing, 0, 1, std::log(length)));

  // The partials that a replay leaves show how it cut the request, which must be as a direct call does.
  const auto workspace = [&] {
    std::vector<std::uint8_t> bytes(growing.args.workspace_bytes);
    if (!bytes.empty()) backend::copy(bytes.data(), growing.args.workspace, bytes.size());
    return bytes;
  };
  growing.upload();
  first_half.replay();
  const std::vector<std::uint8_t> replayed = workspace();
  growing.upload();
  ASSERT_TRUE(growing.enqueue(entry::decode_partials));
  EXPECT_TRUE(workspace() == replayed);
  EXPECT_EQ(std::ranges::count(replayed, 0xFF) < std::ssize(replayed), growing.args.splits != 1);
}

TEST_P(KnownFaults, WorkspaceTooLargeOrTooSmall) {
  const int batch = sized(3, 8, 512);
  for (const int splits : {automatic, 2}) {
    ints lengths = random_lengths(batch, 1, sized(20, 20, 100));
    lengths[1] = lengths[batch - 1] = 300;
    problem wide = make({.lengths = lengths, .each_queries = 4, .heads = 32, .splits = splits});
    ASSERT_TRUE(wide.run());
    EXPECT_TRUE(wide.is_right({0, 1, batch - 1}));
    if (wide.args.splits == 1) continue;
    wide.upload();
    --wide.args.workspace_bytes;
    EXPECT_EQ(config().call(entry::decode, wide.on_device(), wide.stream()).code,
              status_code::workspace_too_small);
    EXPECT_TRUE(wide.is_untouched());
  }
}

}  // namespace
}  // namespace mla::test
