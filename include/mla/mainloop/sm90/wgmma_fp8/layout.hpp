// The lane layouts of the wgmma_fp8 loop, for products that have the cache as A and the query rows as B.
#pragma once

#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/mainloop/sm90/ring.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

inline constexpr int consumer_waves = 8;

/// A span is 32 bytes of 16 tokens, which a warp moves as four matrices: the upper and the lower tokens of
/// its first chunk, then of its second.
inline constexpr int span_bytes = 2 * arch::chunk_bytes;

/// A thread's part of a product's result.
template <int Rows>
using accumulator = float[Rows / 2];

struct lane_place : arch::wgmma_layout {
  /// In the scores: the tile's token that this thread holds in its upper or lower values.
  [[nodiscard]] MLA_DEVICE int token(int lower) const { return row(lower); }
  /// In the scores and the output: its r-th query row.
  [[nodiscard]] MLA_DEVICE int query_row(int r) const { return own_column(r); }

  /// The value of that row. Neighbours share a load.
  template <int Rows>
  [[nodiscard]] MLA_DEVICE float own(const row_values<Rows>& values, int r) const {
    const vec<float, 2> pair = values.pairs[query_row(r / 2 * 2) / 2];
    return pair[r % 2];
  }

  /// This lane's offset, in blocks of [64 tokens, 128 bytes], for the span at `byte` of these tokens.
  [[nodiscard]] MLA_DEVICE int span_offset(int first_token, int byte) const {
    const int own = arch::swizzled(lane % 16, lane / 16) + (first_token * arch::block_row_bytes);
    return (own ^ (byte % arch::block_row_bytes)) + (byte / arch::block_row_bytes * cache_block_bytes);
  }

  /// The same in a tile, for a span of the warp's tokens' 8-bit rope part.
  template <class Config>
  [[nodiscard]] MLA_DEVICE int rope_span_offset(int span) const {
    return cache_tile<Config>::rope_offset((16 * wave) + (lane % 16), (2 * span) + (lane / 16));
  }
};

}  // namespace mla::detail::sm90::wgmma_fp8
