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

/// The value of every code.
const std::vector<float>& table_of(number type) {
  static std::array<std::array<std::vector<float>, 2>, 4> tables;
  std::vector<float>& table =
      tables[static_cast<std::size_t>(type)][settings().defects.wrong_fp8_bias ? 1 : 0];
  if (table.empty()) {
    for (std::uint32_t code = 0; code < 1U << format_of(type).bits; ++code)
      table.push_back(value_of(type, code));
  }
  return table;
}

struct lane_operand {
  std::array<std::uint8_t, 32> bytes;
  std::uint8_t scale;
};

struct lane_operands {
  lane_operand a;
  lane_operand b;
};

using matrix = std::array<std::array<double, 16>, max_k>;  // [k][row of A, or column of B]

/// The k of element e of a lane in group g. Each lane holds a run of k, but for 8-bit data at depth 128,
/// where it holds two runs of 16.
constexpr int k_of(int depth, int bits, int g, int e) {
  return depth == 128 && bits == 8 ? (e / 16 * 64) + (g * 16) + (e % 16) : (g * (depth / 4)) + e;
}

template <int Bits>
std::uint32_t element(const lane_operand& operand, std::size_t e) {
  if constexpr (Bits == 16) return operand.bytes[2 * e] | std::uint32_t{operand.bytes[(2 * e) + 1]} << 8;
  if constexpr (Bits == 8) return operand.bytes[e];
  return operand.bytes[e / 2] >> (e % 2 * 4) & 15U;
}

template <int Bits>
void unpack_elements(int depth, number type, const lane_operands* all, lane_operand lane_operands::* which,
                     matrix& values) {
  const float* table = table_of(type).data();
  const bool swapped = which == &lane_operands::a && settings().defects.swapped_lanes;
  for (int lane = 0; lane < lanes; ++lane) {
    const int g = swapped ? (lane / 32) + (lane / 16 % 2 * 2) : lane / 16;
    for (int e = 0; e < depth / 4; ++e) {
      values[k_of(depth, Bits, g, e)][lane % 16] = table[element<Bits>(all[lane].*which, e)];
    }
  }
}

void unpack(int depth, number type, const lane_operands* all, lane_operand lane_operands::* which,
            matrix& values) {
  if (type == number::e2m1) {
    unpack_elements<4>(depth, type, all, which, values);
  } else if (type == number::e4m3) {
    unpack_elements<8>(depth, type, all, which, values);
  } else {
    unpack_elements<16>(depth, type, all, which, values);
  }
  // Lane group g scales k from 32g to 32g + 31, whichever lanes hold them.
  for (int lane = 0; lane < lanes; ++lane) {
    const int scale = (all[lane].*which).scale;
    if (scale == 127) continue;
    const double factor = scale == 0xFF ? not_a_number : std::ldexp(1.0, scale - 127);
    for (int k = lane / 16 * 32; k < (lane / 16 * 32) + 32; ++k) values[k][lane % 16] *= factor;
  }
}

bool exists(int depth, number a, number b) {
  const bool narrow = format_of(a).bits <= 8 && format_of(b).bits <= 8;
  if (depth == 128) return narrow && chip == target::gfx950;
  if (a != b || a == number::e2m1) return false;
  return narrow ? depth == 32 : depth == 16 || (depth == 32 && chip == target::gfx950);
}

using product = std::array<std::array<double, 16>, 16>;

void multiply(int depth, number a_type, number b_type, const lane_operands* all, product& result) {
  if (!exists(depth, a_type, b_type)) violation("this chip has no such MFMA");
  static matrix a;
  static matrix b;
  unpack(depth, a_type, all, &lane_operands::a, a);
  unpack(depth, b_type, all, &lane_operands::b, b);
  for (int i = 0; i < 16; ++i) {
    std::array<double, 16> row{};
    for (int k = 0; k < depth; ++k) {
      for (int j = 0; j < 16; ++j) row[j] += a[k][i] * b[k][j];
    }
    result[i] = row;
  }
  ++counters().mfma;
}

lane_operand copy_of(int depth, const matrix_operand& operand) {
  lane_operand copy{.bytes = {}, .scale = operand.scale};
  const int bytes = std::min(depth / 4 * format_of(operand.type).bits / 8, 32);
  std::memcpy(copy.bytes.data(), operand.registers, static_cast<std::size_t>(bytes));
  return copy;
}

}  // namespace

float decode(number type, std::uint32_t code) { return table_of(type)[code]; }

std::uint32_t encode(number type, float value) {
  const float_format format = format_of(type);
  const std::uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  const std::uint32_t nan = is_fnuz(type) ? 0x80 : sign | (format.sign_bit() - 1);
  if (std::isnan(value)) return nan;

  // Codes count steps: 2^mantissa_bits of them in each binade, and as many among the subnormals.
  const double size = std::min(std::abs(double{value}), 0x1p200);
  const int exponent = size == 0 ? 1 : std::max(std::ilogb(size) + format.bias, 1);
  const auto steps = static_cast<std::uint32_t>(
      std::nearbyint(std::ldexp(size, format.mantissa_bits + format.bias - exponent)));
  const std::uint32_t magnitude = (static_cast<std::uint32_t>(exponent - 1) << format.mantissa_bits) + steps;
  if (magnitude <= format.largest) return is_fnuz(type) && magnitude == 0 ? 0 : sign | magnitude;
  if (type == number::e4m3) return nan;
  return sign | (type == number::e2m1 ? format.largest : format.largest + 1);
}

void mfma(int k, matrix_operand a, matrix_operand b, float* accumulator) {
  static product result;
  static int lanes_served = 0;
  const lane_operands* all = gather("v_mfma", lane_operands{copy_of(k, a), copy_of(k, b)});
  if (lanes_served == 0) multiply(k, a.type, b.type, all, result);
  lanes_served = (lanes_served + 1) % lanes;

  const int own = lane();
  for (int r = 0; r < 4; ++r)
    accumulator[r] = static_cast<float>(accumulator[r] + result[(own / 16 * 4) + r][own % 16]);
}

}  // namespace mla::sim
