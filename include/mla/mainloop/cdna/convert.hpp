// Conversions between number types, on values packed in registers.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "mla/arch/amd/matrix.hpp"
#include "mla/format/fp8.hpp"
#include "mla/format/half.hpp"
#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/cdna/crew.hpp"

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
    return {arch::fp8_to_halves<To, 0>(word), arch::fp8_to_halves<To, 1>(word)};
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

/// Four e4m3fn as e4m3fnuz of half the value. Only -0, which is NaN there, has to change.
MLA_DEVICE std::uint32_t clear_negative_zeros(std::uint32_t word) {
  const std::uint32_t magnitudes = word & 0x7F7F7F7FU;
  // The sum carries into the sign unless they are 0. Seen through, this would be rewritten to one more
  // instruction.
  return (word & (magnitudes + 0x7F7F7F7FU)) | arch::opaque(magnitudes);
}

/// Reads a type under 16 bits without the chip's help, by moving its fields into those of an fp16. Unlike
/// float's, the subnormals of fp16 are never flushed, whatever the compiler's options.
template <class T>
struct small_float {
  static constexpr int bits = element<T>::bits;
  static constexpr int per_word = 32 / bits;

  /// Before `factor`, read() gives the values times 2^exponent.
  static constexpr int exponent = element<T>::widened_exponent + 127 - fp16_magnitude::bias;

  MLA_DEVICE static vec<float, per_word> read(std::uint32_t word, float factor) {
    constexpr int spare_exponent_bits = 5 - (bits / 2);  // E4M3 and E2M1 against E5M10
    constexpr std::uint32_t magnitude =
        (((1U << (bits - 1)) - 1) << (16 - bits - spare_exponent_bits)) * 0x10001U;
    vec<float, per_word> values;
    MLA_UNROLL
    for (int i = 0; i < per_word / 2; ++i) {
      const std::uint32_t on_top = word << (16 - (bits * (i + 1)));  // value i of each half of the word
      const vec<float, 2> pair =
          arch::fp16_to_floats((on_top & 0x80008000U) | ((on_top >> spare_exponent_bits) & magnitude));
      // With the addition, one instruction converts and multiplies.
      values[i] = ::fmaf(pair[0], factor, 0.0F);
      values[i + (per_word / 2)] = ::fmaf(pair[1], factor, 0.0F);
    }
    return values;
  }
};

/// A word of T as bf16, times `factor` and 2^small_float<T>::exponent.
template <class T>
MLA_DEVICE words<small_float<T>::per_word / 2> expand_by_bits(std::uint32_t word, float factor) {
  const auto values = small_float<T>::read(word, factor);
  words<small_float<T>::per_word / 2> result;
  MLA_UNROLL
  for (int i = 0; i < small_float<T>::per_word / 2; ++i)
    result[i] = pack_exact<bf16>(values[2 * i], values[(2 * i) + 1]);
  return result;
}

template <target Target>
inline constexpr int fp4_exponent = Target == target::gfx950 ? 0 : small_float<fp4_e2m1x2>::exponent;

/// Eight fp4 as bf16, times `scale`, a power of two, and 2^fp4_exponent.
template <target Target>
MLA_DEVICE words<4> expand_fp4(std::uint32_t word, float scale) {
  if constexpr (Target == target::gfx950) {
    return {arch::fp4_to_bf16<0>(word, scale), arch::fp4_to_bf16<1>(word, scale),
            arch::fp4_to_bf16<2>(word, scale), arch::fp4_to_bf16<3>(word, scale)};
  } else {
    return expand_by_bits<fp4_e2m1x2>(word, scale);
  }
}

/// e4m3fnuz as bf16 of twice the value, on gfx950. The chip's conversion makes NaN of the largest code, but a
/// scaled tensor has few of those.
template <int N>
MLA_DEVICE vec<words<2>, N> expand_doubled(const words<N>& stored) {
  vec<words<2>, N> held;
  std::uint32_t carries = 0;
  MLA_UNROLL
  for (int w = 0; w < N; ++w) {
    held[w] = widen_word<bf16>(stored[w]);
    carries |= (stored[w] & 0x7F7F7F7FU) + 0x01010101U;
  }
  if (arch::any_lane((carries & 0x80808080U) != 0)) {
    arch::rare_path<rare::largest_code>();
    MLA_UNROLL
    for (int w = 0; w < N; ++w) {
      held[w] =
          expand_by_bits<fp8_e4m3fnuz>(stored[w], power_of_two(1 - small_float<fp8_e4m3fnuz>::exponent));
    }
  }
  return held;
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
      values[w] = small_float<T>::read(from[w], power_of_two(-small_float<T>::exponent));
    } else if constexpr (std::is_same_v<T, fp16>) {
      values[w] = arch::fp16_to_floats(from[w]);
    } else {
      values[w] = {detail::bit_cast<float>(from[w] << 16), detail::bit_cast<float>(from[w] & 0xFFFF0000U)};
    }
  }
  return detail::bit_cast<vec<float, 8>>(values);
}

}  // namespace mla::detail::cdna
