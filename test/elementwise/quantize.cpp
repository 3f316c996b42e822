// Static and dynamic per-tensor quantisation.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "elementwise/assertions.hpp"
#include "elementwise/entry_points.hpp"
#include "elementwise/numbers.hpp"
#include "support/buffer.hpp"
#include "support/device_test.hpp"

namespace mla::test {
namespace {

using Quantize = device_test;
using bytes = std::vector<std::uint8_t>;

struct quantized {
  bytes codes;
  float scale = 0;
  int launches = 0;
};

/// Through a graph, over a workspace of NaN. With no scale it is dynamic. The tensors start `offset` elements
/// past an aligned address.
template <class In, class Out>
quantized quantize_values(std::vector<float> values, std::optional<float> scale, int offset = 0) {
  const auto count = std::ssize(values);
  values.insert(values.begin(), offset, 60000.0F);
  const buffer input = uploaded(stored_as<In>(values));
  buffer output(values.size(), 0xA5);
  buffer scales(sizeof(float), 0xFF);
  scales.host<float>()[0] = scale.value_or(nan);
  output.upload();
  scales.upload();

  quantize_args<In, Out> args{input.device<In>() + offset, output.device<Out>() + offset, count};
  if (scale) {
    args.scale = scales.device<float>();
  } else {
    args.dynamic_scale = scales.device<float>();
  }
  EXPECT_TRUE(size_workspace(args, args.workspace_bytes).ok());
  EXPECT_LE(args.workspace_bytes, scale ? 0U : 4096U);
  const scratch workspace(args.workspace_bytes);
  workspace.poison();
  args.workspace = workspace.device();

  const backend::stream queue;
  const backend::graph graph(queue, [&] { EXPECT_EQ(enqueue(args, queue).message(), "success"); });
  graph.replay();
  queue.synchronize();
  output.download();
  scales.download();
  EXPECT_TRUE(output.guards_intact() && scales.guards_intact() && workspace.guards_intact());
  EXPECT_EQ(std::count(output.host().begin(), output.host().begin() + offset, 0xA5), offset);
  return {{output.host().begin() + offset, output.host().end()}, scales.host<float>()[0], graph.launches()};
}

template <class Out>
bytes expected_codes(const std::vector<float>& values, float scale) {
  bytes codes;
  for (const float value : values)
    codes.push_back(static_cast<std::uint8_t>(nearest_code(number_of<Out>(), value / scale)));
  return codes;
}

template <class In, class Out>
void expect_static(const std::vector<float>& values, float scale) {
  EXPECT_TRUE(same_bytes(quantize_values<In, Out>(values, scale).codes, expected_codes<Out>(values, scale)))
      << "scale " << scale;
}

TEST_F(Quantize, RoundsEveryHalfPrecisionValue) {
  for (const float scale : {1.0F, 0.3F}) {
    expect_static<bf16, fp8_e4m3fn>(every_value(number::bf16), scale);
    expect_static<fp16, fp8_e4m3fnuz>(every_value(number::fp16), scale);
  }
}

TEST_F(Quantize, RoundsEveryTieToEven) {
  expect_static<float, fp8_e4m3fn>(values_and_ties(number::e4m3fn), 1.0F);
  expect_static<float, fp8_e4m3fnuz>(values_and_ties(number::e4m3fnuz), 1.0F);
  for (const float scale : {7.0F, 41.0F}) {  // a float reciprocal of these moves ties
    std::vector<float> values = values_and_ties(number::e4m3fn);
    for (float& value : values) value *= scale;
    expect_static<float, fp8_e4m3fn>(values, scale);
  }
}

TEST_F(Quantize, BytesArePinned) {
  const std::vector<float> values{1.0F,   -2.0F,  0x1p-9F, 0x1p-10F, 17.0F, 19.0F,
                                  240.0F, -1e-9F, 1000.0F, -inf,     nan};
  EXPECT_TRUE(same_bytes(quantize_values<float, fp8_e4m3fn>(values, 1.0F).codes,
                         {0x38, 0xC0, 0x01, 0x00, 0x58, 0x5A, 0x77, 0x80, 0x7E, 0xFE, 0x7F}));
  EXPECT_TRUE(same_bytes(quantize_values<float, fp8_e4m3fnuz>(values, 1.0F).codes,
                         {0x40, 0xC8, 0x02, 0x01, 0x60, 0x62, 0x7F, 0x00, 0x7F, 0xFF, 0x80}));
}

TEST_F(Quantize, AZeroScaleMakesNoNaN) {
  EXPECT_TRUE(
      same_bytes(quantize_values<float, fp8_e4m3fn>({0.0F, 1.0F, -1.0F}, 0.0F).codes, {0x00, 0x7E, 0xFE}));
}

TEST_F(Quantize, FindsTheScaleAtAnySizeAndAlignment) {
  for (const int count : {1, 7, 8, 2049, 16384, 16385, sized(40001, 100001, 5000001)}) {
    for (const int offset : {0, 1}) {
      SCOPED_TRACE(testing::Message() << count << " values at offset " << offset);
      std::vector<float> values = coarse_normal(count, count);
      values[offset == 0 ? count - 1 : count / 2] = -14.0F;
      const quantized got = quantize_values<bf16, fp8_e4m3fn>(values, std::nullopt, offset);
      EXPECT_EQ(got.scale, 0x1p-5F);
      EXPECT_TRUE(same_bytes(got.codes, expected_codes<fp8_e4m3fn>(values, 0x1p-5F)));
      if (machine().gpu) {
        EXPECT_EQ(got.launches, count <= 16384 ? 1 : 2);
      }
    }
  }
}

TEST_F(Quantize, TheScaleIsPositiveAndIgnoresWhatIsNotFinite) {
  const auto dynamic = [](const std::vector<float>& values) {
    return quantize_values<float, fp8_e4m3fnuz>(values, std::nullopt);
  };
  EXPECT_EQ(dynamic({}).scale, 1.0F);
  EXPECT_EQ(dynamic({0.0F, -0.0F}).scale, 1.0F);
  EXPECT_EQ(dynamic({0x1p-149F}).scale, 0x1p-126F);
  const quantized got = dynamic({nan, 30.0F, -inf, -60.0F});
  EXPECT_EQ(got.scale, 0.25F);
  EXPECT_TRUE(same_bytes(got.codes, {0x80, 0x77, 0xFF, 0xFF}));
}

TEST_F(Quantize, SeesWhatTheKernelBeforeItWrote) {
  constexpr int count = 20000;
  const std::vector<float> values = coarse_normal(1, count);
  const buffer source = uploaded(values);
  const buffer input = uploaded(std::vector<float>(count, 100.0F));
  const scratch workspace(4096);
  buffer output(count, 0);
  buffer scale(sizeof(float), 0xFF);
  const backend::stream queue;
  backend::copy_slowly({{input.device(), source.device(), input.size()}}, queue);
  const quantize_args<float, fp8_e4m3fn> args{
      input.device<float>(), output.device<fp8_e4m3fn>(), count,           nullptr,
      scale.device<float>(), workspace.device(),          workspace.size()};
  ASSERT_TRUE(enqueue(args, queue).ok());
  queue.synchronize();
  output.download();
  const auto [low, high] = std::minmax_element(values.begin(), values.end());
  EXPECT_TRUE(same_bytes({output.host().begin(), output.host().end()},
                         expected_codes<fp8_e4m3fn>(values, std::max(-*low, *high) / 448)));
}

TEST_F(Quantize, RefusesBadArgumentsAndWritesNothing) {
  constexpr int count = 20000;
  const buffer input = uploaded(std::vector<float>(count, 1.0F));
  const scratch output(count);
  const scratch scale(sizeof(float));
  output.poison();
  scale.poison();
  const quantize_args<float, fp8_e4m3fn> good{input.device<float>(),
                                              static_cast<fp8_e4m3fn*>(output.device()), count, nullptr,
                                              static_cast<float*>(scale.device())};
  const auto with = [&](auto change) {
    auto args = good;
    change(args);
    return run(args);
  };
  EXPECT_TRUE(refuses(with([](auto& a) { a.count = -1; }), "count"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.count = (std::int64_t{1} << 48) + 1; }), "count"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.input = nullptr; }), "input"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.output = nullptr; }), "output"));
  EXPECT_TRUE(refuses(with([&](auto& a) { a.output = input.device<fp8_e4m3fn>() + count; }), "output"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.dynamic_scale = nullptr; }), "scale"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.scale = a.input; }), "scale"));
  if (machine().gpu) {
    std::size_t needed = 0;
    ASSERT_TRUE(size_workspace(good, needed).ok());
    EXPECT_EQ(with([&](auto& a) { a.workspace_bytes = needed - 1; }).code, status_code::workspace_too_small);
    EXPECT_TRUE(refuses(with([&](auto& a) { a.workspace_bytes = needed; }), "workspace"));
  }
  EXPECT_TRUE(output.is_poison() && scale.is_poison());
}

}  // namespace
}  // namespace mla::test
