// The arguments of the step between the attention of DeepSeek V4 or V4.1 and its output projection, the same
// for every back end.
#pragma once

#include <cstdint>

#include "mla/core/append_args.hpp"

namespace mla {

/// [tokens, groups, blocks of a group] with any strides, in elements.
struct group_scales {
  float* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t group_stride = 0;
  std::int64_t block_stride = 1;
};

/// Turns the last 64 of a head's 512 values back by their token's position, and then writes all of them as
/// fp8. A block's scale is the least power of two that takes its largest magnitude, or 1e-10 if that is more,
/// to at most 448, or in e4m3fnuz to 224. `In` is bf16, fp16 or float, and `Out` is either fp8.
template <class In = bf16, class Out = fp8_e4m3fn>
struct quantize_output_args {
  static_assert(detail::wide_float<In>, "quantize_output reads bf16, fp16 or float.");
  static_assert(detail::fp8_float<Out>, "quantize_output writes fp8_e4m3fn or fp8_e4m3fnuz.");

  static constexpr int width = 512;
  static constexpr int rotated_width = 64;

  int tokens = 0;
  int heads = 0;
  int groups = 1;   ///< of neighbouring heads, which the projection takes as one row; it divides `heads`
  int block = 128;  ///< values that share a scale: 128 as in V4, or 32 as in V4.1

  tensor<const In> input{};  ///< [tokens, heads, 512]; rows start on 16-byte boundaries
  /// The tables that turned q. A pair (x, y) becomes (x cos + y sin, y cos - x sin).
  rotary_embedding rotary{};
  tensor<Out> codes{};    ///< [tokens, groups, heads / groups * 512]; rows start on 16-byte boundaries
  group_scales scales{};  ///< [tokens, groups, heads / groups * 512 / block]
};

}  // namespace mla
