// fp8 caches in either E4M3 encoding, with one scale for the whole tensor.
#pragma once

#include <cstdint>

#include "mla/format/format.hpp"

namespace mla::detail {

/// The scale that takes a finite magnitude to T's largest value. Never zero or subnormal.
template <fp8_float T>
MLA_HOST_DEVICE float fp8_scale(float largest) {
  return largest == 0.0F ? 1.0F : detail::max(largest / fp8_max<T>, 0x1p-126F);
}

template <fp8_float T>
struct element<T> {
  static constexpr int bits = 8;
  static constexpr int widened_exponent = fp8_magnitude<T>::bias - 127;

  MLA_HOST_DEVICE static float read(const T* row, int i) { return to_float(row[i]); }
  MLA_HOST_DEVICE static void write(T* row, int i, const octet& values) { store_octet(row + i, values); }

  /// Moves seeeemmm to s0000eeeemmm0000. No fp8 unit sees the code, so both encodings are right on every
  /// chip, subnormals included: they differ only in the bias.
  MLA_HOST_DEVICE static std::uint32_t widen(std::uint32_t word, int i) {
    const std::uint32_t high_bytes = i == 0 ? word << 8 : word;
    const std::uint32_t magnitudes = i == 0 ? word << 4 : word >> 4;
    return (high_bytes & 0x80008000U) | (magnitudes & 0x07F007F0U);
  }
};

template <fp8_float T>
struct format<T> : unscaled_format<T> {};

}  // namespace mla::detail
