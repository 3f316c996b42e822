// The second product of an 8-bit tile, of which each warpgroup takes half of the output's columns:
//
//   output [value width, rows] += cache^T [value width, 64 tokens] weights
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/scales.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/spans.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

/// A warpgroup's columns, as results of 64 each. Each warp takes one span of each of the warpgroup's blocks,
/// and each chunk of that feeds one of these output tiles.
template <class Config>
inline constexpr int output_tiles_of = number_types<Config>::value_width / 2 / 64;

/// The column in a thread's upper values of an output tile. The lower ones hold the next.
template <class Config>
MLA_DEVICE int output_column(int warpgroup, int tile) {
  constexpr int own_blocks = output_tiles_of<Config> / 2;
  const lane_place place;
  return (((warpgroup * own_blocks) + (tile / 2)) * arch::block_row_bytes) + (place.wave * span_bytes) +
         (tile % 2 * arch::chunk_bytes) + (place.lane / 4 * 2);
}

/// With the values widened to bf16.
template <class Config, int Rows>
class value_product {
  using types = number_types<Config>;
  using scales = block_scales<Config>;
  using words = arch::register_operand;
  using fragment = accumulator<Rows>;
  static constexpr int output_tiles = output_tiles_of<Config>;
  static constexpr int own_blocks = output_tiles / 2;

 public:
  MLA_DEVICE value_product(const unsigned char* weights, const cache_tile<Config>& stage,
                           const stage_header<Config>& header)
      : weights_(weights), scales_(header), tile_(arch::address_of(&stage)) {}

  /// For both warpgroups' accumulate().
  MLA_DEVICE void store_weights(const fragment& weights) const {
    MLA_UNROLL
    for (int copy = 0; copy < scales::weight_copies; ++copy) {
      const vec<float, 2> factors = scales_.weight_scales(copy);
      MLA_UNROLL
      for (int span = 0; span < Rows / 16; ++span) {
        words packed;
        MLA_UNROLL
        for (int w = 0; w < 4; ++w) {
          const int i = (8 * span) + (2 * w);
          packed[w] = arch::pack<bf16>(weights[i] * factors[w % 2], weights[i + 1] * factors[w % 2]);
        }
        arch::stmatrix(weights_at(copy) + place_.span_offset(16 * place_.wave, span * span_bytes), packed);
      }
    }
  }

  /// ready() comes as late as it can before the first product.
  template <class Ready>
  MLA_DEVICE void accumulate(fragment (&output)[output_tiles], int warpgroup, Ready ready) const {
    constexpr int step_bytes = step * arch::block_row_bytes;
    const arch::shared_address values = tile_ + (warpgroup * own_blocks * cache_block_bytes) +
                                        place_.span_offset(0, place_.wave * span_bytes);
    arch::shared_operand<true> weights[own_blocks];
    MLA_UNROLL
    for (int block = 0; block < own_blocks; ++block)
      weights[block] = arch::shared_operand<true>::at(weights_at((warpgroup * own_blocks) + block));

    start_from_spans<own_blocks * tile_tokens / step, scales::template batch<Rows>>(
        [&](int span) {
          return arch::ldmatrix_trans(values + (span % own_blocks * cache_block_bytes) +
                                      (span / own_blocks * step_bytes));
        },
        value_operand,
        [&](int i) {
          if (i > 0) return;
          ready();
          pin_all(output);
        },
        [&](const words& operand, int i) {
          const int tile = i % output_tiles;
          arch::wgmma<bf16>(output[tile], operand,
                            weights[tile / 2 % scales::weight_copies] + (i / output_tiles * step_bytes));
        });
    arch::wgmma_wait<0>();
    pin_all(output);
  }

 private:
  MLA_DEVICE static void pin_all(fragment (&output)[output_tiles]) {
    MLA_UNROLL
    for (fragment& sums : output) arch::pin(sums);
  }

  [[nodiscard]] MLA_DEVICE arch::shared_address weights_at(int block) const {
    return scales::weights_at(arch::address_of(weights_), tile_, block);
  }

  /// The operand in the first or second chunk of a transposed span. Its upper and lower rows are neighbouring
  /// columns of the output.
  MLA_DEVICE static words value_operand(const words& span, int second) {
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w)
      operand[w] = types::template widen<typename types::code>(span[(2 * second) + (w / 2)], w % 2);
    return operand;
  }

  const unsigned char* weights_;
  scales scales_;
  arch::shared_address tile_;
  lane_place place_;
};

}  // namespace mla::detail::sm90::wgmma_fp8
