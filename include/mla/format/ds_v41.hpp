// DeepSeek V4.1's rows of 512 values, of which the last 64 are rotated. The value is the whole row.
#pragma once

#include "mla/format/ds_v4.hpp"
#include "mla/format/mxfp4.hpp"

namespace mla {

/// 528 bytes: 512 e4m3fn values, then 16 E8M0 scales, one per 32.
struct ds_v41 {};

/// 288 bytes: 512 E2M1 values, then 32 e4m3fn scales, one per 16.
struct ds_v41_fp4 {};

namespace detail {

template <>
struct format<ds_v41> : v4_format<fp8_e4m3fn> {
  static constexpr int scale_block = 32;
  static constexpr bool inline_scales = true;
};
template <>
inline constexpr value_row value_row_of<ds_v41>{.rotated = 64};

template <>
struct format<ds_v41_fp4> {
  using latent_type = fp4_e2m1x2;
  using rope_type = fp4_e2m1x2;
  using scale_type = fp8_e4m3fn;
  static constexpr int scale_block = 16;
  static constexpr bool scaled_rope = false;
  static constexpr bool inline_scales = true;

  /// At least e4m3fn's smallest value. Rounding saturates at its largest.
  MLA_HOST_DEVICE static fp8_e4m3fn block_scale(float largest) {
    return from_float<fp8_e4m3fn>(largest == infinity ? not_a_number : detail::max(largest / 6.0F, 0x1p-9F));
  }
};
template <>
inline constexpr value_row value_row_of<ds_v41_fp4>{.rotated = 64};

template <>
inline constexpr bool joins<ds_v41, ds_v41_fp4> = true;

}  // namespace detail
}  // namespace mla
