// Per-tensor quantisation of one octet. The tensor may have any length and start at any element.
#pragma once

#include <cstdint>

#include "mla/core/quantize_args.hpp"
#include "mla/elementwise/octet.hpp"
#include "mla/format/fp8.hpp"

namespace mla::detail {

template <class In, class Out>
MLA_HOST_DEVICE std::int64_t octet_count(const quantize_args<In, Out>& args) {
  return ceil_div<std::int64_t>(args.count, 8);
}

/// Whether octet `index` of `count` values is whole and can move as one access.
template <class T>
MLA_HOST_DEVICE bool is_whole_octet(const T* values, std::int64_t count, std::int64_t index) {
  return reinterpret_cast<std::uintptr_t>(values) % alignof(vec<T, 8>) == 0 && (index * 8) + 8 <= count;
}

/// Zeros stand for values past the end.
template <class In, class Out>
MLA_HOST_DEVICE octet input_octet(const quantize_args<In, Out>& args, std::int64_t index) {
  const In* first = args.input + (index * 8);
  if (is_whole_octet(args.input, args.count, index)) return load_octet(first);
  octet values;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = (index * 8) + i < args.count ? to_float(first[i]) : 0.0F;
  return values;
}

/// The largest finite magnitude in octets begin, begin + step, ... below `end`.
template <class In, class Out>
MLA_HOST_DEVICE float largest_input(const quantize_args<In, Out>& args, std::int64_t begin, std::int64_t end,
                                    std::int64_t step) {
  float largest = 0.0F;
  for (std::int64_t index = begin; index < end; index += step) {
    largest = detail::max(largest, largest_magnitude(input_octet(args, index), 0.0F));
  }
  return largest;
}

template <class In, class Out>
MLA_HOST_DEVICE void quantize_octet(const quantize_args<In, Out>& args, std::int64_t index, float scale) {
  const octet values = divided(input_octet(args, index), scale);
  Out* first = args.output + (index * 8);
  if (is_whole_octet(args.output, args.count, index)) {
    write_octet(first, 0, values);
    return;
  }
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) {
    if ((index * 8) + i < args.count) first[i] = from_float<Out>(values[i]);
  }
}

}  // namespace mla::detail
