// Sparse tables, context shards, windows, batch invariance, sinks and the logit cap.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

MLA_SUITE(Sparse, c.sparse());
MLA_SUITE(Positions, c.positions());
MLA_SUITE(Shards, !c.sparse());
MLA_SUITE(InterleavedShards, c.any_mask);
MLA_SUITE(Window, c.any_mask);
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

TEST_P(Sparse, LengthsHideTheRestOfAList) {
  for (const int splits : {automatic, 1, 3}) {
    problem cut = make({.lengths = {sized(200, 700, 2048), 0, 1, 64, 129},
                        .padding = 1,
                        .splits = splits,
                        .holes = splits,
                        .list_lengths = true});
    EXPECT_TRUE(cut.decodes_right()) << splits << " splits";
    EXPECT_TRUE(cut.enqueue(entry::validate));
  }
}

TEST_P(Sparse, ALengthKeepsAPrefix) {
  // Tokens 0 to 4 have V = their number.
  problem cut = make(crafted({.lengths = {5, 5}, .holes = 0, .list_lengths = true},
                             [](int, int token) { return static_cast<float>(token); }));
  cut.lengths[0] = 3;
  cut.lengths[1] = 0;
  ASSERT_TRUE(cut.decodes_right());
  EXPECT_TRUE(has_result(cut, 0, 1, std::log(3)));
  EXPECT_TRUE(has_result(cut, 1, 0, -infinity));
}

TEST_P(Sparse, ALengthGivesTheBitsOfAShorterK) {
  const int live = sized(200, 300, 600);
  problem tight = make({.lengths = {live}, .batch_invariant = true, .holes = 0});
  problem roomy =
      make({.lengths = {live, 4 * live}, .batch_invariant = true, .holes = 0, .list_lengths = true});
  ASSERT_TRUE(tight.decodes_right());
  ASSERT_TRUE(roomy.run());
  EXPECT_TRUE(same_bits(tight.bits(), roomy.bits(0, 1)));
}

TEST_P(Positions, InAnyOrderOverPagesOfAnySize) {
  for (const int page_size : {1, 2, 7, 256}) {
    problem mixed = make({.lengths = {sized(300, 700, 3000), 9}, .queries = {1, 3}, .page_size = page_size});
    const std::span<std::int32_t> first = mixed.entries.first(mixed.args.top_k.k);
    for (std::size_t i = 0; i < first.size(); ++i) std::swap(first[i], first[i * 7919 % first.size()]);
    EXPECT_TRUE(mixed.decodes_right()) << "page size " << page_size;
    EXPECT_TRUE(mixed.enqueue(entry::validate));
  }
}

TEST_P(Positions, WithoutRequestsTokenIHasRowI) {
  // The table's rows are the requests from last to first, and a request's values are its number plus one.
  problem swapped =
      make(crafted({.lengths = {20, 20}}, [](int request, int) { return static_cast<float>(request + 1); }));
  swapped.args.top_k_positions.requests = nullptr;
  ASSERT_TRUE(swapped.decodes_right());
  EXPECT_TRUE(has_result(swapped, 0, 2, std::log(20)));
  EXPECT_TRUE(has_result(swapped, 1, 1, std::log(20)));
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

TEST_P(InterleavedShards, EachRankIsRightAtEveryPlaceInARound) {
  for (const int rank : range(0, 3)) {
    problem shard = make(
        {.lengths = range(0, 27), .each_queries = 3, .heads = 2, .rank = rank, .ranks = 3, .interleave = 4});
    EXPECT_TRUE(shard.decodes_right()) << "rank " << rank;
    EXPECT_TRUE(shard.enqueue(entry::validate));
  }
}

TEST_P(InterleavedShards, KnowWhichTokensTheyHold) {
  // Tokens 0 to 4 have V = their number, and are the query tokens too. Rank 1 of 2 holds 2 and 3.
  problem shard = make(crafted({.lengths = {5}, .each_queries = 5, .rank = 1, .ranks = 2, .interleave = 2},
                               [](int, int token) { return static_cast<float>(token); }));
  ASSERT_TRUE(shard.decodes_right());
  EXPECT_TRUE(has_result(shard, 1, 0, -infinity));
  EXPECT_TRUE(has_result(shard, 2, 2, 0));
  EXPECT_TRUE(has_result(shard, 3, 2.5, std::log(2)));
  EXPECT_TRUE(has_result(shard, 4, 2.5, std::log(2)));
}

TEST_P(InterleavedShards, MergedEqualTheWhole) {
  const spec description{
      .lengths = {sized(130, 260, 3000), 2}, .queries = {4, 2}, .heads = 3, .interleave = 64};
  EXPECT_TRUE(shards_merge_into_the_whole(config(), description, 3));
}

TEST_P(Window, AnySizeOverPagesOfAnySize) {
  for (const int window :
       sized(ints{1, 70}, ints{1, 16, 70, 513}, ints{1, 2, 16, 63, 64, 65, 128, 513, 1 << 30})) {
    for (const int page_size : {1, 16, 200}) {
      problem slid = make({.lengths = {sized(390, 900, 9000), 0, 3, 70, 73},
                           .queries = {3, 1, 5, 1, 0},
                           .heads = 7,
                           .page_size = page_size,
                           .window = window});
      EXPECT_TRUE(slid.decodes_right()) << "window " << window << ", page size " << page_size;
      EXPECT_TRUE(slid.enqueue(entry::validate));
    }
  }
}

TEST_P(Window, HoldsTheQueryTokenAndThoseJustBefore) {
  // Tokens 0 to 4 have V = their number, and are the query tokens too.
  problem slid = make(crafted({.lengths = {5}, .each_queries = 5, .window = 3},
                              [](int, int token) { return static_cast<float>(token); }));
  ASSERT_TRUE(slid.decodes_right());
  EXPECT_TRUE(has_result(slid, 0, 0, 0));
  EXPECT_TRUE(has_result(slid, 1, 0.5, std::log(2)));
  for (const int token : {2, 3, 4}) EXPECT_TRUE(has_result(slid, token, token - 1, std::log(3)));
}

TEST_P(Window, ShorterThanTheQueryTokensAreMany) {
  for (const int splits : {automatic, 3}) {
    problem slid = make(
        {.lengths = {600}, .each_queries = sized(140, 140, 400), .heads = 1, .splits = splits, .window = 9});
    EXPECT_TRUE(slid.decodes_right()) << splits << " splits";
  }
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

// A main loop may fold the parts of a large batch, which the merge folds for a request that is alone.
TEST_P(Invariance, ARequestHasTheSameBitsAmongManyOfItsLength) {
  if (sized(true, true, false) && config().name != std::string_view("fnuz_list"))
    GTEST_SKIP() << "Off a GPU, one config is enough for the merge.";
  for (const int length : sized(ints{9000}, ints{9000}, ints{300, 1000, 2100, 9000})) {
    spec many{.lengths = {length}, .heads = 3, .batch_invariant = true, .ids = {0}};
    problem alone = make(many);
    ASSERT_TRUE(alone.decodes_right()) << length;
    const int batch = sized(1, 2, length > 5000 ? 33 : 130);
    if (batch == 1) continue;
    many.lengths = ints(batch, length);
    many.ids = range(0, batch);
    problem crowded = make(many);
    ASSERT_TRUE(crowded.run());
    EXPECT_TRUE(same_bits(alone.bits(), crowded.bits(0, crowded.first_token(1)))) << length;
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
