// DeepSeek V4's 584-byte rows: 448 e4m3 values and 64 rotated ones in bf16, and apart from those seven E8M0
// scales (one per 64) and a spare byte. The value is the whole row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/format/fp8.hpp"
#include "mla/format/half.hpp"

namespace mla {

struct ds_v4 {};

/// The same with the fp8 of gfx942, of which `append` uses the values up to 224.
struct ds_v4_fnuz {};

namespace detail {

/// The least power of two that takes a magnitude, or `least` if that is more, to at most 448, or in e4m3fnuz
/// to 224. Those are 1.75 times 2^8 and 2^7, so a larger fraction must carry into the exponent.
template <fp8_float T>
MLA_HOST_DEVICE e8m0 fp8_power_scale(float largest, float least) {
  if (largest == infinity) return {0xFF};
  const std::uint32_t exponent =
      (detail::bit_cast<std::uint32_t>(detail::max(largest, least)) + 0x1FFFFFU) >> 23;
  return {static_cast<std::uint8_t>(exponent - (std::is_same_v<T, fp8_e4m3fn> ? 8 : 7))};
}

template <fp8_float T>
struct v4_format {
  using latent_type = T;
  using rope_type = T;
  using scale_type = e8m0;
  static constexpr int scale_block = 64;
  static constexpr bool scaled_rope = false;
  static constexpr bool inline_scales = false;

  MLA_HOST_DEVICE static e8m0 block_scale(float largest) { return fp8_power_scale<T>(largest, 1e-4F); }
};

template <>
struct format<ds_v4> : v4_format<fp8_e4m3fn> {};
template <>
inline constexpr value_row value_row_of<ds_v4>{.rotated = 64, .bf16_tail = true};

template <>
struct format<ds_v4_fnuz> : v4_format<fp8_e4m3fnuz> {};
template <>
inline constexpr value_row value_row_of<ds_v4_fnuz> = value_row_of<ds_v4>;

template <>
inline constexpr bool joins<ds_v4_fnuz, ds_v4> = true;

}  // namespace detail
}  // namespace mla
