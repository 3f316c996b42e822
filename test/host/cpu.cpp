// What only the CPU back end has.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <new>
#include <numeric>
#include <vector>

#include "solved.hpp"

namespace {
std::atomic<int> allocations{0};
}  // namespace

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace mla::test {
namespace {

TEST(Cpu, OneThreadAllocatesNothing) {
  solved<small_rows> problem;
  ASSERT_TRUE(cpu::workspace_size(problem.args, problem.args.workspace_bytes).ok());
  const int at_start = allocations;
  std::vector<std::byte> workspace(problem.args.workspace_bytes);
  problem.args.workspace = workspace.data();
  problem.scale_out(NAN);
  EXPECT_TRUE(cpu::decode(problem.args, 1).ok());
  EXPECT_TRUE(cpu::validate(problem.args).ok());
  EXPECT_EQ(allocations - at_start, 1);  // the workspace
  EXPECT_EQ(problem.failure(), "");
}

TEST(Cpu, RefusesANegativeNumberOfThreads) {
  solved<small_rows> problem;
  problem.args.splits = 1;
  EXPECT_EQ(cpu::decode(problem.args, -1).message(), "threads: must be mla::automatic or at least 1");
}

TEST(Cpu, ParallelForVisitsEachItemOnce) {
  for (const int threads : {automatic, 1, 3, 1000}) {
    std::vector<std::atomic<int>> visits(300);
    detail::parallel_for(std::ssize(visits), [&](std::int64_t i) { ++visits[i]; }, threads);
    for (const std::atomic<int>& count : visits) ASSERT_EQ(count, 1) << threads << " threads";
  }
}

// The suite runs only the widest instructions that the machine has.
TEST(Cpu, TheNarrowestSimdMultipliesToo) {
  using detail::host::lanes;
  std::array<float, 12> a{};  // [4, 3]
  std::iota(a.begin(), a.end(), 1.0F);
  std::array<lanes, 3> b{};
  for (std::size_t j = 0; j < b.size(); ++j) std::iota(b[j].begin(), b[j].end(), static_cast<float>(100 * j));
  std::array<lanes, 4> c{};
  for (lanes& row : c) row.fill(7);
  detail::host::multiply_add<detail::host::simd128>(c.data(), {a.data(), 3, 1}, b.data(), 4, 3,
                                                    std::make_index_sequence<detail::host::simd_sums>{});
  for (std::size_t i = 0; i < c.size(); ++i) {
    for (std::size_t lane = 0; lane < c[i].size(); ++lane) {
      EXPECT_EQ(c[i][lane],
                7 + (a[3 * i] * b[0][lane]) + (a[(3 * i) + 1] * b[1][lane]) + (a[(3 * i) + 2] * b[2][lane]));
    }
  }
}

}  // namespace
}  // namespace mla::test
