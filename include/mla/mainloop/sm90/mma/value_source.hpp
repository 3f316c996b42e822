// Where the mma loop's accumulators find a tile's values and masks. A source lies in the score exchange, and
// has:
//
//   last_reader      the role that reads the stage last, and so frees it
//   weigher          the role that has the time for the softmax
//   widened          whether the values are bf16 already, or else as the cache stores them
//   factored         whether they must still be multiplied by their scales: see factors.hpp
//   values(tile)     their address
//   mask(header)     see token_mask()
//   skip_half(lane)  called by the scorers of a second half that holds no token
#pragma once

#include "mla/mainloop/sm90/mma/layout.hpp"

namespace mla::detail::sm90::mma {

/// The stage itself.
template <class Config>
struct staged_values {
  static constexpr role last_reader = role::accumulator;
  static constexpr role weigher = role::scorer;
  static constexpr bool widened = false;
  static constexpr bool factored = false;

  MLA_DEVICE static arch::shared_address values(const cache_tile<Config>& tile) {
    return arch::address_of(&tile);
  }
  MLA_DEVICE static const float* mask(const stage_header<Config>& header) { return header.mask; }
  MLA_DEVICE static void skip_half(int /*lane*/) {}
};

/// A copy that the scorers make of what they have widened: blocks of [64 tokens, 64 values], in which chunk i
/// of every four holds the i-th pairs of a stored chunk. It leaves room for only two stages, so a stage must
/// be free as soon as it is scored, and its masks are copied too.
template <class Config>
struct alignas(128) widened_values {
  static constexpr role last_reader = role::scorer;
  static constexpr role weigher = role::accumulator;
  static constexpr bool widened = true;
  static constexpr bool factored = false;

  unsigned char blocks[operands<Config>::value_width * 2 / arch::block_row_bytes][cache_block_bytes];
  float masks[tile_tokens];

  [[nodiscard]] MLA_DEVICE arch::shared_address values(const cache_tile<Config>& /*tile*/) const {
    return arch::address_of(this);
  }
  [[nodiscard]] MLA_DEVICE const float* mask(const stage_header<Config>& /*header*/) const { return masks; }
  MLA_DEVICE void skip_half(int lane) { masks[half_tokens + lane] = -infinity; }
};

}  // namespace mla::detail::sm90::mma
