// The rows of V4 and V4.1 as bf16 with their scales multiplied in, which is exact.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/sm90/operands.hpp"

namespace mla::detail::sm90 {

/// 2^exponent in both halves.
MLA_DEVICE constexpr std::uint32_t bf16_powers(int exponent) {
  return static_cast<std::uint32_t>(127 + exponent) * 0x800080U;
}

/// Sixteen neighbouring values, which share a scale in all of those formats, as two chunks of bf16.
struct widened_unit {
  static constexpr int values = 16;
  vec<std::uint32_t, 4> chunks[2];
};

template <class Config>
using stored_unit =
    vec<std::uint32_t, widened_unit::values * element<typename row_layout<Config>::latent_type>::bits / 32>;

/// Its scale is the low byte of `scale`.
template <class Config>
MLA_DEVICE widened_unit widen_unit(const stored_unit<Config>& words, std::uint32_t scale) {
  using ops = operands<Config, true>;
  using code = typename row_layout<Config>::latent_type;
  constexpr int bias = ops::tile_exponent - element<code>::widened_exponent;
  widened_unit unit;
  if constexpr (fp8_float<code>) {
    const std::uint32_t factors = min((scale & 0xFF) + bias, 255U) * 0x800080U;
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      unit.chunks[i / 4][i % 4] =
          arch::multiply_bf16(ops::widen_bytes(words[i / 2], 2 * (i % 2), (2 * (i % 2)) + 1), factors);
    }
  } else {
    // No one bf16 is large enough to make up for the widening of both the codes and the scale.
    constexpr int exponent = bias - element<typename row_layout<Config>::scale_type>::widened_exponent;
    const std::uint32_t factors =
        arch::multiply_bf16(arch::multiply_bf16(ops::widen_bytes(scale, 0, 0), bf16_powers(exponent / 2)),
                            bf16_powers(exponent - (exponent / 2)));
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      // With each code at the top of a byte, this moves seem to s000000eem000000.
      const std::uint32_t pair = arch::extend_byte_of_each(words[i / 4] << 4, words[i / 4], i % 4);
      unit.chunks[i / 4][i % 4] = arch::multiply_bf16((pair << 2) & 0x81C081C0U, factors);
    }
  }
  return unit;
}

}  // namespace mla::detail::sm90
