// The second product under precision::fast, with values and weights in e4m3fn. As in ../values.hpp, it is
//
//   output [value width, rows] += cache^T [value width, tokens] weights
//
// since an fp8 operand can be transposed only on its way through registers.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/values.hpp"

namespace mla::detail::sm90::wgmma_fp8::fast {

/// A tile, and where its weights start.
struct weighed_tile {
  arch::shared_address values;
  arch::shared_operand<> weights;
};

/// A warpgroup's half of the output's columns.
template <class Config, int Rows>
class output_half {
  using cache = cache_tile<Config>;
  using fragment = accumulator<Rows>;
  static constexpr int output_tiles = output_tiles_of<Config>;
  static constexpr int step_tokens = 32;
  static constexpr int steps = tile_tokens / step_tokens;
  using operands = arch::register_operand[2 * steps];  // of both tiles

 public:
  fragment sums[output_tiles];

  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (int i = 0; i < output_tiles * Rows / 2; ++i) sums[i / (Rows / 2)][i % (Rows / 2)] = 0.0F;
  }

  MLA_DEVICE void rescale(const row_peaks& factors) {
    const lane_place place{lane_place::fresh()};
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      const float factor = place.own(factors, lane_place::own_of(i));
      MLA_UNROLL
      for (fragment& tile : sums) tile[i] *= factor;
    }
  }

  /// Adds `first`, and also `second` if `both`. An fp8 product's sums would lose the terms of a long request
  /// altogether, so these are summed from zero, and added in fp32.
  MLA_DEVICE void accumulate(weighed_tile first, weighed_tile second, bool both, int warpgroup) {
    const int own = cache::latent_offset(place_.lane, (warpgroup * output_tiles * 4) + (2 * place_.wave));
    operands words;
    load(words, first.values + own, second.values + own, 0);
    MLA_UNROLL
    for (int i = 0; i < output_tiles; ++i) {
      operands columns;
      fragment added;
      const auto multiply = [&](int tile, arch::shared_operand<> weights) {
        arch::wgmma_fence();
        MLA_UNROLL
        for (int k = 0; k < steps; ++k)
          arch::wgmma<fp8_e4m3fn>(added, columns[(tile * steps) + k], weights + (k * step_tokens),
                                  tile + k > 0);
        arch::wgmma_commit();
      };
      transpose(columns, words);
      if (i + 1 < output_tiles) load(words, first.values + own, second.values + own, i + 1);
      multiply(0, first.weights);
      if (both) multiply(1, second.weights);
      arch::wgmma_wait<0>();
      arch::pin(added);
      MLA_UNROLL
      for (int j = 0; j < Rows / 2; ++j) sums[i][j] += added[j];
      arch::pin(sums[i]);
    }
  }

 private:
  /// The columns of an output tile.
  MLA_DEVICE static void load(operands& words, arch::shared_address first, arch::shared_address second,
                              int tile) {
    MLA_UNROLL
    for (int k = 0; k < 2 * steps; ++k) {
      const arch::shared_address chunk =
          cache::next_chunk(k < steps ? first : second, (tile / 2 * arch::block_chunks) + (tile % 2));
      words[k] = arch::ldmatrix_trans(chunk + (k % steps * step_tokens * arch::block_row_bytes));
    }
  }

  /// A loaded word is two columns of two tokens, and an operand's is one column of four.
  MLA_DEVICE static void transpose(operands& columns, const operands& words) {
    MLA_UNROLL
    for (int k = 0; k < 2 * steps; ++k) {
      const arch::register_operand& w = words[k];
      columns[k] = {arch::interleave_fp8(w[0], w[1], 0), arch::interleave_fp8(w[0], w[1], 1),
                    arch::interleave_fp8(w[2], w[3], 0), arch::interleave_fp8(w[2], w[3], 1)};
      arch::pin(columns[k]);
    }
  }

  lane_place place_;
};

}  // namespace mla::detail::sm90::wgmma_fp8::fast
