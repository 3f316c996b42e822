// RoPE, and its inverse, for one octet.
#pragma once

#include <cmath>
#include <cstdint>

#include "mla/core/append_args.hpp"
#include "mla/elementwise/octet.hpp"

namespace mla::detail {

/// Values `first` to `first + 7` of the `Width` in `row`, turned by the token's position, or back by it.
template <int Width, bool Back = false, class Input>
MLA_HOST_DEVICE octet rotated(const rotary_embedding& rotary, int token, const Input* row, int first) {
  octet values = load_octet(row + first);
  if (rotary.pairing == rope_pairing::none) return values;

  const std::int64_t position = rotary.positions[token];
  const bool inside = position >= 0 && position < rotary.table_rows;
  // The two values of a pair differ in one bit of their index: the rope width is a power of two.
  const int pair_bit = rotary.pairing == rope_pairing::interleaved ? 1 : Width / 2;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int index = first + i;
    const int angle = pair_bit == 1 ? index / 2 : index & ~pair_bit;
    const float partner = with_sign(to_float(row[index ^ pair_bit]), ((index & pair_bit) == 0) != Back);
    // Fused by hand, so that no compiler's choice of what to fuse changes the bytes.
    values[i] =
        inside ? ::fmaf(values[i], rotary.cos.row(position)[angle], partner * rotary.sin.row(position)[angle])
               : not_a_number;
  }
  return values;
}

}  // namespace mla::detail
