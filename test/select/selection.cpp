// The scores and the positions against the reference, over shapes and kinds of data.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "select/problem.hpp"
#include "support/values.hpp"

namespace mla::test::indexer {
namespace {

testing::AssertionResult solves(const spec& wanted) {
  problem call(wanted);
  call.run();
  return call.is_right();
}

using Selection = every_config;
using LongSelection = device_test;

TEST_P(Selection, LengthsAroundEveryBoundary) {
  spec wanted{.config = GetParam(), .ragged = false};
  for (const int length : {0, 1, 63, 64, 65, 127, 128, 129, 513, 1100}) wanted.requests.push_back({length});
  EXPECT_TRUE(solves(wanted));
}

TEST_P(Selection, RaggedQueriesAndPadding) {
  const std::vector<request> requests{{300, 2}, {90, 0}, {3, 5}, {260, 8}, {0, 2}, {140, 19}, {0, 0}};
  EXPECT_TRUE(solves({.config = GetParam(), .requests = requests, .k = 37, .padding = 3}));
}

TEST_P(Selection, AnyPageSize) {
  for (const int page_size : {1, 2, 7, 16, 1000}) {
    EXPECT_TRUE(solves({.config = GetParam(), .requests = {{333, 2}, {70}}, .page_size = page_size}))
        << page_size;
  }
}

TEST_P(Selection, EveryCode) {
  EXPECT_TRUE(solves({.config = GetParam(), .requests = {{900, 3}}, .k = 500, .data = data::any_codes}));
}

TEST_P(Selection, SmallIntegersAreExactAndTiesGoToTheLater) {
  EXPECT_TRUE(solves({.config = GetParam(), .requests = {{2000, 2}}, .k = 700, .data = data::integers}));
}

TEST_P(Selection, VisibleLengthsReplaceTheCausalMask) {
  problem call(
      {.config = GetParam(), .requests = {{500, 4}, {200, 2}}, .visible = {125, 0, 500, 10, 9999, -4}});
  call.run();
  EXPECT_TRUE(call.is_right());
  const std::vector<std::ptrdiff_t> seen{125, 0, 500, 10, 200, 0};
  for (int token = 0; token < 6; ++token) {
    EXPECT_EQ(500 - std::ranges::count(call.scores(token), ~0U), seen[static_cast<std::size_t>(token)]);
  }
}

TEST_P(Selection, RandomProblems) {
  const std::uint64_t first = environment_number("MLA_TEST_SEED").value_or(0);
  const std::uint64_t cases = environment_number("MLA_TEST_CASES").value_or(sized(3, 10, 15));
  for (std::uint64_t seed = first; seed < first + cases; ++seed) {
    generator random(mix(seed, static_cast<std::uint64_t>(GetParam())));
    spec wanted{
        .config = GetParam(),
        .k = random.pick({1, 3, 100, 512, 2048, 4096}),
        .page_size = random.pick({1, 5, 64, 256}),
        .data = random.pick({data::normal, data::any_codes, data::integers, data::equal, data::rising}),
        .causal = !random.one_in(3),
        .padding = random.between(0, 2)};
    for (int i = random.between(1, 5); i > 0; --i) {
      wanted.requests.push_back(
          {random.between(0, random.pick({50, sized(1500, 6000, 30000)})), random.pick({0, 1, 2, 9})});
    }
    if (random.one_in(3)) {
      for (const request& one : wanted.requests) {
        for (int i = 0; i < one.queries; ++i) wanted.visible.push_back(random.between(-1, one.length + 1));
      }
      wanted.visible.resize(wanted.visible.size() + static_cast<std::size_t>(wanted.padding));
    }
    problem call(wanted);
    if (const std::span ids = call.entries_of(0); !ids.empty() && random.one_in(4))
      ids[random.between(0, static_cast<int>(ids.size()) - 1)] = random.pick({-1, call.pages()});
    call.run();
    EXPECT_TRUE(call.is_right()) << "MLA_TEST_SEED=" << seed << " MLA_TEST_CASES=1";
  }
}

INSTANTIATE_TEST_SUITE_P(Indexer, Selection, all_configs(), config_name);

TEST_F(LongSelection, EveryK) {
  for (const int k : {1, 2, 1023, 4095, 4096}) {
    EXPECT_TRUE(solves({.config = config::mxfp4_16, .requests = {{5000}, {4096}}, .k = k})) << k;
  }
}

TEST_F(LongSelection, MoreRequestsThanThreads) {
  spec wanted{.config = config::mxfp4_16, .k = 8};
  for (int i = 0; i < 1300; ++i) wanted.requests.push_back({i % 200, i % sized(97, 3, 3) == 1 ? 1 : 0});
  EXPECT_TRUE(solves(wanted));
}

// A GPU searches these through the maxima of groups of 32, 8 and 4 keys.
TEST_F(LongSelection, GroupsOfEverySize) {
  for (const int k : {5, 300, 4096}) {
    for (const data kind : {data::normal, data::integers}) {
      EXPECT_TRUE(solves({.config = config::mxfp4_16, .requests = {{17001}}, .k = k, .data = kind})) << k;
    }
  }
}

TEST_F(LongSelection, FewVisibleKeysOfMany) {
  // The first sees too few to search by groups, and too many for a workgroup's registers.
  EXPECT_TRUE(solves({.config = config::mxfp4_16,
                      .requests = {{140000, 3}},
                      .k = 4096,
                      .data = data::integers,
                      .visible = {32767, 32768, 5}}));
}

TEST_F(LongSelection, EqualScoresGiveTheLastKeys) {
  for (const int length : {3000, sized(40000, 200000, 1 << 20)}) {
    problem call({.config = config::mxfp4_16, .requests = {{length}}, .k = 2048, .data = data::equal});
    call.run();
    std::vector<std::int32_t> last(2048);
    std::iota(last.begin(), last.end(), length - 2048);
    EXPECT_EQ(call.positions(0), last);
  }
}

// A GPU's workspace holds 65536 scores for each compute unit. Beyond that, workgroups keep only their best.
TEST_F(LongSelection, MoreScoresThanTheWorkspaceHolds) {
  const int pool = std::max(machine().gpu ? machine().compute_units : 1, 1) << 16;
  const int queries = sized(8, 8, 61);
  for (const data kind : {data::integers, data::rising}) {
    problem call({.config = config::mxfp4_16,
                  .requests = {{700, 2}, {0, 1}, {(pool / queries) + 2999, queries}, {90, 0}, {3000, 9}},
                  .k = kind == data::integers ? 2047 : 4096,
                  .data = kind,
                  .padding = 1});
    if (kind == data::rising) call.entries_of(0)[3] = -1;
    call.run();
    EXPECT_TRUE(call.is_right());
  }
}

}  // namespace
}  // namespace mla::test::indexer
