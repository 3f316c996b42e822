// Sizes and crowding far beyond the usual. Like those of decode, these run only if MLA_TEST_LOAD=1.
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#include "select/problem.hpp"

namespace mla::test::indexer {
namespace {

using Load = every_config;

TEST_P(Load, PoolOver32GiB) {
  problem call({.config = GetParam(), .requests = {{700, 2}, {90}}, .page_size = 16});
  call.run_in_large_pool(std::int64_t{sized(5, 33, 33)} << 30);
  EXPECT_TRUE(call.is_right());
}

TEST_P(Load, OneRequestOfFourMillionTokens) {
  problem call({.config = GetParam(), .requests = {{1 << sized(14, 20, 22)}}, .k = 2048});
  call.run();
  EXPECT_TRUE(call.is_right());
}

TEST_P(Load, BatchOf65536) {
  spec wanted{.config = GetParam(), .k = 4, .page_size = 4, .scores_width = 8};
  for (int i = 0; i < sized(300, 65536, 65536); ++i) wanted.requests.push_back({i == 200 ? 50000 : i % 9});
  problem call(wanted);
  call.run();
  EXPECT_TRUE(call.is_right());
}

TEST_P(Load, HundredThousandReplaysWithChangingLengths) {
  problem call({.config = GetParam(), .requests = {{3200, 1}, {640, 3}, {64, 1}}, .k = 300});
  const backend::stream queue;
  call.upload();
  const backend::graph graph(queue, [&] { ASSERT_TRUE(call.enqueue(queue).ok()); });
  for (int step = 0; step < sized(2, 4, 50); ++step) {
    --call.lengths()[step % 3];
    call.upload();
    for (int replay = 0; replay < sized(2, 5, 2000); ++replay) graph.replay();
    queue.synchronize();
    call.download();
    ASSERT_TRUE(call.is_right()) << "step " << step;
  }
}

TEST_P(Load, TwoThreadsOnTwoStreamsWhileAnotherKernelHoldsTheDevice) {
  std::deque<problem> calls;
  for (const int length : {300, sized(3000, 30000, 30000)})
    calls.emplace_back(spec{.config = GetParam(), .requests = {{length, 2}, {70}}, .k = 200}).upload();

  const std::size_t bytes = std::size_t{1} << sized(20U, 24U, 30U);
  const device_memory from = allocate(bytes);
  const device_memory to = allocate(bytes);
  backend::fill(from.get(), 0, bytes);
  const backend::stream other;
  backend::copy_slowly(std::vector<backend::transfer>(16, {to.get(), from.get(), bytes}), other,
                       4 * machine().compute_units);
  {
    std::deque<std::jthread> threads;
    for (problem& call : calls) {
      threads.emplace_back([&call] {
        const backend::stream queue;
        for (int round = 0; round < sized(2, 4, 2000); ++round) ASSERT_TRUE(call.enqueue(queue).ok());
        queue.synchronize();
      });
    }
  }
  other.synchronize();
  for (problem& call : calls) {
    call.download();
    EXPECT_TRUE(call.is_right());
  }
}

std::vector<config> loaded_configs() {
  if (environment_number("MLA_TEST_LOAD") != 1U) return {};
  return {config::fn_64, config::fnuz_32, config::mxfp4_16};
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Load);
INSTANTIATE_TEST_SUITE_P(Indexer, Load, testing::ValuesIn(loaded_configs()), config_name);

}  // namespace
}  // namespace mla::test::indexer
