// Sizes and crowding far beyond the usual. These need about 40 GiB of device memory and minutes, so they run
// only if MLA_TEST_LOAD=1.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <future>
#include <string>
#include <thread>

#include "suite/suite.hpp"
#include "support/values.hpp"

namespace mla::test {
namespace {

MLA_SUITE(Load, environment_number("MLA_TEST_LOAD") == 1U);
MLA_SUITE(LoadOfPages, environment_number("MLA_TEST_LOAD") == 1U && !c.sparse() && c.page_size == dynamic);
MLA_SUITE(LoadOfTwoCaches, environment_number("MLA_TEST_LOAD") == 1U && c.extra_cache.has_value());

/// With all that only some configs take: lists with lengths, a window, and a second cache.
problem with_every_option(const config& kind, spec description) {
  description.list_lengths = kind.sparse();
  if (kind.any_mask) description.window = 1000;
  problem call(kind, description);
  if (kind.extra_cache) {
    const int batch = static_cast<int>(description.lengths.size());
    const int longest = std::min(std::ranges::max(description.lengths), 300);
    call.add_extra({.lengths = random_lengths(batch, 0, longest), .page_size = 2, .list_lengths = true});
  }
  return call;
}

ints a_page_in_each_gib(const problem& pool) {
  const std::int64_t page_bytes = pool.args.latent.outer_stride * pool.args.latent.element_bytes;
  ints ids;
  for (const int gib : range(0, pool.args.batch))
    ids.push_back(static_cast<int>((std::int64_t{gib} << 30) / page_bytes));
  return ids;
}

TEST_P(Load, PoolOver32GiB) {
  problem far = make({.lengths = ints(sized(6, 34, 34), 1)});
  ASSERT_TRUE(run_in_large_pool(far, a_page_in_each_gib(far)));
  EXPECT_TRUE(far.is_right());
}

TEST_P(LoadOfTwoCaches, SecondPoolOver32GiB) {
  const ints lengths(sized(6, 34, 34), 1);
  problem both = make({.lengths = lengths});
  problem& far = both.add_extra({.lengths = lengths});
  ASSERT_TRUE(run_in_large_pool(both, a_page_in_each_gib(far), &far));
  EXPECT_TRUE(both.is_right());
}

TEST_P(Load, OneRequestOfFourMillionTokens) {
  constexpr int length = 1 << 22;
  // Half of the tokens have V = 2, and the last one weighs as much as all the others.
  spec huge = crafted(
      {.lengths = {length + 1}},
      [](int, int token) { return token == length ? 4.0F : static_cast<float>(token % 2 * 2); },
      [](int, int token) { return token == length ? 1.0F : 0.0F; });
  huge.sm_scale = config().fast ? 0 : std::log(static_cast<float>(length));
  problem decoded = make(huge);
  ASSERT_TRUE(decoded.run());
  EXPECT_TRUE(config().fast ? has_result(decoded, 0, 1, std::log(length))
                            : has_result(decoded, 0, 2.5, std::log(2 * length)));
}

TEST_P(LoadOfPages, TheLongestRequest) {
  // Its table names one page over and over. V is 1 and 3 in turn, at equal logits.
  constexpr int page_size = 1024;
  const int length = sized(1 << 13, 1 << 20, 1 << 30);
  problem call = make(crafted({.lengths = {page_size}, .page_size = page_size},
                              [](int, int token) { return static_cast<float>(1 + (token % 2 * 2)); }));
  const buffer entries = uploaded(ints(length / page_size, call.entries[0]));
  const buffer offsets = uploaded(ints{0, length / page_size, length});
  call.upload();
  arguments args = call.on_device();
  const auto* words = offsets.device<std::int32_t>();
  args.page_list = {words, entries.device<std::int32_t>(), length / page_size, nullptr};
  args.block_table = {entries.device<std::int32_t>(), length / page_size, 0, words + 2};
  ASSERT_EQ(config().call(entry::decode, args, call.stream()).message(), "success");
  ASSERT_TRUE(call.download());
  EXPECT_TRUE(has_result(call, 0, 2, std::log(length)));
  if (!config().any_mask) return;
  args.window = 3000;
  ASSERT_EQ(config().call(entry::decode, args, call.stream()).message(), "success");
  ASSERT_TRUE(call.download());
  EXPECT_TRUE(has_result(call, 0, 2, std::log(args.window)));
}

TEST_P(Load, BatchOf65536) {
  const int batch = sized(300, 65536, 65536);
  ints lengths = random_lengths(batch, 0, 8);
  if (!config().sparse()) lengths[batch * 5 / 8] = 50000;
  EXPECT_TRUE(with_every_option(config(), {.lengths = lengths, .heads = 4, .page_size = 4}).decodes_right());
}

TEST_P(Load, HundredThousandReplaysWithChangingLengths) {
  // The graph steps through four sets of tables, each written by a kernel, and keeps each step's LSE.
  constexpr int steps = 4;
  problem call = with_every_option(config(), {.lengths = ints(8, 1500)});
  const std::size_t lse_bytes = sizeof(float) * call.args.tokens * call.args.heads;
  std::vector<std::uint8_t> expected(steps * lse_bytes);
  buffer kept(expected.size(), 0);
  std::vector<device_memory> staged;
  std::vector<std::vector<backend::transfer>> writes(steps);
  generator random(1);
  for (int step = 0; step < steps; ++step) {
    ints lengths(8);
    for (int& length : lengths) length = random.between(0, step % 2 == 0 ? 1500 : 100);
    call.set_lengths(lengths);
    ASSERT_TRUE(call.decodes_right());
    backend::copy(&expected[step * lse_bytes], call.args.lse, lse_bytes);
    for (buffer& table : call.tables()) {
      void* copy = staged.emplace_back(allocate(table.size())).get();
      backend::copy(copy, table.host().data(), table.size());
      writes[step].push_back({table.device(), copy, table.size()});
    }
  }
  const backend::graph graph(call.stream(), [&] {
    for (int step = 0; step < steps; ++step) {
      backend::copy_slowly(writes[step], call.stream(), 32);
      EXPECT_TRUE(call.enqueue());
      backend::copy_slowly({{kept.device() + (step * lse_bytes), call.on_device().lse, lse_bytes}},
                           call.stream());
    }
  });
  for (int replay = 0; replay < sized(2, 20, 100000); ++replay) {
    graph.replay();
    if (replay % 32 != 1) continue;
    kept.download();
    ASSERT_TRUE(std::ranges::equal(kept.host(), expected)) << "replay " << replay;
  }
  ASSERT_TRUE(call.download());
  EXPECT_TRUE(call.is_right());
}

TEST_P(Load, TwoThreadsOnTwoStreams) {
  std::deque<problem> calls;
  std::vector<std::vector<std::uint8_t>> alone;
  for (const int batch : {3, 40}) {
    ASSERT_TRUE(calls.emplace_back(with_every_option(config(), {.lengths = random_lengths(batch, 1, 3000)}))
                    .decodes_right());
    alone.push_back(calls.back().bits());
    calls.back().upload();
  }
  {
    std::deque<std::jthread> threads;
    for (const problem& call : calls) {
      threads.emplace_back([&call] {
        for (int round = 0; round < sized(2, 4, 2000); ++round) ASSERT_TRUE(call.enqueue());
      });
    }
  }
  for (std::size_t i = 0; i < calls.size(); ++i) {
    ASSERT_TRUE(calls[i].download());
    EXPECT_TRUE(same_bits(calls[i].bits(), alone[i]));
  }
}

TEST_P(Load, WhileAnotherKernelHoldsTheDevice) {
  problem call = with_every_option(config(), {.lengths = {20000, 5, 700}});
  ASSERT_TRUE(call.decodes_right());
  const std::vector<std::uint8_t> alone = call.bits();

  const std::size_t bytes = std::size_t{1} << sized(20U, 24U, 30U);
  const device_memory from = allocate(bytes);
  const device_memory to = allocate(bytes);
  backend::fill(from.get(), 0, bytes);
  const backend::stream other;
  // Eight workgroups fill a compute unit's threads: first half of them are taken, then all.
  for (const int per_unit : {4, 8}) {
    call.upload();
    backend::copy_slowly(std::vector<backend::transfer>(16, {to.get(), from.get(), bytes}), other,
                         per_unit * machine().compute_units);
    for (int round = 0; round < sized(1, 2, 200); ++round) ASSERT_TRUE(call.enqueue());
    ASSERT_TRUE(call.download());
    EXPECT_TRUE(same_bits(call.bits(), alone));
  }
}

/// Runs the current test in a second process too, unless this is it. The result is the exit code.
std::future<int> start_second_process() {
  if (environment_number("MLA_TEST_IS_SECOND") == 1U) return std::async([] { return 0; });
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string command = "env -u GTEST_TOTAL_SHARDS -u GTEST_SHARD_INDEX MLA_TEST_IS_SECOND=1 '" +
                              std::filesystem::read_symlink("/proc/self/exe").string() +
                              "' --gtest_brief=1 --gtest_filter=" + test.test_suite_name() + "." +
                              test.name();
  // NOLINTNEXTLINE(bugprone-command-processor, concurrency-mt-unsafe)
  return std::async(std::launch::async, [command] { return std::system(command.c_str()); });
}

TEST_P(Load, WhileAnotherProcessPreemptsIt) {
  // A graph outlasts a time slice. Each of its calls has an output of its own, and gets the small tile of a
  // kernel for more rows where the config has one.
  const int calls = sized(2, 1000, 1000);
  std::deque<problem> problems;
  for (const int heads : {17, 33}) {
    ASSERT_TRUE(problems.emplace_back(with_every_option(config(), {.lengths = {1000}, .heads = heads}))
                    .decodes_right());
  }
  const plane& widest = problems.back().args.out;
  const std::size_t bytes = widest.outer_stride * widest.element_bytes;
  buffer kept(calls * bytes, 0);
  const backend::stream queue;
  const backend::graph graph(queue, [&] {
    for (int i = 0; i < calls; ++i) {
      arguments args = problems[i % 2].on_device();
      args.out.data = kept.device() + (i * bytes);
      EXPECT_TRUE(config().call(entry::decode, args, queue).ok());
    }
  });
  kept.upload();
  graph.replay();
  kept.download();
  const std::vector alone(kept.host().begin(), kept.host().end());

  std::future<int> second = start_second_process();
  for (int replay = 0;
       replay < sized(1, 30, 100) || second.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
       ++replay) {
    graph.replay();
    kept.download();
    ASSERT_TRUE(std::ranges::equal(kept.host(), alone)) << "replay " << replay;
  }
  EXPECT_EQ(second.get(), 0);
}

}  // namespace
}  // namespace mla::test
