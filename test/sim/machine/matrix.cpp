// Number formats and the matrix unit, from the ISA's definitions. Nothing here uses the library's
// conversions.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "sim/control.hpp"
#include "sim/lane.hpp"

namespace mla::sim {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr int max_k = 128;

struct float_format {
  int bits;
  int mantissa_bits;
  int bias;
  std::uint32_t largest;  // the code of the largest finite value

  [[nodiscard]] std::uint32_t sign_bit() const { return 1U << (bits - 1); }
};

bool is_fnuz(number type) { return type == number::e4m3 && chip == target::gfx942; }

float_format format_of(number type) {
  if (type == number::bf16) return {16, 7, 127, 0x7F7F};
  if (type == number::fp16) return {16, 10, 15, 0x7BFF};
  if (type == number::e2m1) return {4, 1, 1, 7};
  return {8, 3, is_fnuz(type) != settings().defects.wrong_fp8_bias ? 8 : 7, is_fnuz(type) ? 0x7FU : 0x7EU};
}

float value_of(number type, std::uint32_t code) {
  const float_format format = format_of(type);
  const std::uint32_t magnitude = code & (format.sign_bit() - 1);
  const float sign = (code & format.sign_bit()) != 0 ? -1.0F : 1.0F;
  if (is_fnuz(type) && magnitude == 0 && sign < 0) return not_a_number;
  if (format.bits == 16 && magnitude == format.largest + 1)
    return sign * std::numeric_limits<float>::infinity();
  if (magnitude > format.largest) return not_a_number;
  const int exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  const std::uint32_t one = 1U << format.mantissa_bits;
  const std::uint32_t significand = (magnitude % one) + (exponent > 0 ? one : 0);
  return sign * std::ldexp(static_cast<float>(significand),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

/// What is asked too often to work out each time.
struct number_tables {
  std::array<float_format, 4> formats{};
  std::array<std::vector<float>, 4> values;
  std::array<std::array<std::uint16_t, 256>, 2> e4m3_as_half{};
  bool wrong_bias = false;
};

/// Rounds the significand at the format's last bit. Codes count such steps up from zero, so a carry into the
/// exponent needs no care.
std::uint32_t rounded_magnitude(const float_format& format, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto field = static_cast<int>(bits >> 23 & 0xFF);
  const std::uint32_t significand = (bits & 0x7FFFFF) | (field > 0 ? 0x800000 : 0);
  const int exponent = std::max(field, 1) - 127 + format.bias;
  const int dropped = std::min(23 - format.mantissa_bits + std::max(1 - exponent, 0), 31);
  const std::uint32_t steps = significand >> dropped;
  const std::uint32_t rest = significand - (steps << dropped);
  const bool up = rest + (steps & 1) > 1U << (dropped - 1);
  return (static_cast<std::uint32_t>(std::max(exponent - 1, 0)) << format.mantissa_bits) + steps +
         (up ? 1 : 0);
}

std::uint32_t code_of(number type, const float_format& format, float value) {
  const std::uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  const std::uint32_t nan = is_fnuz(type) ? 0x80 : sign | (format.sign_bit() - 1);
  if (std::isnan(value)) return nan;
  const std::uint32_t magnitude = rounded_magnitude(format, value);
  if (magnitude <= format.largest) return is_fnuz(type) && magnitude == 0 ? 0 : sign | magnitude;
  if (type == number::e4m3) return nan;
  return sign | (type == number::e2m1 ? format.largest : format.largest + 1);
}

std::size_t index_of(number type) { return static_cast<std::size_t>(type); }

[[gnu::noinline]] number_tables make_tables() {
  number_tables made;
  made.wrong_bias = settings().defects.wrong_fp8_bias;
  for (const number type : {number::bf16, number::fp16, number::e4m3, number::e2m1}) {
    const float_format format = made.formats[index_of(type)] = format_of(type);
    for (std::uint32_t code = 0; code < 1U << format.bits; ++code)
      made.values[index_of(type)].push_back(value_of(type, code));
  }
  for (const number type : {number::bf16, number::fp16}) {
    std::ranges::transform(
        made.values[index_of(number::e4m3)], made.e4m3_as_half[index_of(type)].begin(),
        [&](float value) { return static_cast<std::uint16_t>(code_of(type, format_of(type), value)); });
  }
  return made;
}

[[gnu::noinline]] const number_tables& remade_tables() {
  static number_tables current;
  return current = make_tables();
}

[[gnu::always_inline]] inline const number_tables& tables() {
  static const bool& wrong_bias = settings().defects.wrong_fp8_bias;
  static const number_tables* current = nullptr;
  if (current == nullptr || current->wrong_bias != wrong_bias) [[unlikely]]
    current = &remade_tables();
  return *current;
}

using operand = std::array<std::array<float, 16>, max_k>;  // [k][row of A, or column of B]
using product = std::array<std::array<float, 16>, 16>;     // [column][row]

/// The k of element e of a lane in group g. Each lane holds one run of k, but at depth 128 two runs of 16.
constexpr int k_of(int depth, int g, int e) {
  return depth == 128 ? (e / 16 * 64) + (g * 16) + (e % 16) : (g * (depth / 4)) + e;
}

/// Each lane gave its codes of A and then its codes of B.
template <int Depth, class Code>
[[gnu::always_inline]] inline void multiply_codes(const float* values, const void* gathered,
                                                  product& result) {
  static operand a;
  static operand b;
  const bool swapped = settings().defects.swapped_lanes;
  for (int lane = 0; lane < lanes; ++lane) {
    std::array<Code, Depth / 2> codes{};
    std::memcpy(&codes, static_cast<const std::byte*>(gathered) + (lane * sizeof(codes)), sizeof(codes));
    const int g = lane / 16;
    const int g_of_a = swapped ? (g / 2) + (g % 2 * 2) : g;
    for (int e = 0; e < Depth / 4; ++e) {
      a[k_of(Depth, g_of_a, e)][lane % 16] = values[codes[e]];
      b[k_of(Depth, g, e)][lane % 16] = values[codes[(Depth / 4) + e]];
    }
  }
  // Four columns at a time, so that their sums stay in vector registers.
  using eight [[gnu::vector_size(32)]] = float;
  for (int column = 0; column < 16; column += 4) {
    eight sums[4][2] = {};
    for (int k = 0; k < Depth; ++k) {
      eight upper;
      eight lower;
      std::memcpy(&upper, a[k].data(), sizeof(eight));
      std::memcpy(&lower, a[k].data() + 8, sizeof(eight));
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        sums[j][0] += upper * b[k][column + j];
        sums[j][1] += lower * b[k][column + j];
      }
    }
    std::memcpy(static_cast<void*>(&result[column]), sums, sizeof(sums));
  }
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void multiply_wave(int depth, number type, const void* gathered, product& result) {
  const float* values = tables().values[index_of(type)].data();
  const bool half = type == number::bf16 || type == number::fp16;
  if (half && depth == 16) {
    multiply_codes<16, std::uint16_t>(values, gathered, result);
  } else if (type == number::e4m3 && depth == 32) {
    multiply_codes<32, std::uint8_t>(values, gathered, result);
  } else if (half && depth == 32 && chip == target::gfx950) {
    multiply_codes<32, std::uint16_t>(values, gathered, result);
  } else if (type == number::e4m3 && depth == 128 && chip == target::gfx950) {
    multiply_codes<128, std::uint8_t>(values, gathered, result);
  } else {
    violation("this chip has no such MFMA");
  }
  ++counters().mfma;
}

}  // namespace

float decode(number type, std::uint32_t code) { return tables().values[index_of(type)][code]; }

std::uint32_t encode(number type, float value) {
  return code_of(type, tables().formats[index_of(type)], value);
}

const std::uint16_t* e4m3_as(number type) { return tables().e4m3_as_half[index_of(type)].data(); }

const float* multiply(int k, number type, const void* gathered) {
  static product result;
  static int lanes_served = 0;
  if (lanes_served++ == 0) multiply_wave(k, type, gathered, result);
  if (lanes_served == lanes) lanes_served = 0;
  const int first_row = lane() / 16 * 4;
  return &result[lane() % 16][first_row];
}

void add_wide_product(const void* gathered, std::span<float, 16> sums) {
  constexpr int side = 32;
  if (chip != target::gfx950) violation("this chip has no such MFMA");
  if (lane() == 0) ++counters().mfma;
  const auto* codes = static_cast<const std::array<std::array<std::uint8_t, 32>, 2>*>(gathered);
  const float* values = tables().values[index_of(number::e4m3)].data();
  for (int r = 0; r < 16; ++r) {
    const int row = (r / 4 * 8) + (lane() / side * 4) + (r % 4);
    float sum = 0;
    for (int half = 0; half < lanes; half += side) {
      const auto& a = codes[half + row][0];
      const auto& b = codes[half + (lane() % side)][1];
      for (std::size_t e = 0; e < a.size(); ++e) sum += values[a[e]] * values[b[e]];
    }
    sums[r] += sum;
  }
}

}  // namespace mla::sim
