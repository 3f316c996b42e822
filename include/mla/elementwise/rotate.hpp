// RoPE, and its inverse, for one octet.
#pragma once

#include <cstdint>

#include "mla/core/append_args.hpp"
#include "mla/elementwise/octet.hpp"

namespace mla::detail {

/// Fused by hand, so that no compiler's choice of what to fuse changes the bytes.
MLA_HOST_DEVICE float turn(float value, float partner, float cos, float sin) {
  return arch::multiply_add(value, cos, partner * sin);
}

/// Turns `values`, which are `first` to `first + 7` of the `Width` in `row`, by the token's position, or back
/// by it.
template <int Width, bool Back = false, class Input>
MLA_HOST_DEVICE octet rotated(const octet& values, const rotary_embedding& rotary, int token,
                              const Input* row, int first) {
  const std::int64_t position = rotary.positions[token];
  // One branch for all eight, so that their loads are in flight together.
  if (position < 0 || position >= rotary.table_rows) return times(octet{}, not_a_number);

  const float* cos = rotary.cos.row(position);
  const float* sin = rotary.sin.row(position);
  octet turned;
  if (rotary.pairing == rope_pairing::interleaved) {
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int angle = (first / 2) + (i / 2);
      turned[i] = turn(values[i], with_sign(values[i ^ 1], (i % 2 == 0) != Back), cos[angle], sin[angle]);
    }
  } else {
    constexpr int half = Width / 2;  // a power of two
    const octet partners = load_octet(row + (first ^ half));
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int angle = (first & ~half) + i;
      turned[i] = turn(values[i], with_sign(partners[i], (first < half) != Back), cos[angle], sin[angle]);
    }
  }
  return turned;
}

}  // namespace mla::detail
