// quantize_output: every code and scale against the formula in float64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "elementwise/assertions.hpp"
#include "elementwise/entry_points.hpp"
#include "elementwise/numbers.hpp"
#include "support/buffer.hpp"
#include "support/device_test.hpp"

namespace mla::test {
namespace {

using QuantizeOutput = device_test;

constexpr int tokens = 3;
constexpr int heads = 6;
constexpr int padded_tokens = 4;
constexpr std::ptrdiff_t token_values = std::ptrdiff_t{heads} * 512;

/// In vLLM's layout: a group's codes are contiguous, and the tokens are the fastest dimension of the scales.
template <class In, class Out>
struct projection_input {
  std::vector<float> values = coarse_normal(1, tokens* token_values);
  std::vector<float> table =
      coarse_normal(2, std::int64_t{5} * 64);  // so coarse that float turns them exactly
  std::vector<std::int64_t> positions{4, 0, 2};
  buffer codes{tokens * token_values, 0x3C};
  buffer scales{sizeof(float) * padded_tokens * token_values / 32, 0xFF};

  /// Calls change(args) before the call.
  template <class Change>
  status quantize(int groups, int block, Change change) {
    const buffer input = uploaded(stored_as<In>(values));
    const buffer angles = uploaded(table);
    const buffer places = uploaded(positions);
    codes.upload();
    scales.upload();
    const std::int64_t width = token_values / groups;
    quantize_output_args<In, Out> args{
        .tokens = tokens,
        .heads = heads,
        .groups = groups,
        .block = block,
        .input = {input.device<In>(), token_values, 512},
        .rotary = {rope_pairing::interleaved,
                   places.device<std::int64_t>(),
                   {angles.device<float>(), 64},
                   {angles.device<float>() + 32, 64},
                   5},
        .codes = {codes.device<Out>(), width, tokens * width},
        .scales = {scales.device<float>(), 1, padded_tokens * width / block, padded_tokens}};
    change(args);
    const status result = run(args);
    codes.download();
    scales.download();
    return result;
  }

  /// Value i of a token, counted through all its heads.
  [[nodiscard]] double turned_back(int token, std::ptrdiff_t i) const {
    const float* row = &values[token * token_values];
    if (i % 512 < 448) return row[i];
    const float* angle = &table[(positions[token] * 64) + ((i % 512 - 448) / 2)];
    return (double{row[i]} * angle[0]) + (double{i % 2 == 0 ? row[i + 1] : -row[i - 1]} * angle[32]);
  }
};

template <class In, class Out>
void expect_quantized(int groups, int block, double top) {
  projection_input<In, Out> call;
  for (std::size_t i = 0; i < call.values.size(); ++i)
    call.values[i] = std::ldexp(call.values[i], (static_cast<int>(i / 32 % 7) * 3) - 12);
  std::fill_n(call.values.begin(), 256, 0.0F);
  call.values[128] = static_cast<float>(top / 4);  // which just needs no larger scale
  ASSERT_EQ(call.quantize(groups, block, [](auto& /*args*/) {}).message(), "success");
  EXPECT_TRUE(call.codes.guards_intact() && call.scales.guards_intact());

  const std::ptrdiff_t width = token_values / groups;
  for (int token = 0; token < tokens; ++token) {
    for (std::ptrdiff_t first = 0; first < token_values; first += block) {
      double largest = 1e-10;
      for (int i = 0; i < block; ++i)
        largest = std::max(largest, std::abs(call.turned_back(token, first + i)));
      const double scale = std::exp2(std::ceil(std::log2(largest / top)));
      ASSERT_EQ(call.scales.template host<float>()[(first / block * padded_tokens) + token], scale) << first;
      const std::uint8_t* codes =
          &call.codes.host()[(((first / width * tokens) + token) * width) + (first % width)];
      for (int i = 0; i < block; ++i) {
        ASSERT_EQ(codes[i], nearest_code(number_of<Out>(),
                                         static_cast<float>(call.turned_back(token, first + i) / scale)))
            << "token " << token << ", value " << first + i;
      }
    }
  }
  EXPECT_TRUE(std::isnan(call.scales.template host<float>()[tokens])) << "the padding was written";
}

TEST_F(QuantizeOutput, AsV4) { expect_quantized<bf16, fp8_e4m3fn>(2, 128, 448); }
TEST_F(QuantizeOutput, AsV41) { expect_quantized<bf16, fp8_e4m3fn>(3, 32, 448); }
TEST_F(QuantizeOutput, FromFloatToFnuz) { expect_quantized<float, fp8_e4m3fnuz>(1, 128, 224); }

TEST_F(QuantizeOutput, APositionOutsideTheTablesSpoilsOnlyTheTurnedBlocks) {
  projection_input<bf16, fp8_e4m3fn> call;
  call.positions[1] = 5;
  ASSERT_TRUE(call.quantize(1, 128, [](auto& /*args*/) {}).ok());
  for (int i = 0; i < heads * 4 * tokens; ++i) {
    const int block = i / tokens;
    EXPECT_EQ(std::isnan(call.scales.host<float>()[(block * padded_tokens) + (i % tokens)]),
              i % tokens == 1 && block % 4 == 3);
  }
}

TEST_F(QuantizeOutput, RefusesBadArgumentsAndWritesNothing) {
  projection_input<bf16, fp8_e4m3fn> call;
  const auto with = [&](auto change) { return call.quantize(2, 128, change); };
  EXPECT_TRUE(with([](auto& a) { a.tokens = 0; }).ok());
  EXPECT_TRUE(refuses(with([](auto& a) { a.tokens = -1; }), "tokens"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.heads = 0; }), "heads"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.groups = 0; }), "groups"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.groups = 4; }), "groups"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.block = 64; }), "block"));
  EXPECT_TRUE(refuses(with([](auto& a) { ++a.input.data; }), "input"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.rotary.sin.data = nullptr; }), "rotary.sin"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.codes.outer_stride = 512; }), "codes"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.scales.data = nullptr; }), "scales"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.scales.block_stride = 2; }), "scales"));
  EXPECT_EQ(std::ranges::count(call.codes.host(), 0x3C), tokens * token_values);
}

}  // namespace
}  // namespace mla::test
