// What the wgmma_fp8 loop's consumers keep in shared memory.
#pragma once

#include <cstdint>

#include "mla/mainloop/sm90/wgmma_fp8/query.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/scales.hpp"
#include "mla/mask/mask.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

template <int Rows>
struct softmax_storage {
  row_values<Rows> offset;  // a weight is 2^(logit + offset)
  bool has_offset[Rows];    // which takes a token; until then it is 0
  bool may_settle;
};

/// Until the offsets are settled, every tile moves them.
// NOLINTNEXTLINE(performance-enum-size): a byte would not stay in a uniform register
enum class offset_state { unchanged, unsettled, settled };

/// Where each warp leaves its maxima or sums.
template <int Rows>
using values_by_wave = row_values<Rows>[consumer_waves];

/// What the rows of a piece see. Each sees at least what the first does, and at most Rows tokens more.
template <int Rows>
struct visible_by_row {
  visible_tokens first_row;
  std::uint8_t more[Rows];

  /// What a row sees, numbered from origin().
  [[nodiscard]] MLA_DEVICE visible_tokens of(int row) const { return {more[row]}; }
  [[nodiscard]] MLA_DEVICE int origin() const { return first_row.end; }
};

/// What the warps exchange while the weights are not needed.
template <int Rows>
struct scratch_values {
  values_by_wave<Rows> by_wave;
  row_values<Rows> normaliser;
  row_values<Rows> lse;
  int query_exponents[consumer_waves];
};

/// Both are bytes: with a typed output, nvcc 13.0 addresses q differently, and ds_v32 at 32 rows spills.
template <class Config, int Rows>
union query_buffer {
  unsigned char query[query_part<Config, Rows>::bytes];
  unsigned char output[Rows / 2 * number_types<Config>::value_width * sizeof(float)];  // see output.hpp
  static_assert(sizeof(output) <= sizeof(query));
};

/// It lies after the tiles, which aligns its blocks. Saying so would pad it, and cost fp8 at 64 rows its
/// fourth stage.
template <class Config, int Rows>
struct consumer_storage {
  static constexpr int stored_query_rows = 0;

  query_buffer<Config, Rows> rows;
  union {
    /// A block of [64 tokens, rows] for each copy. The warpgroups take turns at them.
    unsigned char weights[block_scales<Config>::stored_copies * cache_block_bytes];
    scratch_values<Rows> scratch;
  };
  softmax_storage<Rows> softmax;
  float output_scale;
  visible_by_row<Rows> visible;
  offset_state news;      // of the offsets, with the posted tile
  arch::mbarrier posted;  // a tile's weights
  arch::mbarrier both;

  MLA_DEVICE void prepare() {
    posted.init(arch::warpgroup_size);
    both.init(2 * arch::warpgroup_size);
  }
};

}  // namespace mla::detail::sm90::wgmma_fp8
