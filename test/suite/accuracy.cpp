// Hard values and every code of the small types, against the accuracy bounds.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

using detail::oracle::number;
using detail::oracle::value_of;

number fp8_number(const config& c) {
  return c.cache_element == number::e4m3fnuz ? number::e4m3fnuz : number::e4m3fn;
}
number fp8_number(format type) { return type == format::fp8_e4m3fnuz ? number::e4m3fnuz : number::e4m3fn; }

MLA_SUITE(NormalData, true);
MLA_SUITE(HardData, !c.fast);
MLA_SUITE(OneRow, !c.fast && c.heads == dynamic);
MLA_SUITE(WideRange, !c.fast && c.query == format::bf16 && c.output != format::fp16);
MLA_SUITE(Fp16Weights, !c.fast && (c.query == format::fp16 || c.cache == format::fp16) && !c.logit_cap);
MLA_SUITE(FastPrecision, c.fast);
MLA_SUITE(V32Cache, c.cache == format::ds_v32 && !c.logit_cap);
MLA_SUITE(OneFloatScale, c.cache_row.parts.scales.bytes == 4 && c.cache_row.parts.scales.element_bytes == 4);
MLA_SUITE(Fp8Cache, c.cache_element == number::e4m3fn || c.cache_element == number::e4m3fnuz);
MLA_SUITE(Fp8Query, is_fp8(c.query));
MLA_SUITE(Mxfp4Cache, c.cache == format::mxfp4);
MLA_SUITE(V41Fp4Cache, c.cache == format::ds_v41_fp4);
MLA_SUITE(FloatOutput, c.output == format::fp32);

TEST_P(NormalData, LongRequestsAtBothUsualScales) {
  for (const float sm_scale : {0.1352F, 1 / 24.0F}) {
    for (const int splits : {automatic, 1}) {
      problem usual =
          make(with_scales({.lengths = {sized(400, 2000, 20000)}, .splits = splits, .sm_scale = sm_scale}));
      EXPECT_TRUE(usual.decodes_right()) << "sm_scale " << sm_scale << ", " << splits << " splits";
    }
  }
}

TEST_P(NormalData, ScalesOnEveryFormat) {
  EXPECT_TRUE(make({.lengths = {150, 20}, .q_scale = 0.37F, .cache_scale = 0.21F}).decodes_right());
}

TEST_P(NormalData, NegativeAndZeroScales) {
  EXPECT_TRUE(make({.lengths = {150, 20}, .each_queries = 2, .sm_scale = -0.1F}).decodes_right());
  EXPECT_TRUE(make({.lengths = {150, 20}, .each_queries = 2, .sm_scale = 0}).decodes_right());
}

/// The logit is the token's index times the step, in digits that every format holds.
spec sloped_logits(int length, float step) {
  spec sloped{.lengths = {length}, .splits = 1, .sm_scale = 16 * step, .logit_cap = 1e4F};
  sloped.edit_query = [](int, int, int, std::span<float> values) {
    std::ranges::fill(values, 0.0F);
    for (int digit = 0; digit < 6; ++digit)
      values[values.size() - 1 - digit] = std::ldexp(1.0F, (2 * digit) - 4);
  };
  sloped.edit_row = [](int, int token, std::span<float> values) {
    for (int digit = 0; digit < 6; ++digit)
      values[values.size() - 1 - digit] = static_cast<float>((token >> (2 * digit)) % 4);
  };
  return sloped;
}

TEST_P(FastPrecision, RisingLogitsRescaleWhatWasAdded) {
  // The maximum is raised in every third tile, in every second, and in each.
  for (const float step : {0.015F, 0.03F, 0.05F}) {
    problem rising = make(sloped_logits(sized(300, 700, 700), step));
    EXPECT_TRUE(rising.decodes_right()) << "step " << step;
    EXPECT_LT(rising.errors().relative_error, 6e-2) << "step " << step;
  }
}

TEST_P(FastPrecision, ALongSumOfValuesWithAMeanLosesNoTerms) {
  // Sums of 14 bits would lose about half of each late term.
  const auto shift = [](int, int, std::span<float> values) {
    for (float& value : values) value += 1;
  };
  problem shifted =
      make({.lengths = {sized(200, 8192, 8192)}, .splits = 1, .sm_scale = 0.001F, .edit_row = shift});
  EXPECT_TRUE(shifted.decodes_right());
  EXPECT_LT(shifted.errors().relative_error, 6e-2);
}

TEST_P(FastPrecision, ErrorCurve) {
  // --gtest_output=xml shows the errors. Above 0.1352, only finite results are promised.
  for (const float sm_scale :
       sized<std::vector<float>>({1}, {0.01F, 1}, {0.01F, 1 / 24.0F, 0.1F, 0.1352F, 0.25F, 0.5F, 1})) {
    problem usual =
        make({.lengths = std::vector(2, sized(100, 300, 2048)), .sm_scale = sm_scale, .logit_cap = 1e4F});
    EXPECT_TRUE(usual.decodes_right()) << "sm_scale " << sm_scale;
    const reference::verdict errors = usual.errors();
    RecordProperty("out at " + std::to_string(sm_scale), std::to_string(errors.relative_error));
    RecordProperty("lse at " + std::to_string(sm_scale), std::to_string(errors.lse_error));
  }
}

TEST_P(HardData, OutlierChannels) {
  const auto inflate = [](std::span<float> values) {
    for (std::size_t i = 7; i < values.size(); i += 97) values[i] *= 40;
  };
  EXPECT_TRUE(make({.lengths = {sized(150, 700, 5000), 30},
                    .sm_scale = 0.01F,
                    .edit_query = [=](int, int, int, std::span<float> values) { inflate(values); },
                    .edit_row = [=](int, int, std::span<float> values) { inflate(values); }})
                  .decodes_right());
}

TEST_P(HardData, QueryValuesOfVeryDifferentSizes) {
  // The large values meet zeros, so the logits come from values 2^-12 times as large as q's largest.
  const auto edit_query = [](int, int, int, std::span<float> values) {
    for (float& value : values) value /= 32;
    values[3] = 128;
  };
  const auto edit_row = [](int, int, std::span<float> values) { values[3] = 0; };
  EXPECT_TRUE(make({.lengths = {150}, .sm_scale = 4, .edit_query = edit_query, .edit_row = edit_row})
                  .decodes_right());
}

TEST_P(HardData, LogitsInTheThousands) {
  EXPECT_TRUE(
      make({.lengths = {sized(150, 700, 5000), 30}, .sm_scale = 60, .logit_cap = 3000}).decodes_right());
}

TEST_P(HardData, AllLogitsFarFromZero) {
  for (const float shift : {-4000.0F, 4000.0F}) {
    spec shifted{.lengths = {sized(150, 700, 5000), 3}, .sm_scale = 0.125F, .logit_cap = 1e5F};
    shifted.edit_query = [=](int, int, int, std::span<float> values) { values.back() = shift / 24; };
    shifted.edit_row = [](int, int, std::span<float> values) { values.back() = 192; };
    EXPECT_TRUE(make(shifted).decodes_right()) << shift;
  }
}

TEST_P(HardData, RisingAndFallingLogits) {
  for (const float step : {0.002F, 0.05F, 1.0F, -0.05F}) {
    EXPECT_TRUE(make(sloped_logits(sized(300, 700, 3000), step)).decodes_right()) << "step " << step;
  }
}

TEST_P(HardData, OneDominantTokenAndALongFaintTail) {
  const int length = sized(260, 1100, 8000);
  for (const float gap : sized<std::vector<float>>({7, 18}, {7, 12, 18}, {7, 12, 15, 18, 22})) {
    for (const int dominant : {0, length - 1}) {
      // The output is the tail's alone.
      spec faint = crafted(
          {.lengths = {length}, .splits = 1},
          [=](int, int token) { return token == dominant ? 0.0F : 96.0F; },
          [=](int, int token) { return token == dominant ? 0.0F : -1.0F; });
      faint.sm_scale = gap;
      EXPECT_TRUE(make(faint).decodes_right()) << "gap " << gap << ", dominant token " << dominant;
    }
  }
}

TEST_P(Fp16Weights, LoseNoMoreOfAFaintTailThanTheContractSays) {
  // The output is the tail's alone, whose weights go from 2^-29 to 2^-43.
  constexpr int tail = 600;
  constexpr double value = 96;
  for (const float gap : {20.0F, 24.0F, 27.0F, 30.0F}) {
    spec faint = crafted(
        {.lengths = {1 + tail}, .splits = 1}, [](int, int token) { return token == 0 ? 0.0F : 96.0F; },
        [](int, int token) { return token == 0 ? 0.0F : -1.0F; });
    faint.sm_scale = gap;
    problem decoded = make(faint);
    ASSERT_TRUE(decoded.run());
    const double expected = tail * value * std::exp(-gap);
    const double bound = ((0x1p-7 + (0x1p-19 * gap)) * expected) + 0x1p-25 + (0x1p-39 * tail * value);
    EXPECT_NEAR(decoded.out(0, 0, 0), expected, bound) << "gap " << gap;
  }
}

TEST_P(OneRow, ALateDominantTokenKeepsTheBoundOnTheNorm) {
  // Against the first token's logit the last one's weight is 128.49, which bf16 rounds by 3.8e-3. That and
  // the output's own rounding would pass 4e-3, and there is no other row to average it out.
  constexpr int length = 260;
  spec late = crafted(
      {.lengths = {length}, .heads = 1, .splits = 1}, [](int, int) { return 3.0F; },
      [](int, int token) { return token == 0            ? 0.0F
                                  : token == length - 1 ? 1.0F
                                                        : -4.0F; });
  late.sm_scale = std::log(128.49F);
  problem decoded = make(late);
  ASSERT_TRUE(decoded.decodes_right());
  EXPECT_NEAR(decoded.out(0, 0, 0), 3.0, 3.0 * 2e-3);
}

TEST_P(OneFloatScale, ThatBf16RoundsWorstKeepsTheBoundOnTheNorm) {
  // A weight of 1 times this scale is 3.9e-3 from any bf16, in every column and every row alike. That and the
  // output's own rounding would pass 4e-3.
  constexpr float scale = 0x1.01p-6F;
  for (const float cache_scale : {0.3F, 0.41F, 0.53F, 0.67F, 0.79F, 0.91F}) {
    problem lone = make({.lengths = {1}, .cache_scale = cache_scale});
    std::memcpy(lone.row(lone.args.block_scales, 0, 0), &scale, sizeof(scale));
    EXPECT_TRUE(lone.decodes_right()) << "cache.scale " << cache_scale;
  }
}

TEST_P(V32Cache, AnLseNearZeroKeepsItsLastBits) {
  // FlashMLA's own test of these rows allows 1e-6 there, which is far less than the contract does.
  const auto logit = [](int request, int /*token*/) { return static_cast<float>(request + 1) / 1024; };
  problem small = make(crafted({.lengths = std::vector(8, 1)}, [](int, int) { return 1.0F; }, logit));
  ASSERT_TRUE(small.decodes_right());
  for (int request = 0; request < 8; ++request) EXPECT_NEAR(small.lse(request, 0), logit(request, 0), 1e-6);
}

TEST_P(HardData, ConstantRows) {
  // Every rounding error has the same sign, so none cancels.
  const auto edit_row = [](int, int, std::span<float> values) { std::ranges::fill(values, 1.5F); };
  for (const int splits : {automatic, 1}) {
    EXPECT_TRUE(
        make({.lengths = {sized(300, 1500, 30000)}, .splits = splits, .edit_row = edit_row}).decodes_right());
  }
}

TEST_P(HardData, RowsOfVeryDifferentSizes) {
  const auto edit_row = [](int, int token, std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = std::ldexp(values[i], (((token * 5) + static_cast<int>(i / 32)) % 11) - 6);
    }
  };
  EXPECT_TRUE(make({.lengths = {150, 2}, .sm_scale = 0.02F, .edit_row = edit_row}).decodes_right());
}

TEST_P(WideRange, HugeAndTinyValues) {
  // The kernels scale their operands by large powers of two, which must leave room for the stated range.
  for (const int exponent : {27, -27}) {
    const int row_exponent = has_short_range(config()) ? 0 : exponent;
    const auto times = [](int power, std::span<float> values) {
      for (float& value : values) value = std::ldexp(value, power);
    };
    EXPECT_TRUE(make({.lengths = {150, 2},
                      .queries = {1, 4},
                      .sm_scale = std::ldexp(0.1F, -exponent - row_exponent),
                      .edit_query = [=](int, int, int, std::span<float> values) { times(exponent, values); },
                      .edit_row = [=](int, int, std::span<float> values) { times(row_exponent, values); }})
                    .decodes_right())
        << "2^" << exponent;
  }
}

TEST_P(WideRange, ScalesAtTheEndsOfTheirRange) {
  // The stored values are N(0,1), and sm_scale undoes both scales.
  const auto times = [](int power, std::span<float> values) {
    for (float& value : values) value = std::ldexp(value, power);
  };
  for (const int of_q : {30, -30}) {
    for (const int of_cache : {30, -30}) {
      EXPECT_TRUE(make({.lengths = {70},
                        .sm_scale = std::ldexp(0.1F, -of_q - of_cache),
                        .q_scale = std::ldexp(1.0F, of_q),
                        .cache_scale = std::ldexp(1.0F, of_cache),
                        .edit_query = [=](int, int, int, std::span<float> values) { times(of_q, values); },
                        .edit_row = [=](int, int, std::span<float> values) { times(of_cache, values); }})
                      .decodes_right())
          << "2^" << of_q << " and 2^" << of_cache;
    }
  }
}

/// Code number `index`, or 0 in place of a NaN.
std::uint8_t finite_code(number type, int index) {
  return std::isnan(value_of(type, index % 256)) ? 0 : static_cast<std::uint8_t>(index);
}

/// A block of these has the scale 1.
float largest_code(number type) { return type == number::e4m3fn ? 448.0F : 240.0F; }

/// Head h of query token t reads one column, so that each code shows in an LSE of its own.
void select_column(int column, std::span<float> values) {
  std::ranges::fill(values, 0.0F);
  values[column % values.size()] = 1;
}

TEST_P(Fp8Cache, EveryFiniteCodeAsAValue) {
  const number type = fp8_number(config());
  problem codes = make(crafted({.lengths = range(0, 4)}, [=](int, int) { return largest_code(type); }));
  codes.set_lengths({0, 1, 1, 1});
  for (int request = 1; request < 4; ++request) {
    for (int i = 0; i < config().coded(); ++i)
      codes.row(codes.args.latent, request, 0)[i] = finite_code(type, i + request);
  }
  ASSERT_TRUE(codes.decodes_right());
  // One token has weight 1, and both output types hold every fp8 value.
  for (int i = 0; i < config().coded(); ++i) {
    ASSERT_EQ(codes.out(1, 0, i), value_of(type, finite_code(type, i + 1))) << "code " << (i + 1) % 256;
  }
}

TEST_P(Fp8Cache, EveryFiniteCodeAsAKey) {
  // A request's row holds one code in every fourth column, and the scale makes its logit 1 or -1.
  const number type = fp8_number(config());
  for (const int exponent : sized(std::vector{0, 1, 15}, range(0, 16), range(0, 16))) {
    spec keys =
        crafted({.lengths = std::vector(16, 1), .heads = 4}, [=](int, int) { return largest_code(type); });
    keys.sm_scale = std::ldexp(1.0F, 8 - exponent);
    keys.edit_query = [](int request, int, int head, std::span<float> values) {
      select_column((request * 8) + (head % 8), values);
    };
    problem codes = make(keys);
    for (int request = 0; request < 16; ++request) {
      const std::uint8_t code = finite_code(type, (request / 8 * 128) + (exponent * 8) + (request % 8));
      std::fill_n(codes.row(codes.args.latent, request, 0), 128, code);
      if (config().cache_row.parts.rope.element_bytes == 1 && config().rope > 0)
        std::fill_n(codes.row(codes.args.rope, request, 0), config().rope, code);
    }
    ASSERT_TRUE(codes.decodes_right()) << "exponent " << exponent;
    for (int request = 0; request < 16; ++request) {
      const double logit = keys.sm_scale * value_of(type, *codes.row(codes.args.latent, request, 0));
      EXPECT_NEAR(codes.lse(request, 0), logit, 2e-3) << "exponent " << exponent << ", request " << request;
    }
  }
}

TEST_P(Fp8Query, EveryFiniteCode) {
  const number type = fp8_number(config().query);
  for (const int exponent : sized(std::vector{0, 1, 15}, range(0, 16), range(0, 16))) {
    spec keys = crafted({.lengths = std::vector(16, 1), .heads = 4}, [](int, int) { return 1.0F; });
    keys.sm_scale = std::ldexp(1.0F, 8 - exponent);
    problem codes = make(keys);
    const auto code_of = [&](int request) {
      return finite_code(type, (request / 8 * 128) + (exponent * 8) + (request % 8));
    };
    for (int request = 0; request < 16; ++request)
      codes.args.q_latent.row(request, 0)[std::ptrdiff_t{7} * request] = code_of(request);
    ASSERT_TRUE(codes.decodes_right()) << "exponent " << exponent;
    for (int request = 0; request < 16; ++request) {
      EXPECT_NEAR(codes.lse(request, 0), keys.sm_scale * value_of(type, code_of(request)), 2e-3)
          << "code " << int{code_of(request)};
    }
  }
}

TEST_P(Mxfp4Cache, EveryPairOfCodesAsValuesAndKeys) {
  const int bytes = config().latent / 2;
  spec pairs{.lengths = std::vector(4, 1), .sm_scale = 1, .logit_cap = 1e4F};
  pairs.edit_query = [](int request, int, int head, std::span<float> values) {
    select_column(static_cast<int>(values.size()) - 1 - (request * 67) - head, values);
  };
  problem codes = make(pairs);
  for (int request = 0; request < 4; ++request) {
    for (int i = 0; i < bytes; ++i)
      codes.row(codes.args.latent, request, 0)[i] = static_cast<std::uint8_t>(i + (request * 65));
    std::fill_n(codes.row(codes.args.block_scales, request, 0), config().width() / 32, 127);
  }
  ASSERT_TRUE(codes.decodes_right());
  for (int i = 0; i < bytes; ++i) {
    ASSERT_EQ(codes.out(0, 0, 2 * i), value_of(number::e2m1, i % 16)) << "byte " << i;
    ASSERT_EQ(codes.out(0, 0, (2 * i) + 1), value_of(number::e2m1, i / 16)) << "byte " << i;
  }
}

TEST_P(Mxfp4Cache, EveryScaleThatTheOutputHolds) {
  const int blocks = config().latent / 32;
  const int largest = config().output == format::fp16 ? 127 + 15 : 254;
  problem scaled =
      make(crafted({.lengths = std::vector(256 / blocks, 1), .heads = 1}, [](int, int) { return 0.0F; }));
  for (int code = 0; code < 256; ++code) {
    const int request = code / blocks;
    std::fill_n(scaled.row(scaled.args.latent, request, 0) + (std::ptrdiff_t{16} * (code % blocks)), 16,
                0xB1);  // 0.5, -1.5
    scaled.row(scaled.args.block_scales, request, 0)[code % blocks] =
        static_cast<std::uint8_t>(std::min(code, largest));
  }
  EXPECT_TRUE(scaled.decodes_right());
}

TEST_P(V41Fp4Cache, EveryCodeUnderEveryFiniteScaleIsExact) {
  problem codes = make({.lengths = std::vector(8, 1), .sm_scale = 0x1p-12F});
  for (int scale = 0; scale < 256; ++scale) {
    const int request = scale / 32;
    codes.row(codes.args.block_scales, request, 0)[scale % 32] = finite_code(number::e4m3fn, scale);
    for (int i = 0; i < 8; ++i)  // codes 0 to 15
      codes.row(codes.args.latent, request, 0)[(scale % 32 * 8) + i] =
          static_cast<std::uint8_t>(0x10 + (0x22 * i));
  }
  ASSERT_TRUE(codes.decodes_right());
  for (int i = 0; i < 256 * 16; ++i) {
    const double scale = value_of(number::e4m3fn, finite_code(number::e4m3fn, i / 16));
    ASSERT_EQ(codes.out(i / 512, 0, i % 512), value_of(number::e2m1, i % 16) * scale) << "scale " << i / 16;
  }
}

TEST_P(FloatOutput, IsNotRoundedTo16Bits) {
  // All weights are 1, so only the division rounds: one token in three is 1, and the others are 0.
  for (const int length : {3, sized(600, 900, 9000)}) {
    problem thirds =
        make(crafted({.lengths = {length}}, [](int, int token) { return token % 3 == 0 ? 1.0F : 0.0F; }));
    ASSERT_TRUE(thirds.decodes_right());
    for (const int column : {0, 1, 2, 127}) EXPECT_NEAR(thirds.out(0, 0, column), 1.0 / 3, 1e-6) << length;
  }
}

}  // namespace
}  // namespace mla::test
