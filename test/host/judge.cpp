// Every other test trusts the judge, so these show that it can fail.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "solved.hpp"

namespace mla::test {
namespace {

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

}  // namespace
}  // namespace mla::test
