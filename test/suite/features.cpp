// Sparse tables, context shards, batch invariance, sinks and the logit cap.
#include <algorithm>
#include <cmath>
#include <limits>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

MLA_SUITE(Sparse, c.sparse());
MLA_SUITE(Shards, !c.sparse());
MLA_SUITE(Invariance, true);
MLA_SUITE(Sinks, true);
MLA_SUITE(LogitCap, c.logit_cap);

TEST_P(Sparse, AnyK) {
  for (const int k : sized(ints{0, 1, 33, 130}, ints{0, 1, 7, 33, 64, 130, 2048},
                           ints{0, 1, 2, 7, 31, 32, 33, 64, 100, 130, 2047, 2048, 2051})) {
    EXPECT_TRUE(make({.lengths = {k, k / 2, k}, .holes = 0}).decodes_right()) << "k " << k;
  }
}

TEST_P(Sparse, MostSlotsMasked) {
  for (const int splits : {automatic, 1, 5}) {
    problem holed = make({.lengths = {1, 0, 3, 40}, .splits = splits, .holes = sized(260, 900, 5000)});
    EXPECT_TRUE(holed.decodes_right()) << splits << " splits";
  }
}

TEST_P(Sparse, WholeTilesMaskedAtEitherEndAndInTheMiddle) {
  const int k = sized(400, 900, 3000);
  problem holed = make({.lengths = {k, k, k}, .holes = 0});
  std::fill_n(&holed.entries[0], k - 1, -1);
  std::fill_n(&holed.entries[k + 1], k - 1, -1);
  std::fill_n(&holed.entries[(2 * k) + 1], k - 2, -1);
  EXPECT_TRUE(holed.decodes_right());
}

TEST_P(Sparse, ASlotCountsAsOftenAsItIsListed) {
  problem twice =
      make(crafted({.lengths = {4}, .holes = 0}, [](int, int token) { return token == 0 ? 4.0F : 0.0F; }));
  twice.entries[3] = twice.entries[0];
  ASSERT_TRUE(twice.decodes_right());
  EXPECT_TRUE(has_result(twice, 0, 2, std::log(4)));
}

TEST_P(Shards, EachRankIsRight) {
  for (const int ranks : sized(ints{3}, ints{2, 3}, ints{2, 3, 8})) {
    for (const int rank : range(0, ranks)) {
      problem shard = make({.lengths = {sized(200, 900, 9000), 1, 2, 0, 67},
                            .queries = {4, 1, 2, 1, 5},
                            .heads = 5,
                            .rank = rank,
                            .ranks = ranks});
      EXPECT_TRUE(shard.decodes_right()) << "rank " << rank << " of " << ranks;
      EXPECT_TRUE(shard.enqueue(entry::validate));
    }
  }
}

TEST_P(Shards, KnowWhichTokensTheyHold) {
  // Tokens 0 to 4 have V = their number, and the three query tokens are 2, 3 and 4. Rank 1 of 2 holds 1
  // and 3.
  problem shard = make(crafted({.lengths = {5}, .each_queries = 3, .rank = 1, .ranks = 2},
                               [](int, int token) { return static_cast<float>(token); }));
  ASSERT_TRUE(shard.decodes_right());
  EXPECT_TRUE(has_result(shard, 0, 1, 0));
  EXPECT_TRUE(has_result(shard, 1, 2, std::log(2)));
  EXPECT_TRUE(has_result(shard, 2, 2, std::log(2)));
}

TEST_P(Shards, NeedNoLengthsWithoutTheCausalMask) {
  problem shard = make({.lengths = {67, 1}, .each_queries = 2, .causal = false, .rank = 1, .ranks = 2});
  shard.args.shard.lengths = nullptr;
  EXPECT_TRUE(shard.decodes_right());
}

TEST_P(Shards, MergedEqualTheWhole) {
  const spec description{.lengths = {sized(100, 300, 3000), 2}, .queries = {4, 2}, .heads = 3};
  EXPECT_TRUE(shards_merge_into_the_whole(config(), description, 3));
}

TEST_P(Invariance, ARequestHasTheSameBitsInAnyBatch) {
  const int length = sized(600, 900, 4000);
  for (const int splits : {automatic, 3}) {
    for (const int queries : sized(ints{2}, ints{1, 3}, ints{1, 5})) {
      const spec alone{.lengths = {length},
                       .queries = {queries},
                       .splits = splits,
                       .batch_invariant = true,
                       .ids = {1000}};
      problem first = make(alone);
      ASSERT_TRUE(first.decodes_right());

      // No neighbour is longer, because k is part of a top_k request.
      for (const int neighbours : sized(ints{3}, ints{2, 9}, ints{1, 9, 150})) {
        spec crowded = alone;
        const int place = neighbours / 2;
        crowded.lengths = random_lengths(neighbours + 1, 0, sized(70, 70, neighbours < 10 ? length : 200));
        crowded.queries = random_lengths(neighbours + 1, 0, neighbours < 10 ? 7 : 1);
        crowded.ids = range(0, neighbours + 1);
        crowded.spare_tokens = 200000;
        if (neighbours == 9 && splits == automatic) {
          // So much work that a balanced schedule would cut the request elsewhere, even on the CPU.
          crowded.lengths.back() = length;
          crowded.queries.back() = 800 / first.args.heads;
        }
        crowded.lengths[place] = length;
        crowded.queries[place] = queries;
        crowded.ids[place] = 1000;
        problem second = make(crowded);
        ASSERT_TRUE(second.run());
        EXPECT_TRUE(
            same_bits(first.bits(), second.bits(second.first_token(place), second.first_token(place + 1))))
            << splits << " splits, " << queries << " query tokens, " << neighbours << " neighbours";
      }
    }
  }
}

TEST_P(Invariance, RaggedBatchesAreRight) {
  ints lengths = random_lengths(sized(3, 8, 40), 0, sized(100, 300, 1000));
  lengths[1] = sized(600, 1500, 12000);
  EXPECT_TRUE(make({.lengths = lengths, .padding = 1, .batch_invariant = true}).decodes_right());
}

TEST_P(Sinks, ScaleTheOutputOfEachHead) {
  for (const int splits : {automatic, 1}) {
    problem sunk = make({.lengths = {sized(400, 700, 5000), 0, 5},
                         .padding = 1,
                         .splits = splits,
                         .sinks = {0, 9, -infinity, 4, -3, 200, infinity}});
    sunk.args.lse_base = splits == 1 ? lse_base::e : lse_base::two;
    EXPECT_TRUE(sunk.decodes_right()) << splits << " splits";
  }
}

TEST_P(Sinks, StayOutOfTheLse) {
  // The sink weighs as much as three tokens.
  problem sunk = make(crafted({.lengths = {1}, .sinks = {std::log(3.0F)}}, [](int, int) { return 4.0F; }));
  ASSERT_TRUE(sunk.decodes_right());
  EXPECT_TRUE(has_result(sunk, 0, 1, 0));
}

TEST_P(LogitCap, AnyValue) {
  for (const float cap : {0.01F, 1.0F, 50.0F, 1e6F}) {
    EXPECT_TRUE(make({.lengths = {150, 2}, .each_queries = 3, .logit_cap = cap}).decodes_right())
        << "cap " << cap;
  }
}

TEST_P(LogitCap, BoundsLogitsAndKeepsMasks) {
  // Logits of 128 and -128 become 2 and -2. The first query token does not see the second.
  spec capped = crafted(
      {.lengths = {2}, .each_queries = 2}, [](int, int token) { return token == 0 ? 1.0F : 64.0F; },
      [](int, int token) { return token == 0 ? 128.0F : -128.0F; });
  capped.logit_cap = 2;
  problem decoded = make(capped);
  ASSERT_TRUE(decoded.decodes_right());
  EXPECT_TRUE(has_result(decoded, 0, 1, 2));
  EXPECT_TRUE(has_result(decoded, 1, 2.1331, 2.01815));
}

}  // namespace
}  // namespace mla::test
