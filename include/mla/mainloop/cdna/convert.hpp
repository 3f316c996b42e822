// Conversions between number types, on values packed in registers.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "mla/arch/amd/matrix.hpp"
#include "mla/format/fp8.hpp"
#include "mla/format/half.hpp"

namespace mla::detail::cdna {

using arch::accumulator;
using arch::fragment;
using arch::words;

/// For two floats that T holds exactly. Others are rounded toward zero.
template <half_float T>
MLA_DEVICE std::uint32_t pack_exact(float low, float high) {
  if constexpr (std::is_same_v<T, fp16>) {
    return arch::truncate_to_fp16(low, high);
  } else {
    return arch::join_halves(detail::bit_cast<std::uint32_t>(low), detail::bit_cast<std::uint32_t>(high), 1);
  }
}

/// Rounds four floats within T's range to nearest. T is bf16, fp16 or the chip's fp8.
template <class T>
MLA_DEVICE words<sizeof(T)> round_to(const vec<float, 4>& x) {
  if constexpr (fp8_float<T>) {
    return {arch::floats_to_fp8<1>(x[2], x[3], arch::floats_to_fp8<0>(x[0], x[1], 0))};
  } else if constexpr (std::is_same_v<T, bf16> && arch::compiled_target == target::gfx942) {
    // gfx942 has no instruction for this. Ties go away from zero, at a quarter of the cost of ties to even.
    const auto half_up = [&](int i) { return detail::bit_cast<std::uint32_t>(x[i]) + 0x8000; };
    return {arch::join_halves(half_up(0), half_up(1), 1), arch::join_halves(half_up(2), half_up(3), 1)};
  } else {
    return {arch::pack<T>(x[0], x[1]), arch::pack<T>(x[2], x[3])};
  }
}

/// Four values of the chip's fp8.
MLA_DEVICE vec<float, 4> native_fp8_to_floats(std::uint32_t word) {
  const vec<float, 2> low = arch::fp8_to_floats<0>(word);
  const vec<float, 2> high = arch::fp8_to_floats<1>(word);
  return {low[0], low[1], high[0], high[1]};
}

/// The same as To, exactly.
template <half_float To>
MLA_DEVICE words<2> widen_word(std::uint32_t word) {
  if constexpr (arch::compiled_target == target::gfx950) {
    return {arch::fp8_to_halves<To, 0>(word, 1.0F), arch::fp8_to_halves<To, 1>(word, 1.0F)};
  } else {
    const vec<float, 4> values = native_fp8_to_floats(word);
    return {pack_exact<To>(values[0], values[1]), pack_exact<To>(values[2], values[3])};
  }
}

/// The same values as type To. Only the chip's fp8 is ever widened, which is exact.
template <class To, class From>
MLA_DEVICE fragment<To> widen(const fragment<From>& from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else {
    const words<2> low = widen_word<To>(from[0]);
    const words<2> high = widen_word<To>(from[1]);
    return {low[0], low[1], high[0], high[1]};
  }
}

/// Four of either fp8 times 2^exponent, without the chip's help: their fields are moved into those of an
/// fp16. Unlike float's, the subnormals of fp16 are never flushed, whatever the compiler's options.
template <fp8_float T>
MLA_DEVICE vec<float, 4> fp8_to_floats_by_bits(std::uint32_t word, int exponent) {
  const float factor = power_of_two(exponent + fp16_magnitude::bias - fp8_magnitude<T>::bias);
  vec<float, 4> values;
  MLA_UNROLL
  for (int i = 0; i < 2; ++i) {
    const std::uint32_t on_top = word << (8 * (1 - i));  // value i of each half of the word
    const vec<float, 2> pair = arch::fp16_to_floats((on_top & 0x80008000U) | ((on_top >> 1) & 0x3F803F80U));
    // With the addition, one instruction converts and multiplies.
    values[i] = ::fmaf(pair[0], factor, 0.0F);
    values[i + 2] = ::fmaf(pair[1], factor, 0.0F);
  }
  return values;
}

MLA_DEVICE vec<float, 2> bf16_to_floats(std::uint32_t word) {
  return {detail::bit_cast<float>(word << 16), detail::bit_cast<float>(word & 0xFFFF0000U)};
}

/// For bf16, fp16 and either fp8.
template <class T>
MLA_DEVICE vec<float, 8> to_floats(const fragment<T>& from) {
  constexpr int per_word = 4 / sizeof(T);
  vec<vec<float, per_word>, 8 / per_word> values;
  MLA_UNROLL
  for (int w = 0; w < 8 / per_word; ++w) {
    if constexpr (std::is_same_v<T, arch::native_fp8<arch::compiled_target>>) {
      values[w] = native_fp8_to_floats(from[w]);
    } else if constexpr (fp8_float<T>) {
      values[w] = fp8_to_floats_by_bits<T>(from[w], 0);
    } else if constexpr (std::is_same_v<T, fp16>) {
      values[w] = arch::fp16_to_floats(from[w]);
    } else {
      values[w] = bf16_to_floats(from[w]);
    }
  }
  return detail::bit_cast<vec<float, 8>>(values);
}

}  // namespace mla::detail::cdna
