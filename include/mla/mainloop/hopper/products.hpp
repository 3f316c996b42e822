// The two products of a tile, with the cache as the A operand and the query rows on the narrow side:
//
//   scores [64 tokens, rows]  = cache [64 tokens, width] q^T
//   output [latent, rows]    += cache^T [latent, 64 tokens] weights
//
// A 16-bit cache is read by the matrix units from shared memory. A narrower one passes through registers,
// where it is widened a batch of products ahead.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/query.hpp"
#include "mla/mainloop/hopper/ring.hpp"

namespace mla::detail::hopper {

/// A thread's place in a product's result; see arch/nvidia/wgmma.hpp.
struct fragment_place {
  int lane = arch::thread_index() % arch::wave_size;
  int wave = arch::thread_index() / arch::wave_size % 4;

  /// In the scores: the tile's token that this thread holds in its upper or lower values.
  [[nodiscard]] MLA_DEVICE int token(int lower) const { return (16 * wave) + (8 * lower) + (lane / 4); }
  /// In the scores and the output: its r-th query row.
  [[nodiscard]] MLA_DEVICE int row(int r) const { return (8 * (r / 2)) + (2 * (lane % 4)) + (r % 2); }
  /// The value that has that row, among the upper or lower ones.
  MLA_DEVICE static constexpr int index(int r, int lower) { return (4 * (r / 2)) + (2 * lower) + (r % 2); }
};

template <class Config, int Rows>
class tile_products {
  using ops = operands<Config>;
  using type = typename ops::type;
  using latent_type = typename ops::latent_type;
  using words = vec<std::uint32_t, 4>;
  static constexpr int latent_per_unit = 16 / element<latent_type>::bits;
  static constexpr int operand_block_bytes = group_operands<Config, Rows>::block_bytes;
  static constexpr int span_bytes = 2 * arch::chunk_bytes;  // of 16 tokens: what one load_matrices moves
  static constexpr int batch = max(Rows == 16 ? 4 : 2, latent_per_unit);  // products

 public:
  static constexpr bool reads_tile_in_place = element<typename ops::rope_type>::bits == 16;
  static constexpr int output_tiles = Config::latent / 64;
  using fragment = float[Rows / 2];
  /// [scale_count, 64 tokens] bf16, where the format's scales go into the values.
  using scale_table = const std::uint16_t (*)[tile_tokens];

  MLA_DEVICE tile_products(const cache_tile<Config>& tile, const tile_notes<Config>& notes,
                           const group_operands<Config, Rows>& operands, scale_table scales)
      : tile_(arch::address_of(&tile)),
        query_(arch::shared_operand<>::at(arch::address_of(operands.query))),
        weights_(arch::shared_operand<>::at(arch::address_of(operands.weights))),
        notes_(notes),
        scales_(scales) {}

  MLA_DEVICE void score(fragment& scores) const {
    if constexpr (ops::scales_sums) {
      score_by_scale_block(scores);
    } else {
      start_scores<latent_type, Config::latent>(scores, 0, false);
      start_rope_scores(scores, true);
      finish(scores);
    }
  }

  MLA_DEVICE void accumulate(fragment (&output)[output_tiles]) const {
    MLA_UNROLL
    for (fragment& sums : output) arch::pin(sums);
    if constexpr (latent_per_unit == 1) {
      start_output_in_place(output);
    } else {
      start_output_widened(output);
    }
    arch::wait_for_products<0>();
    MLA_UNROLL
    for (fragment& sums : output) arch::pin(sums);
  }

  /// The column of the output that a thread holds in the upper or lower values of an output tile.
  MLA_DEVICE static int output_column(int tile, int lower) {
    const fragment_place place;
    if constexpr (latent_per_unit == 1) {
      return (64 * tile) + place.token(lower);
    } else {
      constexpr int chunk_tiles = latent_per_unit / 2;
      const int chunk = output_chunk(tile / latent_per_unit, tile / chunk_tiles % 2);
      return (((8 * chunk) + (place.lane / 4)) * latent_per_unit) + (2 * (tile % chunk_tiles)) + lower;
    }
  }

  /// The scale of a token's `block`, where the format's scales go into the sums.
  [[nodiscard]] MLA_DEVICE float sum_scale(int block, int lower) const {
    return notes_.scales(place_.token(lower))[block];
  }

 private:
  MLA_DEVICE static void finish(fragment& sums) {
    arch::wait_for_products<0>();
    arch::pin(sums);
  }

  MLA_DEVICE void score_by_scale_block(fragment& scores) const {
    if constexpr (Config::rope > 0) {
      start_rope_scores(scores, false);
      finish(scores);
    }
    MLA_UNROLL
    for (int block = 0; block < ops::scale_count; ++block) {
      fragment part;
      start_scores<latent_type, ops::scale_block>(part, block * ops::scale_block, false);
      finish(part);
      MLA_UNROLL
      for (int i = 0; i < Rows / 2; ++i) {
        const float scale = sum_scale(block, i / 2 % 2) * power_of_two(-ops::score_exponent);
        scores[i] = (block == 0 && Config::rope == 0 ? 0.0F : scores[i]) + (part[i] * scale);
      }
    }
  }

  MLA_DEVICE void start_rope_scores(fragment& scores, bool accumulate) const {
    if constexpr (Config::rope > 0)
      start_scores<typename ops::rope_type, Config::rope>(scores, Config::latent, accumulate);
  }

  /// Starts the products over the `Width` values of a row from `first` on, all of which have type T.
  template <class T, int Width>
  MLA_DEVICE void start_scores(fragment& scores, int first, bool accumulate) const {
    constexpr int per_unit = 16 / element<T>::bits;
    constexpr int steps = Width / step;
    const int first_byte = first * element<latent_type>::bits / 8;
    const auto start_step = [&](const auto& cache, int k) {
      const int column = first + (k * step);
      MLA_UNROLL
      for (int term = 0; term < ops::query_terms; ++term) {
        const int block = (term * group_operands<Config, Rows>::query_blocks) + (column / block_values);
        arch::product<type>(scores, cache,
                            query_ + ((block * operand_block_bytes) + (column % block_values * 2)),
                            accumulate || k > 0 || term > 0);
      }
    };

    if constexpr (per_unit == 1) {
      arch::begin_products();
      MLA_UNROLL
      for (int k = 0; k < steps; ++k) {
        start_step(arch::shared_operand<>::at(tile_) + offset_of(first_byte + (k * span_bytes)), k);
      }
      arch::commit_products();
    } else {
      pipeline<steps, per_unit>(
          [&](int span) {
            return arch::load_matrices(span_address(place_.wave, first_byte + (span * span_bytes)));
          },
          [&](const words& span, int k) { return key_operand<T>(span, k % per_unit, first + (k * step)); },
          start_step);
    }
  }

  MLA_DEVICE void start_output_in_place(fragment (&output)[output_tiles]) const {
    arch::begin_products();
    MLA_UNROLL
    for (int k = 0; k < tile_tokens / step; ++k) {
      MLA_UNROLL
      for (int tile = 0; tile < output_tiles; ++tile) {
        const int offset = (tile * cache_block_bytes) + (k * step * arch::block_row_bytes);
        arch::product<type>(output[tile], arch::shared_operand<true>::at(tile_) + offset,
                            weights_ + (k * step * 2));
      }
    }
    arch::commit_products();
  }

  /// Each warp takes one span of each block, so a block feeds `latent_per_unit` output tiles.
  MLA_DEVICE void start_output_widened(fragment (&output)[output_tiles]) const {
    pipeline<output_tiles * tile_tokens / step, latent_per_unit>(
        [&](int span) {
          const int block = span % cache_tile<Config>::latent_blocks;
          return arch::load_matrices_transposed(
              span_address(span / cache_tile<Config>::latent_blocks, place_.wave * span_bytes) +
              (block * cache_block_bytes));
        },
        [&](const words& span, int i) { return value_operand(span, i % output_tiles, i / output_tiles); },
        [&](const words& values, int i) {
          const int tile = i % output_tiles;
          const int copy = ops::scales_sums ? tile / latent_per_unit : 0;
          arch::product<type>(output[tile], values,
                              weights_ + ((copy * operand_block_bytes) + (i / output_tiles * step * 2)));
        });
  }

  /// Starts `Count` products, `PerSpan` from each span. While one batch runs, the next is widened and the one
  /// after that is loaded.
  template <int Count, int PerSpan, class Load, class Operand, class Start>
  MLA_DEVICE static void pipeline(Load load, Operand operand, Start start) {
    constexpr int spans = ceil_div(Count, PerSpan);
    constexpr int batch_spans = batch / PerSpan;
    words loaded[spans];
    MLA_UNROLL
    for (int span = 0; span < min(batch_spans, spans); ++span) loaded[span] = load(span);
    MLA_UNROLL
    for (int first = 0; first < Count; first += batch) {
      MLA_UNROLL
      for (int i = 0; i < batch_spans; ++i) {
        const int span = ((first + batch) / PerSpan) + i;
        if (span < spans) loaded[span] = load(span);
      }
      words widened[batch];
      MLA_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < Count) {
          widened[i] = operand(loaded[(first + i) / PerSpan], first + i);
          arch::pin(widened[i]);
        }
      }
      arch::begin_products();
      MLA_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < Count) start(widened[i], first + i);
      }
      arch::commit_products();
      arch::wait_for_products<1>();
    }
  }

  /// The i-th operand in a span of keys. A span's words are the upper and the lower tokens of its first
  /// chunk, then of its second.
  template <class T>
  [[nodiscard]] MLA_DEVICE words key_operand(const words& span, int i, int column) const {
    constexpr int chunk_steps = 8 / element<T>::bits;
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w) {
      operand[w] =
          ops::template widen<T>(span[(2 * (i / chunk_steps)) + (w % 2)], (2 * (i % chunk_steps)) + (w / 2));
      if constexpr (ops::scales_values) {
        operand[w] = ops::template rescale<T>(
            operand[w], scales_[column / ops::scale_block][place_.token(w % 2)] * 0x10001U);
      }
    }
    return operand;
  }

  /// The operand of an output tile in a transposed span of the k-th 16 tokens. Its upper and lower rows are
  /// neighbouring columns of the output.
  [[nodiscard]] MLA_DEVICE words value_operand(const words& span, int tile, int k) const {
    constexpr int chunk_tiles = latent_per_unit / 2;
    const int second = tile / chunk_tiles % 2;
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w) {
      operand[w] = ops::template widen<latent_type>(span[(2 * second) + (w / 2)],
                                                    (2 * (tile % chunk_tiles)) + (w % 2));
      if constexpr (ops::scales_values) {
        static_assert(ops::scale_block == 8 * latent_per_unit, "A scale must cover one chunk.");
        const std::uint16_t* scales = scales_[output_chunk(tile / latent_per_unit, second)];
        const int token = (k * step) + (8 * (w / 2)) + (2 * (place_.lane % 4));
        operand[w] = ops::template rescale<latent_type>(
            operand[w], *reinterpret_cast<const std::uint32_t*>(scales + token));
      }
    }
    return operand;
  }

  /// The chunk of a row that this warp takes first or second in a block.
  MLA_DEVICE static int output_chunk(int block, int second) {
    return (block * arch::block_chunks) + (2 * fragment_place{}.wave) + second;
  }

  /// Where a byte of the tile's first row lies.
  MLA_DEVICE static constexpr int offset_of(int byte) {
    return (byte / arch::block_row_bytes * cache_block_bytes) + (byte % arch::block_row_bytes);
  }

  /// This lane's address for the span at `byte` of the k-th 16 tokens.
  [[nodiscard]] MLA_DEVICE arch::shared_address span_address(int k, int byte) const {
    const int chunk = (byte % arch::block_row_bytes / arch::chunk_bytes) + (place_.lane / 16);
    return tile_ + arch::swizzled(place_.lane % 16, chunk) + (k * step * arch::block_row_bytes) +
           (byte / arch::block_row_bytes * cache_block_bytes);
  }

  fragment_place place_;
  arch::shared_address tile_;
  arch::shared_operand<> query_;
  arch::shared_operand<> weights_;
  const tile_notes<Config>& notes_;
  scale_table scales_;
};

}  // namespace mla::detail::hopper
