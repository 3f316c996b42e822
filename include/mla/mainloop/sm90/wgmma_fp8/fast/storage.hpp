// What the consumers keep in shared memory under precision::fast.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/storage.hpp"

namespace mla::detail::sm90::wgmma_fp8::fast {

/// It lies after the tiles, which aligns its blocks.
template <class Config, int Rows>
struct consumer_storage {
  static constexpr int stored_query_rows = 0;

  query_buffer<Config, Rows> rows;
  union {
    /// A block of [rows, 128 bytes], of which each warpgroup has 64 for the tokens of its tile.
    unsigned char weights[cache_block_bytes];
    scratch_values<Rows> scratch;
  };
  /// Each row's running maximum. One place is enough, because the warp that reads it writes the next.
  row_values<Rows> maxima;
  visible_by_row<Rows> visible;
  float output_scale;
  int raised;                // whether the posted tile raised some row
  arch::mbarrier posted[2];  // each warpgroup's weights
  arch::mbarrier both;

  MLA_DEVICE void prepare() {
    for (arch::mbarrier& barrier : posted) barrier.init(arch::warpgroup_size);
    both.init(2 * arch::warpgroup_size);
  }
};

}  // namespace mla::detail::sm90::wgmma_fp8::fast
