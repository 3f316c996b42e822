// The arguments of per-tensor fp8 quantisation, the same for every back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/core/numbers.hpp"

namespace mla {

/// output[i] = input[i] / scale, rounded to nearest even and saturated. `In` is bf16, fp16 or float, and
/// `Out` is either fp8. Set exactly one of `scale` and `dynamic_scale`.
template <class In, class Out>
struct quantize_args {
  static_assert(detail::wide_float<In>, "quantize reads bf16, fp16 or float.");
  static_assert(detail::fp8_float<Out>, "quantize writes fp8_e4m3fn or fp8_e4m3fnuz.");

  const In* input = nullptr;  ///< [count]
  Out* output = nullptr;      ///< [count]; must not overlap the input
  std::int64_t count = 0;

  const float* scale = nullptr;  ///< static: one value, read on the device
  /// Dynamic: receives the largest finite magnitude over Out's largest value, or 1 if that magnitude is 0.
  float* dynamic_scale = nullptr;

  void* workspace = nullptr;  ///< 16-byte aligned; needs no initialisation and keeps nothing between calls
  std::size_t workspace_bytes = 0;
};

}  // namespace mla
