// Gather: every value of a pool of random bytes against the reference's reading of it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "elementwise/assertions.hpp"
#include "elementwise/entry_points.hpp"
#include "elementwise/numbers.hpp"
#include "mla/format/packed.hpp"
#include "support/buffer.hpp"
#include "support/device_test.hpp"
#include "support/values.hpp"

namespace mla::test {
namespace {

using Gather = device_test;

constexpr int pages = 5;
constexpr int page_tokens = 3;
constexpr int scales_offset = 20000;  // for MXFP4's, beyond any format's rows
constexpr int gap = 16;               // values after each row of the output

template <class Config>
auto cache_in(const std::uint8_t* pool, const float* scale) {
  auto cache = packed_cache<Config>(pool, pages, page_tokens, pool + scales_offset);
  cache.scale = scale;
  return cache;
}

/// `plain` is the width of the first of a token's two parts. The second goes before it in the output.
template <class Config, class Output>
void expect_gathered(int plain) {
  constexpr int width = Config::latent + Config::rope;
  // Bit 6 is clear in every other byte, which keeps bf16 and fp32 values below 2.
  buffer pool(scales_offset + 400, 0);
  for (std::size_t i = 0; i < pool.size(); ++i) {
    const bool power = i >= scales_offset;
    pool.host()[i] =
        static_cast<std::uint8_t>(power ? 120 + (i % 13) : mix(7, i) & (i % 2 == 0 ? 0xFF : 0xBF));
  }
  pool.upload();
  const float scale = 0.25F;
  const buffer device_scale = uploaded(std::vector{scale});
  const std::vector<std::int64_t> slots{14, -1, 0, 15, 7, 7, -2, std::int64_t{1} << 32, 1, 2, 3, 11};
  const buffer device_slots = uploaded(slots);
  buffer out(slots.size() * (width + gap) * sizeof(Output), 0x3C);
  const float untouched = to_float(out.host<Output>()[0]);
  out.upload();
  const gather_args<Config, Output> args{static_cast<int>(slots.size()),
                                         {out.device<Output>() + (width - plain), width + gap},
                                         {out.device<Output>(), width + gap},
                                         device_slots.device<std::int64_t>(),
                                         cache_in<Config>(pool.device(), device_scale.device<float>())};
  ASSERT_EQ(run(args).message(), "success");
  out.download();
  EXPECT_TRUE(out.guards_intact());

  const detail::oracle::call stored =
      detail::oracle::describe(decode_args<Config>{.cache = cache_in<Config>(pool.host().data(), &scale)});
  for (std::size_t token = 0; token < slots.size(); ++token) {
    std::vector<double> expected(width, slots[token] == -1 ? 0 : nan);
    if (slots[token] >= 0 && slots[token] < pages * page_tokens) read_row(stored, slots[token], expected);
    const Output* row = &out.host<Output>()[token * (width + gap)];
    for (int i = 0; i < width; ++i) {
      const float got = to_float(row[(i + width - plain) % width]);
      const float wanted = to_float(from_float<Output>(static_cast<float>(expected[i])));
      // Below float's normal range the two multiplications each round, and beyond it the first overflows.
      const bool in_range = std::abs(expected[i]) >= 0x1p-120 && std::abs(expected[i]) < 0x1p120;
      if (!in_range && expected[i] != 0 && !std::isnan(expected[i])) continue;
      ASSERT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted)))
          << "token " << token << ", column " << i << " is " << got << ", not " << wanted;
    }
    EXPECT_TRUE(
        std::all_of(row + width, row + width + gap, [&](Output x) { return to_float(x) == untouched; }));
  }
}

TEST_F(Gather, Fp16) { expect_gathered<row_config<fp16, 256, 64>, fp16>(256); }
TEST_F(Gather, Mxfp4) { expect_gathered<row_config<mxfp4>, bf16>(512); }
TEST_F(Gather, V32) { expect_gathered<row_config<ds_v32>, float>(512); }
TEST_F(Gather, V4) { expect_gathered<row_config<ds_v4, 512, 0>, bf16>(448); }
TEST_F(Gather, V41Fp4) { expect_gathered<row_config<ds_v41_fp4, 512, 0>, float>(448); }

TEST_F(Gather, RefusesBadArgumentsAndWritesNothing) {
  using config = row_config<mxfp4>;
  const buffer pool = uploaded(std::vector<std::uint8_t>(scales_offset + 400));
  const buffer slots = uploaded(std::vector<std::int32_t>{0, 1});
  const scratch out(std::size_t{2} * 576 * sizeof(bf16));
  out.poison();
  auto* first = static_cast<bf16*>(out.device());
  const auto with = [&](auto change) {
    gather_args<config, bf16> args{2,
                                   {first, 576},
                                   {first + 512, 576},
                                   slots.device<std::int32_t>(),
                                   cache_in<config>(pool.device(), nullptr)};
    change(args);
    return run(args);
  };
  EXPECT_TRUE(with([](auto& a) { a.tokens = 0; }).ok());
  EXPECT_TRUE(refuses(with([](auto& a) { a.tokens = -1; }), "tokens"));
  EXPECT_TRUE(refuses(with([](auto& a) { ++a.latent.data; }), "latent"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.latent.stride = 504; }), "latent"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.rope.data = nullptr; }), "rope"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.slots = nullptr; }), "slots"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.cache.page_size = 0; }), "cache.page_size"));
  EXPECT_TRUE(refuses(with([](auto& a) { a.cache.block_scales.data = nullptr; }), "cache.block_scales"));
  EXPECT_TRUE(out.is_poison());
}

}  // namespace
}  // namespace mla::test
