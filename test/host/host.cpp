// Every other test trusts the judge, so these show that it can fail. Then what only the CPU back end has.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <new>
#include <numeric>
#include <random>
#include <vector>

#include "mla/mla.hpp"
#include "mla/reference.hpp"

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

namespace mla {
namespace {

struct small_rows : default_config {
  using paging = block_table;
  static constexpr int latent = 256;
  static constexpr int rope = 0;
};

struct small_fast_rows : small_rows {
  static constexpr mla::precision precision = mla::precision::fast;
};

/// Requests of 600 and 0 tokens and a padding token, with the reference's own result rounded into out and
/// lse.
template <class Config>
struct solved {
  static constexpr std::size_t width = 256;
  static constexpr int heads = 2;
  static constexpr int length = 600;

  std::vector<bf16> q = normal(width * heads * 3, 1);
  std::vector<bf16> rows = normal(width * length, 2);
  std::vector<bf16> out = std::vector<bf16>(q.size());
  std::array<float, 6> lse{};
  std::array<std::int32_t, 2> table{0, 0};
  std::array<std::int32_t, 2> lengths{length, 0};
  std::array<std::int32_t, 3> qo_indptr{0, 1, 2};
  decode_args<Config> args;

  solved() {
    args.batch = 2;
    args.tokens = 3;
    args.heads = heads;
    args.q = packed_query<Config>(q.data(), heads);
    args.qo_indptr = qo_indptr.data();
    args.cache = packed_cache<Config>(rows.data(), 1, length);
    args.pages = {table.data(), 1, 1, lengths.data()};
    args.out = packed_output<Config>(out.data(), heads);
    args.lse = lse.data();
    args.sm_scale = 0.02F;
    std::size_t index = 0;
    for (int token = 0; token < args.tokens; ++token) {
      for (const reference::row& row : reference::attend(args, token)) {
        for (std::size_t i = 0; i < width; ++i)
          out[(index * width) + i] = from_float<bf16>(static_cast<float>(row.out[i]));
        lse[index++] = static_cast<float>(row.lse);
      }
    }
  }

  static std::vector<bf16> normal(std::size_t count, unsigned seed) {
    std::mt19937 random(seed);
    std::normal_distribution<float> distribution;
    std::vector<bf16> values(count);
    for (bf16& value : values) value = from_float<bf16>(distribution(random));
    return values;
  }

  void scale_out(float factor) {
    for (bf16& value : out) value = from_float<bf16>(to_float(value) * factor);
  }

  [[nodiscard]] std::string failure(reference::data values = reference::data::normal,
                                    std::span<const int> requests = {}) const {
    return reference::judge(args, values, requests).failure;
  }
};

testing::AssertionResult starts_with(const std::string& text, const std::string& start) {
  return text.starts_with(start) ? testing::AssertionSuccess()
                                 : testing::AssertionFailure() << '"' << text << '"';
}

TEST(Judge, PassesTheRoundedTruthAndMeasuresTheRounding) {
  const solved<small_rows> problem;
  const reference::verdict verdict = reference::judge(problem.args, reference::data::normal);
  EXPECT_EQ(verdict.failure, "");
  EXPECT_NEAR(verdict.relative_error, 1.7e-3, 0.3e-3);
}

TEST(Judge, RefusesZerosAndSmallErrorsEverywhere) {
  solved<small_rows> problem;
  problem.scale_out(1.008F);
  EXPECT_TRUE(starts_with(problem.failure(), "request 0: the relative error"));
  EXPECT_EQ(problem.failure(reference::data::any), "");
  problem.scale_out(0);
  EXPECT_TRUE(starts_with(problem.failure(reference::data::any), "request 0, token 0, head 0: out["));
}

TEST(Judge, RefusesOneWrongElement) {
  for (const float error : {0.01F, NAN, INFINITY}) {
    solved<small_rows> problem;
    problem.out[300] = from_float<bf16>(to_float(problem.out[300]) + error);
    EXPECT_TRUE(starts_with(problem.failure(reference::data::any), "request 0, token 0, head 1: out[44]"))
        << error;
  }
}

TEST(Judge, RefusesAWrongLseOrBase) {
  solved<small_rows> problem;
  problem.lse[1] += 2e-3F;
  EXPECT_TRUE(starts_with(problem.failure(), "request 0, token 0, head 1: lse"));
  problem.args.lse_base = lse_base::two;
  EXPECT_TRUE(starts_with(problem.failure(), "request 0, token 0, head 0: lse"));
}

TEST(Judge, WantsExactZerosAndMinusInfinityInEmptyAndPaddingRows) {
  solved<small_rows> problem;
  problem.out.back().bits = 1;
  EXPECT_TRUE(starts_with(problem.failure(), "request 2, token 2, head 1: out[255]"));
  problem.lse[2] = -3e38F;
  EXPECT_TRUE(starts_with(problem.failure(), "request 1, token 1, head 0: lse"));
}

TEST(Judge, WantsNanFromACorruptRequestAndJudgesOnlyThoseNamed) {
  solved<small_rows> problem;
  problem.lengths[1] = -1;
  EXPECT_TRUE(starts_with(problem.failure(), "request 1, token 1, head 0: out[0] is 0, expected nan"));
  EXPECT_EQ(problem.failure(reference::data::normal, std::array{0}), "");
  EXPECT_EQ(problem.failure(reference::data::normal, std::array{2}), "requests: must be from 0 to batch - 1");
}

TEST(Judge, PassesNothingWhoseInputIsNan) {
  solved<small_rows> problem;
  problem.rows[5].bits = 0xFFFF;
  problem.scale_out(NAN);
  problem.lse.fill(NAN);
  EXPECT_TRUE(starts_with(problem.failure(), "request 0, token 0, head 0: the input is not finite"));
}

TEST(Judge, HoldsTheFastPrecisionToItsOwnBounds) {
  solved<small_fast_rows> problem;
  problem.scale_out(1.05F);
  problem.lse[0] += 0.09F;
  EXPECT_EQ(problem.failure(), "");
  problem.scale_out(1.02F);
  EXPECT_TRUE(starts_with(problem.failure(), "request 0: the relative error"));
  problem.lse[0] += 0.02F;
  EXPECT_TRUE(starts_with(problem.failure(), "request 0, token 0, head 0: lse"));
}

TEST(Reference, HasNoRowsForATokenOutsideQ) {
  const solved<small_rows> problem;
  EXPECT_EQ(reference::attend(problem.args, 2).size(), 2U);
  EXPECT_TRUE(reference::attend(problem.args, 3).empty());
  EXPECT_TRUE(reference::attend(problem.args, -1).empty());
}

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
}  // namespace mla
