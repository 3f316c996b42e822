// The files in this folder hold the arithmetic of quantize, append, gather and merge, eight values at a time.
// The kernels and the CPU back end both call it, so they round alike.
#pragma once

#include <cmath>
#include <type_traits>

#include "mla/arch/arithmetic.hpp"
#include "mla/format/format.hpp"

namespace mla::detail {

/// `first` is aligned to 16 bytes.
template <wide_float T>
MLA_HOST_DEVICE octet load_octet(const T* first) {
  const vec<T, 8> stored = *reinterpret_cast<const vec<T, 8>*>(first);
  octet values;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = to_float(stored[i]);
  return values;
}

/// As element<T>::write, but with the chip's own conversion to fp8 where it has one.
template <class T>
MLA_HOST_DEVICE void write_octet(T* row, int i, const octet& values) {
  if (!fp8_float<T> || !arch::store_converted(row + i, values)) element<T>::write(row, i, values);
}

MLA_HOST_DEVICE octet times(octet values, float factor) {
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) values[i] *= factor;
  return values;
}

/// Zero stays zero even if the scale is. A product with a float reciprocal would round some ties the wrong
/// way, and a GPU does eight divisions one after the other, since each has a branch. In double the product is
/// off by 2^-52 at most, and a quotient of floats is never that near to halfway between two normal floats.
MLA_HOST_DEVICE octet divided(octet values, float scale) {
  const double reciprocal = 1.0 / scale;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) {
    const auto quotient = static_cast<float>(values[i] * reciprocal);
    values[i] = values[i] == 0.0F ? values[i] : quotient;
  }
  return values;
}

/// The largest finite magnitude, with `nan` in place of each NaN.
MLA_HOST_DEVICE float largest_magnitude(const octet& values, float nan) {
  float largest = 0.0F;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) {
    const float magnitude = ::fabsf(values[i]);
    if (magnitude != infinity) largest = detail::max(largest, magnitude < infinity ? magnitude : nan);
  }
  return largest;
}

/// The largest of these over a block is what `format::block_scale` takes.
MLA_HOST_DEVICE float block_magnitude(const octet& values) { return largest_magnitude(values, infinity); }

}  // namespace mla::detail
