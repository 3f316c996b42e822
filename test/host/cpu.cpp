// What only the CPU back end has.
#include <gtest/gtest.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <new>
#include <optional>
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

TEST(Cpu, RefusesInstructionsThatItLacks) {
  using namespace detail::host;  // NOLINT(google-build-using-namespace)
  EXPECT_EQ(instructions_named(""), (instruction_choice{quickest_instructions(), amx::request()}));
  EXPECT_EQ(instructions_named("portable"), (instruction_choice{instructions::portable, false}));
  EXPECT_EQ(instructions_named("amx").has_value(), amx::request());
  EXPECT_EQ(instructions_named("sse9"), std::nullopt);
  EXPECT_EQ(instructions_named("avx512_bf16").has_value(),
            widest_instructions() == instructions::avx512_bf16);
}

template <class T>
void expect_every_code_to_widen() {
  for (int code = 0; code < 1 << (8 * sizeof(T)); ++code) {
    const T stored{static_cast<decltype(T::bits)>(code)};
    const float got = detail::host::widened(stored);
    if (std::isnan(to_float(stored))) {
      ASSERT_TRUE(std::isnan(got)) << code;
    } else {
      ASSERT_EQ(std::bit_cast<int>(got), std::bit_cast<int>(to_float(stored))) << code;
    }
  }
}

TEST(Cpu, WidensEveryCode) {
  expect_every_code_to_widen<fp16>();
  expect_every_code_to_widen<fp8_e4m3fn>();
  expect_every_code_to_widen<fp8_e4m3fnuz>();
}

TEST(Cpu, WeightsArePowersOfTwoWithEveryInstructionSet) {
  using namespace detail::host;  // NOLINT(google-build-using-namespace)
  for (int set = 0; set <= static_cast<int>(widest_instructions()); ++set) {
    std::vector<lanes> logits(1500);
    for (std::size_t t = 0; t < logits.size(); ++t) {
      for (std::size_t row = 0; row < tile_rows; ++row) logits[t][row] = -static_cast<float>(t * row) / 151;
    }
    logits[1][1] = -INFINITY;
    logits[2][2] = NAN;
    softmax_rows rows{};
    rows.largest.fill(-3);
    std::vector<lanes> weights = logits;
    run_kernel<softmax_rows>(static_cast<instructions>(set), &rows, weights.data(), weights.size());
    EXPECT_TRUE(std::isnan(rows.sum[2]));
    EXPECT_EQ(weights[1][1], 0);
    for (std::size_t row = 3; row < tile_rows; ++row) {
      EXPECT_EQ(rows.keep[row], 0.125F);
      for (std::size_t t = 0; t < logits.size(); ++t) {
        const double exact = std::exp2(double{logits[t][row]});
        ASSERT_NEAR(weights[t][row], exact, (2e-7 * exact) + 0x1p-150)
            << "2^" << logits[t][row] << " with set " << set;
      }
    }
  }
}

}  // namespace
}  // namespace mla::test
