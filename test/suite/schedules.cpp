// Batches that take each way through the scheduler and the merge.
#include <algorithm>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

MLA_SUITE(Schedule, true);
// For slow checkers: MLA_TEST_SIZE=small compute-sanitizer suite_cuda --gtest_filter='Brief.*:Corrupt*'
MLA_SUITE(Brief, true);
MLA_SUITE(Splits, c.splits == dynamic);
// Under top_k every request costs k tokens, so one long request makes them all long.
MLA_SUITE(Skewed, !c.sparse());
MLA_SUITE(Holes, c.sparse());

/// The reference is slow, so this judges at most `count` requests, spread over the batch.
testing::AssertionResult sample_is_right(problem decoded, int batch, int count) {
  const testing::AssertionResult ran = decoded.run();
  ints sample = range(0, batch - 1, std::max(batch / count, 1) | 1);
  sample.push_back(batch - 1);
  return ran ? decoded.is_right(sample) : ran;
}

TEST_P(Brief, CutRequests) {
  EXPECT_TRUE(make({.lengths = {400, 400}, .page_size = 1}).decodes_right());
  EXPECT_TRUE(make({.lengths = {700, 0, 33}, .queries = {1, 1, 5}, .padding = 1, .layout = layout::split})
                  .decodes_right());
}

TEST_P(Brief, WhatOnlySomeConfigsTake) {
  problem call = make({.lengths = {150, 0, 33},
                       .queries = {2, 1, 1},
                       .window = config().any_mask ? 100 : 0,
                       .list_lengths = config().sparse()});
  if (config().extra_cache)
    call.add_extra({.lengths = {70, 9, 0}, .queries = {2, 1, 1}, .page_size = 2, .list_lengths = true});
  EXPECT_TRUE(call.decodes_right());
}

TEST_P(Brief, LongPiecesOneAfterAnother) {
  ints lengths(machine().compute_units + 2, 0);
  lengths.front() = lengths[1] = lengths.back() = config().sparse() ? 70 : 600;
  EXPECT_TRUE(make({.lengths = lengths, .heads = 5, .splits = 1, .page_seed = 1}).decodes_right());
}

TEST_P(Schedule, EqualLengthsAtBatchesAroundTheDevice) {
  const int units = machine().compute_units;
  const ints batches =
      sized(ints{2, units + 1}, ints{2, 5},
            ints{2, 3, 7, units / 3, units / 2, units - 1, units, units + 1, 2 * units, (2 * units) + 1});
  for (const int batch : batches) {
    const int length = sized(batch == 2 ? 300 : 70, 600, batch < 8 ? 4100 : 300);
    EXPECT_TRUE(sample_is_right(make({.lengths = ints(batch, length)}), batch, 24)) << "batch " << batch;
  }
}

TEST_P(Schedule, RaggedBatch) {
  const int batch = sized(7, 20, 150);
  EXPECT_TRUE(make({.lengths = random_lengths(batch, 0, sized(300, 600, 900))}).decodes_right());
}

TEST_P(Schedule, MoreRequestsThanAWorkgroupHasThreads) {
  // Most requests have no query token, which costs nothing but leaves the scheduler as much to search.
  const int batch = 1100;
  const int spacing = sized(90, 10, 1);
  ints lengths = random_lengths(batch, 0, sized(20, 20, 40));
  ints queries(batch, 0);
  for (const int request : range(batch % spacing, batch, spacing)) queries[request] = 1;
  lengths[batch - spacing] = sized(300, 300, 700);
  EXPECT_TRUE(make({.lengths = lengths, .queries = queries, .page_size = 4}).decodes_right());
}

TEST_P(Schedule, OneRequestInManyParts) {
  for (const int length : sized(ints{1500}, ints{4000}, ints{700, 1500, 3000, 7000, 40000})) {
    EXPECT_TRUE(make({.lengths = {length}}).decodes_right()) << "length " << length;
  }
}

TEST_P(Schedule, OneRequestTakesSeveralPasses) {
  // The plan is made for the mean number of query tokens, which one request far exceeds.
  const int batch = sized(6, 12, 40);
  ints queries(batch, 1);
  queries[2] = sized(9, 16, 24);
  ints lengths = random_lengths(batch, 1, sized(20, 60, 300));
  lengths[2] = sized(140, 300, 700);
  for (const int splits : {automatic, 3}) {
    EXPECT_TRUE(make({.lengths = lengths, .queries = queries, .splits = splits}).decodes_right())
        << splits << " splits";
  }
}

TEST_P(Schedule, MoreRowsThanTheDeviceHasTiles) {
  const int queries = sized(3, 5, 40);
  EXPECT_TRUE(make({.lengths = {sized(9, 30, 60)}, .each_queries = queries, .heads = 256}).decodes_right());
}

TEST_P(Schedule, ManyRowsOverFewAndManyTokens) {
  // A kernel for many rows falls back on its small tile for the first of these.
  for (const int length : sized(ints{40, 500}, ints{40, 500}, ints{300, 5000})) {
    const int batch = sized(2, 2, 40);
    EXPECT_TRUE(
        sample_is_right(make({.lengths = random_lengths(batch, length / 2, length), .heads = 64}), batch, 4))
        << "length " << length;
  }
}

TEST_P(Skewed, RaggedDraftsChooseTheirOwnTeams) {
  const int batch = sized(4, 4, 48);
  for (const int heads : sized(ints{40}, ints{40}, ints{24, 64, 128})) {
    spec drafts{.lengths = random_lengths(batch, 4, sized(300, 300, 2500)), .heads = heads};
    for (const int request : range(0, batch)) drafts.queries.push_back(1 + (request % 4));
    EXPECT_TRUE(sample_is_right(make(drafts), batch, 4)) << heads << " heads";
  }
}

TEST_P(Skewed, AChunkOfAPromptSkipsItsMaskedTiles) {
  for (const int splits : {automatic, 3}) {
    const int queries = sized(70, 150, 600);
    EXPECT_TRUE(make({.lengths = {queries + 20, 5}, .queries = {queries, 1}, .heads = 3, .splits = splits})
                    .decodes_right())
        << splits << " splits";
  }
}

TEST_P(Skewed, EmptyRequestsOfFewAndManyRows) {
  EXPECT_TRUE(make({.lengths = {0, 70, 0, 0}, .queries = {1, 1, 9, 2}, .heads = 128}).decodes_right());
}

TEST_P(Holes, AtTheEndOfEveryList) {
  constexpr int k = 1100;
  problem call = make({.lengths = ints(5, k), .holes = 0});
  for (int request = 0; const int live : {0, 1, 128, 700, k - 1}) {
    for (const int token : range(live, k)) call.entries[call.entry_index(request, token)] = -1;
    ++request;
  }
  EXPECT_TRUE(call.decodes_right());
}

TEST_P(Schedule, LongBatchAtFullLoad) {
  const int batch = sized(3, 6, 64);
  EXPECT_TRUE(
      sample_is_right(make(with_scales({.lengths = ints(batch, sized(200, 1000, 4096))})), batch, 12));
}

TEST_P(Skewed, OneLongRequestAmongShortOnes) {
  const int batch = sized(5, 20, 64);
  for (const int place : {0, batch / 2, batch - 1}) {
    ints lengths = random_lengths(batch, 0, sized(20, 60, 200));
    lengths[place] = sized(700, 1500, 16000);
    EXPECT_TRUE(make({.lengths = lengths}).decodes_right()) << "the long one is request " << place;
  }
}

TEST_P(Skewed, LongRequestsWithoutQueryTokens) {
  const int length = sized(600, 600, 5000);
  EXPECT_TRUE(
      make({.lengths = {length, length, length, 0, length}, .queries = {0, 2, 0, 1, 0}}).decodes_right());
}

TEST_P(Schedule, InvariantDraftsHaveTheSameBitsWithAndWithoutOffsets) {
  for (const int queries : sized(ints{4}, ints{2}, ints{1, 2, 4, 9})) {
    spec even{.lengths = {sized(300, 900, 5000), 70}, .each_queries = queries, .batch_invariant = true};
    problem without = make(even);
    even.queries = {queries, queries};
    problem with = make(even);
    ASSERT_TRUE(without.decodes_right());
    ASSERT_TRUE(with.run());
    EXPECT_TRUE(same_bits(without.bits(), with.bits())) << queries << " query tokens";
  }
}

TEST_P(Splits, AnyCount) {
  for (const int splits : sized(ints{1, 2, 7, 1024}, ints{1, 2, 7, 1024},
                                ints{1, 2, 3, 4, 5, 6, 7, 12, 13, 32, 44, 100, 1024})) {
    problem cut = make({.lengths = {sized(500, 1800, 9000), 0, 70}, .heads = 5, .splits = splits});
    EXPECT_TRUE(cut.decodes_right()) << splits << " splits";
  }
}

TEST_P(Splits, MorePartsThanTheMergeLoadsAtOnce) {
  // A wave of 64 lanes takes 128 parts of a small tile, and 64 of any other.
  EXPECT_TRUE(make({.lengths = {4200}, .heads = 3, .splits = 131}).decodes_right());
  EXPECT_TRUE(make({.lengths = {2100}, .heads = 17, .splits = 65}).decodes_right());
}

TEST_P(Splits, MorePartsThanWorkgroups) {
  EXPECT_TRUE(make({.lengths = {sized(1800, 9000, 70000)}, .heads = 2, .splits = 1024}).decodes_right());
  const int batch = sized(5, 9, 100);
  EXPECT_TRUE(make({.lengths = random_lengths(batch, 0, sized(200, 600, 900)),
                    .each_queries = 2,
                    .heads = 7,
                    .splits = 5})
                  .decodes_right());
}

}  // namespace
}  // namespace mla::test
