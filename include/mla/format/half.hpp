// bf16 and fp16 caches: the matrix units read them as they are.
#pragma once

#include "mla/format/format.hpp"

namespace mla::detail {

template <half_float T>
struct element<T> {
  static constexpr int bits = 16;
  static constexpr int widened_exponent = 0;

  MLA_HOST_DEVICE static float read(const T* row, int i) { return to_float(row[i]); }
};

template <half_float T>
struct format<T> : unscaled_format<T> {};

}  // namespace mla::detail
