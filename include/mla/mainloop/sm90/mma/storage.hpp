// What the mma loop's consumers keep in shared memory.
#pragma once

#include "mla/mainloop/sm90/mma/scales.hpp"
#include "mla/mainloop/sm90/stored_query.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::mma {

/// What belongs to one tile between its two products.
template <class Config, int Rows>
struct score_exchange {
  using scales = block_scales<Config>;
  static constexpr int bands = Rows / band_rows;

  typename scales::value_source source;
  arch::mma_accumulator slice_scores[slices][bands][tile_columns * arch::wave_size];
  arch::mma_a weights[scales::weight_copies][bands][tile_tokens / step * arch::wave_size];
  vec<float, 2> factors[bands][8];  // for what rows g and g + 8 accumulated before this tile
  arch::mbarrier full;              // the scorers are done with the tile
  arch::mbarrier empty;             // and so are the accumulators
};

/// Of a piece, for rows g and g + 8 of each band.
template <int Rows>
struct row_totals {
  vec<float, 2> normalisers[Rows / band_rows][8];
  vec<float, 2> lse[Rows / band_rows][8];
  arch::mbarrier full;
  arch::mbarrier empty;
};

/// For fold.hpp: the two rows of each four accumulator threads.
using run_rows = vec<softmax_row, 2>[role_threads / 4];

template <class Config, int Rows, int Exchanges, bool Folds>
struct consumer_storage {
  static constexpr int stored_query_rows = Rows;

  stored_query<Config, Rows> query;
  score_exchange<Config, Rows> exchanges[Exchanges];
  row_totals<Rows> totals;
  only_if<Folds, run_rows> run;
  float output_scale;  // in a register it would be spilled, since it waits through the whole loop

  MLA_DEVICE void prepare() {
    query.prepare(role_threads);
    totals.full.init(role_threads);
    totals.empty.init(role_threads);
    MLA_UNROLL
    for (score_exchange<Config, Rows>& exchange : exchanges) {
      exchange.full.init(role_threads);
      exchange.empty.init(role_threads);
    }
  }
};

}  // namespace mla::detail::sm90::mma
