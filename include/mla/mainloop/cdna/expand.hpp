// From values as the cache stores them to values as LDS holds them. Every conversion is exact.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/cdna/convert.hpp"
#include "mla/mainloop/cdna/wave_group.hpp"

namespace mla::detail::cdna {

/// Four e4m3fn as e4m3fnuz of half the value. Only -0, which is NaN there, has to change.
MLA_DEVICE std::uint32_t clear_negative_zeros(std::uint32_t word) {
  const std::uint32_t magnitudes = word & 0x7F7F7F7FU;
  // The sum carries into the sign unless they are 0. Seen through, this would be rewritten to one more
  // instruction.
  return (word & (magnitudes + 0x7F7F7F7FU)) | arch::opaque(magnitudes);
}

/// Makes bf16 of E2M1 times `scale`, a power of two.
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

/// See unpaired() for specialized waves.
template <class Plane>
MLA_DEVICE vec<float, 2> times(const vec<float, 2>& pair, float scale) {
  if constexpr (Plane::specialized) {
    return {arch::opaque(pair[0] * scale), pair[1] * scale};
  } else {
    return arch::multiply_pair(pair, scale);
  }
}

/// For products that bf16 holds exactly.
template <class Plane>
MLA_DEVICE std::uint32_t scaled_pair(const vec<float, 2>& pair, float scale) {
  const vec<float, 2> products = times<Plane>(pair, scale);
  return pack_exact<bf16>(products[0], products[1]);
}

/// Four of either fp8 as bf16 times `scale`, a power of two below 2^127.
template <class Plane, fp8_float T = typename Plane::stored>
MLA_DEVICE words<2> expand_scaled_fp8(std::uint32_t word, float scale) {
  constexpr bool is_e4m3fn = std::is_same_v<T, fp8_e4m3fn>;
  if constexpr (is_e4m3fn && Plane::chip == target::gfx950) {
    return {arch::fp8_to_halves<bf16, 0>(word, scale), arch::fp8_to_halves<bf16, 1>(word, scale)};
  } else if constexpr (is_e4m3fn) {
    return expand_scaled_fp8<Plane, fp8_e4m3fnuz>(clear_negative_zeros(word), 2.0F * scale);
  } else {
    const vec<float, 8> values = to_floats<T>({word, 0});
    return {scaled_pair<Plane>({values[0], values[1]}, scale),
            scaled_pair<Plane>({values[2], values[3]}, scale)};
  }
}

/// The E2M1 in the high half of each byte, as e4m3fnuz of 2^-7 times the value.
MLA_DEVICE std::uint32_t fp4_as_fnuz(std::uint32_t word) {
  return clear_negative_zeros((word & 0x80808080U) | (word >> 2 & 0x1C1C1C1CU));
}

/// Eight E2M1 as bf16 times `scale`, an e4m3. They go through floats: gfx950's conversion takes only the
/// exponent of a scale, and a table would serve too few values to pay.
template <class Plane>
MLA_DEVICE words<4> expand_fp4_by_any_scale(std::uint32_t word, float scale) {
  if constexpr (Plane::chip == target::gfx950) {
    return {scaled_pair<Plane>(arch::fp4_to_floats<0>(word, 1.0F), scale),
            scaled_pair<Plane>(arch::fp4_to_floats<1>(word, 1.0F), scale),
            scaled_pair<Plane>(arch::fp4_to_floats<2>(word, 1.0F), scale),
            scaled_pair<Plane>(arch::fp4_to_floats<3>(word, 1.0F), scale)};
  } else {
    const vec<float, 4> even = native_fp8_to_floats(fp4_as_fnuz(word << 4));
    const vec<float, 4> odd = native_fp8_to_floats(fp4_as_fnuz(word));
    words<4> result;
    MLA_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const vec<float, 2> low = times<Plane>({even[i], even[i + 1]}, scale * 0x1p7F);
      const vec<float, 2> high = times<Plane>({odd[i], odd[i + 1]}, scale * 0x1p7F);
      result[i] = pack_exact<bf16>(low[0], high[0]);
      result[i + 1] = pack_exact<bf16>(low[1], high[1]);
    }
    return result;
  }
}

/// A word of a type that the chip has no instruction for, as bf16. With `Scaled`, times `scale`, a power of
/// two.
template <class T, bool Scaled>
MLA_DEVICE auto expand_by_element(std::uint32_t word, [[maybe_unused]] float scale) {
  constexpr int count = 16 / element<T>::bits;  // values in half of `word`
  constexpr int exponent = element<T>::widened_exponent;
  words<count> pairs;
  MLA_UNROLL
  for (int i = 0; i < count; ++i) {
    pairs[i] = element<T>::widen(word, i);
    if constexpr (Scaled || exponent != 0) {
      const vec<float, 2> widened = bf16_to_floats(pairs[i]);
      pairs[i] =
          pack_exact<bf16>(::ldexpf(widened[0], -exponent) * scale, ::ldexpf(widened[1], -exponent) * scale);
    }
  }
  // Pair i has values i and count + i.
  words<count> in_order;
  MLA_UNROLL
  for (int w = 0; w < count; ++w) {
    in_order[w] = arch::join_halves(pairs[2 * w % count], pairs[((2 * w) + 1) % count], 2 * w / count);
  }
  return in_order;
}

template <class Plane>
MLA_DEVICE words<Plane::growth> word_to_held(std::uint32_t word, [[maybe_unused]] float scale) {
  using stored = typename Plane::stored;
  if constexpr (Plane::halved) word = clear_negative_zeros(word);
  if constexpr (!Plane::expanded) {
    return {word};
  } else if constexpr (Plane::widened_once) {
    return widen_word<bf16>(word);
  } else if constexpr (fp8_float<stored>) {
    return expand_scaled_fp8<Plane>(word, scale);
  } else if constexpr (Plane::prescaled && fp8_float<typename Plane::row::scale_type>) {
    return expand_fp4_by_any_scale<Plane>(word, scale);
  } else if constexpr (std::is_same_v<stored, fp4_e2m1x2>) {
    return fp4_expander<Plane::chip>{scale}(word);
  } else {
    return expand_by_element<stored, Plane::prescaled>(word, scale);
  }
}

/// `scales` is a load_scale.
template <class Plane, int N, class Scales>
MLA_DEVICE words<N * Plane::growth> to_held(const words<N>& stored, [[maybe_unused]] const Scales& scales) {
  vec<words<Plane::growth>, N> held;
  if constexpr (Plane::doubled) {
    held = expand_doubled(stored);
  } else {
    MLA_UNROLL
    for (int w = 0; w < N; ++w) held[w] = word_to_held<Plane>(stored[w], scales.value(w));
  }
  return detail::bit_cast<words<N * Plane::growth>>(held);
}

}  // namespace mla::detail::cdna
