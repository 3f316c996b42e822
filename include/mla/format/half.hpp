// bf16 and fp16 caches: the matrix units read them as they are.
#pragma once

#include <type_traits>

#include "mla/format/format.hpp"

namespace mla::detail {

template <half_float T>
struct element<T> {
  static constexpr int bits = 16;
  static constexpr int widened_exponent = 0;

  MLA_HOST_DEVICE static float read(const T* row, int i) { return to_float(row[i]); }

  MLA_HOST_DEVICE static void write(T* row, int i, octet values) {
    constexpr float largest = std::is_same_v<T, bf16> ? 0x1.FEp127F : 65504.0F;
    MLA_UNROLL
    for (int j = 0; j < 8; ++j) values[j] = detail::clamp(values[j], -largest, largest);  // keeps a NaN
    store_octet(row + i, values);
  }
};

template <half_float T>
struct format<T> : unscaled_format<T> {};

}  // namespace mla::detail
