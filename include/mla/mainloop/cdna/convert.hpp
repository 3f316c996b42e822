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

/// Makes bf16 of fp4 times `scale`, a power of two.
template <target Target>
struct fp4_expander {
  float scale;

  MLA_DEVICE words<4> operator()(std::uint32_t word) const {
    return {arch::fp4_to_bf16<0>(word, scale), arch::fp4_to_bf16<1>(word, scale),
            arch::fp4_to_bf16<2>(word, scale), arch::fp4_to_bf16<3>(word, scale)};
  }
};

/// gfx942 looks the eight magnitudes up with byte permutes, the high and the low bytes apart.
template <>
class fp4_expander<target::gfx942> {
 public:
  MLA_DEVICE explicit fp4_expander(float scale) {
    const auto pair = [&](float low, float high) { return pack_exact<bf16>(low * scale, high * scale); };
    const words<4> magnitudes{pack_exact<bf16>(0.0F, 0.5F * scale), pair(1.0F, 1.5F), pair(2.0F, 3.0F),
                              pair(4.0F, 6.0F)};
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      low_[i] = arch::permute_bytes(magnitudes[(2 * i) + 1], magnitudes[2 * i], 0x06040200);
      high_[i] = arch::permute_bytes(magnitudes[(2 * i) + 1], magnitudes[2 * i], 0x07050301);
    }
  }

  MLA_DEVICE words<4> operator()(std::uint32_t word) const {
    words<4> result;
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t codes = arch::interleave_bytes(word, word >> 4, half);  // in each byte's low nibble
      const std::uint32_t index = codes & 0x07070707U;
      const std::uint32_t low = arch::permute_bytes(low_[1], low_[0], index);
      const std::uint32_t high =
          arch::permute_bytes(high_[1], high_[0], index) | ((codes << 4) & 0x80808080U);
      result[2 * half] = arch::interleave_bytes(low, high, 0);
      result[(2 * half) + 1] = arch::interleave_bytes(low, high, 1);
    }
    return result;
  }

 private:
  words<2> low_;
  words<2> high_;
};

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
  if (arch::any((carries & 0x80808080U) != 0)) {
    arch::rare_path<rare::largest_code>();
    MLA_UNROLL
    for (int w = 0; w < N; ++w) {
      const vec<float, 4> values = fp8_to_floats_by_bits<fp8_e4m3fnuz>(stored[w], 1);
      held[w] = {pack_exact<bf16>(values[0], values[1]), pack_exact<bf16>(values[2], values[3])};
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
      values[w] = fp8_to_floats_by_bits<T>(from[w], 0);
    } else if constexpr (std::is_same_v<T, fp16>) {
      values[w] = arch::fp16_to_floats(from[w]);
    } else {
      values[w] = {detail::bit_cast<float>(from[w] << 16), detail::bit_cast<float>(from[w] & 0xFFFF0000U)};
    }
  }
  return detail::bit_cast<vec<float, 8>>(values);
}

}  // namespace mla::detail::cdna
