// Repeatability, graphs, corrupt tables and NaN.
#include <algorithm>
#include <climits>
#include <vector>

#include "select/problem.hpp"

namespace mla::test::indexer {
namespace {

using Contract = every_config;

bool is_marked(problem& call, int token) {
  const std::vector<std::int32_t> row = call.positions(token);
  return std::ranges::count(row, corrupt_position) == std::ssize(row);
}

TEST_P(Contract, TheSameBitsInAnyBatchAndPages) {
  const request own{.length = 1500, .queries = 2, .seed = 99};
  problem alone({.config = GetParam(), .requests = {own}, .k = 300});
  problem among({.config = GetParam(), .requests = {{777, 3}, own, {1200, 1}}, .k = 300, .page_size = 5});
  alone.run(1);
  among.run(3);
  EXPECT_TRUE(alone.is_right());
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(alone.positions(i), among.positions(3 + i));
    EXPECT_EQ(alone.scores(i), among.scores(3 + i));
  }
}

TEST_P(Contract, EitherResultAloneIsTheSame) {
  spec wanted{.config = GetParam(), .requests = {{600, 2}}, .causal = false};
  problem both(wanted);
  wanted.scores_width = 0;
  problem positions(wanted);
  wanted.scores_width = 250;
  wanted.k = 0;
  problem scores(wanted);
  for (problem* call : {&both, &positions, &scores}) {
    call->run();
    EXPECT_TRUE(call->is_right());
  }
  EXPECT_EQ(positions.positions(1), both.positions(1));
  std::vector<std::uint32_t> first = both.scores(1);
  first.resize(250);
  EXPECT_EQ(scores.scores(1), first);
}

TEST_P(Contract, AGraphFollowsLengthsThatChange) {
  problem call({.config = GetParam(), .requests = {{640, 1}, {320, 3}}});
  const backend::stream queue;
  call.upload();
  const backend::graph graph(queue, [&] { ASSERT_TRUE(call.enqueue(queue).ok()); });
  EXPECT_EQ(graph.launches(), machine().gpu ? 2 : 0);
  for (int step = 0; step < 3; ++step) {
    call.lengths()[0] -= 20;
    call.qo_indptr()[1] = step;
    call.upload();
    graph.replay();
    queue.synchronize();
    call.download();
    EXPECT_TRUE(call.is_right());
  }
}

TEST_P(Contract, WaitsForTheKernelBefore) {
  problem call({.config = GetParam(), .requests = {{400, 2}, {100, 1}}});
  const backend::stream queue;
  call.upload_slowly(queue);
  ASSERT_TRUE(call.enqueue(queue).ok());
  queue.synchronize();
  call.download();
  EXPECT_TRUE(call.is_right());
}

TEST_P(Contract, ACorruptPageIdMarksOnlyTheTokensThatSeeIt) {
  problem call({.config = GetParam(), .requests = {{200}, {257, 2}, {30}, {200}}});
  for (const int id : {-1, call.pages(), INT_MAX, INT_MIN}) {
    call.entries_of(1)[4] = id;
    call.entries_of(2)[0] = id;
    call.run();
    EXPECT_TRUE(call.is_right());
    EXPECT_FALSE(is_marked(call, 1));
    EXPECT_TRUE(is_marked(call, 2) && is_marked(call, 3));
  }
  const status found = call.validate();
  EXPECT_EQ(found.code, status_code::invalid_table);
  EXPECT_EQ(found.request, 1);
}

TEST_P(Contract, ACorruptLengthMarksItsRequest) {
  problem call({.config = GetParam(), .requests = {{200}, {100, 2}, {200}}});
  EXPECT_TRUE(call.validate().ok());
  for (const int length : {-1, 100000, INT_MAX}) {
    call.lengths()[1] = length;
    call.run();
    EXPECT_TRUE(call.is_right());
    EXPECT_TRUE(is_marked(call, 1) && is_marked(call, 2));
  }
}

TEST_P(Contract, OffsetsOutOfOrderMarkEveryToken) {
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{1, 2, 4}, {0, 3, 2}, {0, 2, 5}, {0, INT_MIN, 4}, {0, INT_MAX, INT_MAX}}) {
    problem call({.config = GetParam(), .requests = {{200, 2}, {100, 2}}});
    std::ranges::copy(offsets, call.qo_indptr().begin());
    call.run();
    EXPECT_TRUE(call.wrote_only_results());
    for (int token = 0; token < 4; ++token) EXPECT_TRUE(is_marked(call, token));
    EXPECT_EQ(call.validate().code, status_code::invalid_table);
  }
}

TEST_P(Contract, ANanScoreRanksLast) {
  problem call({.config = GetParam(), .requests = {{66}, {100}}});
  for (const int position : {3, 20, 65}) call.spoil_key(0, position);
  call.run();
  std::vector<std::int32_t> expected;
  for (int t = 0; t < 66; ++t) {
    if (t != 3 && t != 20) expected.push_back(t);
  }
  EXPECT_EQ(call.positions(0), expected);
  EXPECT_TRUE(call.is_right(std::vector{1}));
}

TEST_P(Contract, NoRequestAndNoToken) {
  for (const int padding : {0, 2}) {
    problem call({.config = GetParam(), .padding = padding});
    call.run();
    EXPECT_TRUE(call.is_right());
  }
}

INSTANTIATE_TEST_SUITE_P(Indexer, Contract, all_configs(), config_name);

using CorruptPageList = device_test;

TEST_F(CorruptPageList, OffsetsOutsideTheIndicesMarkTheirRequest) {
  problem call({.config = config::fnuz_32, .requests = {{200}, {30}, {100, 2}}});
  for (const int offset : {-1, call.page_offsets()[2] - 1, 100000, INT_MAX, INT_MIN}) {
    call.page_offsets()[3] = offset;
    call.run();
    EXPECT_TRUE(call.is_right()) << offset;
    EXPECT_TRUE(!is_marked(call, 1) && is_marked(call, 2) && is_marked(call, 3)) << offset;
    EXPECT_EQ(call.validate().request, 2) << offset;
  }
}

using ShuffledKeys = device_test;

TEST_F(ShuffledKeys, GiveTheBitsOfPlainOnes) {
  problem call({.requests = {{700, 2}, {21, 1}}, .page_size = 32});
  call.run();
  const std::vector<std::int32_t> positions = call.positions(1);
  const std::vector<std::uint32_t> scores = call.scores(2);
  call.shuffle_keys();
  call.upload();
  const backend::stream queue;
  ASSERT_TRUE(entry_points<shuffled_64>::select(call.args<shuffled_64>(), queue).ok());
  queue.synchronize();
  call.download();
  EXPECT_EQ(call.positions(1), positions);
  EXPECT_EQ(call.scores(2), scores);
  EXPECT_EQ(reference::judge(call.args<shuffled_64>(true), reference::hopper_score_error).failure, "");
}

TEST_F(ShuffledKeys, NeedPagesOfWholeGroups) {
  problem call({.requests = {{50, 1}}, .page_size = 24});
  EXPECT_STREQ(entry_points<shuffled_64>::select(call.args<shuffled_64>(), backend::stream()).argument,
               "keys.page_size");
}

using OwnKernels = device_test;

TEST_F(OwnKernels, GetTheLibrarysPositionsAndTheirOwnParameters) {
  if (!machine().gpu) GTEST_SKIP() << "the CPU has no kernels";
  problem call({.config = config::mxfp4_16, .requests = {{20, 1}, {700, 2}}});
  call.run();
  std::vector<std::int32_t> expected = call.positions(2);
  for (std::int32_t& position : expected) position += 1000;
  call.upload();
  const backend::stream queue;
  ASSERT_TRUE(select_with_offset(call.args<mxfp4_16>(), queue, 1000).ok());
  queue.synchronize();
  call.download();
  EXPECT_EQ(call.positions(2), expected);
}

}  // namespace
}  // namespace mla::test::indexer
