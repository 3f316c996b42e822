#include "support/values.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <stdexcept>
#include <vector>

namespace mla::test {
namespace {

constexpr std::size_t normal_count = std::size_t{1} << 18;
constexpr std::size_t widest_row = 576;

/// Rows are windows into this, since drawing every value afresh would take longer than the tests.
const std::vector<float>& normal_values() {
  static const std::vector<float> values = [] {
    const auto uniform = [](std::size_t i, std::uint64_t which) {
      return (static_cast<double>(mix(i, which) >> 11U) + 0.5) * 0x1p-53;
    };
    std::vector<float> all(normal_count + widest_row);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const double radius = std::sqrt(-2 * std::log(uniform(i, 0)));
      all[i] = static_cast<float>(radius * std::cos(2 * std::numbers::pi * uniform(i, 1)));
    }
    return all;
  }();
  return values;
}

template <class T>
void encode_plain(std::span<const float> values, std::uint8_t* bytes, float scale = 1) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const T stored = from_float<T>(values[i] / scale);
    std::memcpy(bytes + (i * sizeof(T)), &stored, sizeof(T));
  }
}

template <class T>
void encode_plain(std::span<const float> latent, std::span<const float> rope, row_bytes to) {
  encode_plain<T>(latent, to.latent);
  encode_plain<T>(rope, to.rope);
}

/// The scale that takes a block's largest magnitude to `largest`.
float block_scale(std::span<const float> block, float largest) {
  float magnitude = 0;
  for (const float value : block) magnitude = std::max(magnitude, std::abs(value));
  return magnitude == 0 ? 1 : magnitude / largest;
}

int exponent_above(float scale) { return static_cast<int>(std::ceil(std::log2(static_cast<double>(scale)))); }

unsigned fp4_code(float value) {
  constexpr std::array<float, 7> midpoints{0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F};
  unsigned code = std::signbit(value) ? 8 : 0;
  for (const float midpoint : midpoints) code += std::abs(value) > midpoint ? 1 : 0;
  return code;
}

void encode_mxfp4(std::span<const float> values, std::uint8_t* codes, std::uint8_t* scales) {
  for (std::size_t first = 0; first < values.size(); first += 32) {
    const int exponent = exponent_above(block_scale(values.subspan(first, 32), 6));
    scales[first / 32] = static_cast<std::uint8_t>(exponent + 127);
    const float inverse = std::ldexp(1.0F, -exponent);
    for (std::size_t i = first; i < first + 32; i += 2) {
      codes[i / 2] =
          static_cast<std::uint8_t>(fp4_code(values[i] * inverse) + (16 * fp4_code(values[i + 1] * inverse)));
    }
  }
}

void encode_ds_v32(std::span<const float> latent, bool exact, row_bytes to) {
  for (std::size_t first = 0; first < latent.size(); first += 128) {
    float scale = block_scale(latent.subspan(first, 128), 448);
    if (exact) scale = std::ldexp(1.0F, exponent_above(scale));
    std::memcpy(to.scales + (first / 128 * sizeof(float)), &scale, sizeof(float));
    encode_plain<fp8_e4m3fn>(latent.subspan(first, 128), to.latent + first, scale);
  }
}

template <class T>
void encode_under_powers(std::span<const float> values, std::size_t block, float largest, row_bytes to) {
  for (std::size_t first = 0; first < values.size(); first += block) {
    const int exponent = exponent_above(block_scale(values.subspan(first, block), largest));
    to.scales[first / block] = static_cast<std::uint8_t>(exponent + 127);
    encode_plain<T>(values.subspan(first, block), to.latent + first, std::ldexp(1.0F, exponent));
  }
}

template <class T>
void encode_ds_v4(std::span<const float> values, float largest, row_bytes to) {
  encode_under_powers<T>(values.first(448), 64, largest, to);
  encode_plain<bf16>(values.last(64), to.latent + 448);
}

void encode_ds_v41_fp4(std::span<const float> values, bool exact, row_bytes to) {
  for (std::size_t first = 0; first < values.size(); first += 16) {
    float wanted = std::max(block_scale(values.subspan(first, 16), 6), 0x1p-9F);
    if (exact) wanted = std::ldexp(1.0F, exponent_above(wanted));
    const auto stored = from_float<fp8_e4m3fn>(wanted);
    to.scales[first / 16] = stored.bits;
    const float scale = to_float(stored);
    for (std::size_t i = first; i < first + 16; i += 2) {
      to.latent[i / 2] =
          static_cast<std::uint8_t>(fp4_code(values[i] / scale) + (16 * fp4_code(values[i + 1] / scale)));
    }
  }
}

row_parts parts_of(format type, int latent, int rope) {
  const std::int64_t l = latent;
  const std::int64_t r = rope;
  switch (type) {
    case format::bf16:
    case format::fp16:
      return {{2 * l, 2}, {2 * r, 2}, {}};
    case format::fp32:
      return {{4 * l, 4}, {4 * r, 4}, {}};
    case format::ds_v4:
    case format::ds_v4_fnuz:
      return {{576, 1}, {}, {8, 1}};
    case format::ds_v41:
      return {{512, 1}, {}, {16, 1}};
    case format::ds_v41_fp4:
      return {{256, 1}, {}, {32, 1}};
    case format::mxfp4:
      return {{l / 2, 1}, {r / 2, 1}, {(l + r) / 32, 1}};
    case format::ds_v32:
      return {{l, 1}, {2 * r, 2}, {l / 128 * 4, 4}};
    default:
      return {{l, 1}, {r, 1}, {}};
  }
}

void encode(format type, std::span<const float> latent, std::span<const float> rope, bool exact,
            row_bytes to) {
  switch (type) {
    case format::bf16:
      encode_plain<bf16>(latent, rope, to);
      break;
    case format::fp16:
      encode_plain<fp16>(latent, rope, to);
      break;
    case format::fp8_e4m3fn:
      encode_plain<fp8_e4m3fn>(latent, rope, to);
      break;
    case format::fp8_e4m3fnuz:
      encode_plain<fp8_e4m3fnuz>(latent, rope, to);
      break;
    case format::mxfp4:
      encode_mxfp4(latent, to.latent, to.scales);
      encode_mxfp4(rope, to.rope, to.scales + (latent.size() / 32));
      break;
    case format::ds_v32:
      encode_ds_v32(latent, exact, to);
      encode_plain<bf16>(rope, to.rope);
      break;
    case format::fp32:
      encode_plain<float>(latent, rope, to);
      break;
    case format::ds_v4:
      encode_ds_v4<fp8_e4m3fn>(latent, 448, to);
      break;
    case format::ds_v4_fnuz:
      encode_ds_v4<fp8_e4m3fnuz>(latent, 240, to);
      break;
    case format::ds_v41:
      encode_under_powers<fp8_e4m3fn>(latent, 32, 448, to);
      break;
    case format::ds_v41_fp4:
      encode_ds_v41_fp4(latent, exact, to);
      break;
    case format::own:
      throw std::invalid_argument("own_format.hpp encodes the formats under test/formats/");
  }
}

}  // namespace

std::uint64_t mix(std::uint64_t key, std::uint64_t more) {
  const auto splitmix64 = [](std::uint64_t x) {
    x += 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31U);
  };
  return splitmix64(splitmix64(key) + more);
}

void fill_normal(std::uint64_t key, float factor, std::span<float> values) {
  // Two windows, so that no row is a copy of another. Now and then a query shares one with a row, which gives
  // a logit of 15 standard deviations, as real models have.
  const float* first = &normal_values()[key % normal_count];
  const float* second = &normal_values()[(key >> 32U) % normal_count];
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = ((0.6F * first[i]) + (0.8F * second[i])) * factor;
  }
}

row_format describe_shipped(format type, int latent, int rope) {
  return {.parts = parts_of(type, latent, rope),
          .scales_apart = type == format::mxfp4 || type == format::ds_v4 || type == format::ds_v4_fnuz,
          .poison = static_cast<std::uint8_t>(type == format::fp8_e4m3fnuz ? 0x80 : 0xFF),
          .encode = [=](std::span<const float> values, bool exact, row_bytes to) {
            encode(type, values.first(latent), values.last(rope), exact, to);
          }};
}

}  // namespace mla::test
