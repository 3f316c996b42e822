// The two products of a tile, with the cache as the A operand and the query rows on the narrow side:
//
//   scores [64 tokens, rows]  = cache [64 tokens, width] q^T
//   output [latent, rows]    += cache^T [latent, 64 tokens] weights
//
// The matrix units read a 16-bit cache from shared memory. A narrower one passes through registers, where it
// is widened a batch of products ahead. If that also takes a scale it is too slow to do twice, so the widened
// keys are kept in shared memory for the second product.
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
  /// The value that has that row, among the upper or lower ones; and the inverses.
  MLA_DEVICE static constexpr int index(int r, int lower) { return (4 * (r / 2)) + (2 * lower) + (r % 2); }
  MLA_DEVICE static constexpr int row_of(int index) { return (2 * (index / 4)) + (index % 2); }
  MLA_DEVICE static constexpr int is_lower(int index) { return index / 2 % 2; }
};

/// The latent part of a tile, widened, as blocks of [64 tokens, 64].
template <class Config>
struct alignas(1024) widened_tile {
  unsigned char blocks[Config::latent / block_values][cache_block_bytes];
};

/// Where one warpgroup's operands are.
struct operand_addresses {
  arch::shared_address query;  // its first row of a query_operand
  arch::shared_address
      weights;  // blocks of [rows, 64 tokens]: one, or one for each scale that goes into them
  arch::shared_address widened;  // a widened_tile, if the format needs one
};

/// For a warpgroup's `Rows` rows out of the `QueryRows` of the query operand.
template <class Config, int Rows, int QueryRows>
class tile_products {
  using ops = operands<Config>;
  using type = typename ops::type;
  using latent_type = typename ops::latent_type;
  using query = query_operand<Config, QueryRows>;
  using words = vec<std::uint32_t, 4>;
  static constexpr int latent_per_unit = 16 / element<latent_type>::bits;
  static constexpr int span_bytes = 2 * arch::chunk_bytes;  // of 16 tokens: what one load_matrices moves
  static constexpr int batch = 2;                           // products
  static constexpr bool widens_values = latent_per_unit > 1 && !ops::scales_values;

 public:
  static constexpr bool reads_tile_in_place = element<typename ops::rope_type>::bits == 16;
  /// Whether the lower values of an output tile are the columns next to the upper ones.
  static constexpr bool pairs_columns = widens_values;
  static constexpr int output_tiles = Config::latent / 64;
  using fragment = float[Rows / 2];

  MLA_DEVICE tile_products(const cache_tile<Config>& tile, [[maybe_unused]] const tile_notes<Config>& notes,
                           operand_addresses addresses)
      : tile_(arch::address_of(&tile)), addresses_(addresses) {
    if constexpr (ops::scale_count > 0) {
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower) scales_[lower] = notes.scales(place_.token(lower));
    }
  }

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
    if constexpr (widens_values) {
      start_output_widened(output);
    } else {
      start_output_in_place(output, ops::scales_values ? addresses_.widened : tile_);
    }
    arch::wait_for_products<0>();
    MLA_UNROLL
    for (fragment& sums : output) arch::pin(sums);
  }

  /// The column of the output that a thread holds in the upper or lower values of an output tile.
  MLA_DEVICE static int output_column(int tile, int lower) {
    const fragment_place place;
    if constexpr (widens_values) {
      return (tile / 2 * arch::block_row_bytes) + (place.wave * span_bytes) + (tile % 2 * arch::chunk_bytes) +
             (place.lane / 4 * 2) + lower;
    } else {
      constexpr int run = 8 * latent_per_unit;  // see query_part
      const int position = place.token(lower);
      return (64 * tile) + (position / run * run) + (position % 8 * latent_per_unit) + (position % run / 8);
    }
  }

  /// The scale of a token's `block`, where the format's scales go into the sums.
  [[nodiscard]] MLA_DEVICE float sum_scale(int block, int lower) const { return scales_[lower][block]; }

 private:
  /// The words of a span are the upper and the lower tokens of its first chunk, then of its second.
  struct key_span {
    words values;
    words scales;  // of the same, as pairs of bf16, where they go into the values
  };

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
        const float scale =
            sum_scale(block, fragment_place::is_lower(i)) * power_of_two(-ops::score_exponent);
        scores[i] = (block == 0 && Config::rope == 0 ? 0.0F : scores[i]) + (part[i] * scale);
      }
    }
  }

  MLA_DEVICE void start_rope_scores([[maybe_unused]] fragment& scores,
                                    [[maybe_unused]] bool accumulate) const {
    if constexpr (Config::rope > 0) {
      start_scores<typename ops::rope_type, Config::rope>(scores, Config::latent, accumulate);
    }
  }

  /// Starts the products over the `Width` values of a row from `first` on, all of which have type T.
  template <class T, int Width>
  MLA_DEVICE void start_scores(fragment& scores, int first, bool accumulate) const {
    constexpr int per_unit = 16 / element<T>::bits;
    constexpr int steps = Width / step;
    const int first_byte = first * element<latent_type>::bits / 8;
    const auto queries = arch::shared_operand<>::at(addresses_.query);
    const auto start_step = [&](const auto& keys, int k) {
      const int column = first + (k * step);
      MLA_UNROLL
      for (int term = 0; term < ops::query_terms; ++term) {
        const int block = (term * query::term_blocks) + (column / block_values);
        arch::product<type>(scores, keys,
                            queries + ((block * query::block_bytes) + (column % block_values * 2)),
                            accumulate || k > 0 || term > 0);
      }
    };

    if constexpr (per_unit == 1) {
      const auto keys = arch::shared_operand<>::at(tile_);
      arch::begin_products();
      MLA_UNROLL
      for (int k = 0; k < steps; ++k) start_step(keys + offset_of(first_byte + (k * span_bytes)), k);
      arch::commit_products();
    } else {
      pipeline<steps, per_unit>(
          [&](int span) {
            return load_keys(first_byte + (span * span_bytes), first + (span * per_unit * step));
          },
          [&](const key_span& span, int k) { return key_operand<T>(span, k % per_unit, first + (k * step)); },
          start_step);
    }
  }

  MLA_DEVICE void start_output_in_place(fragment (&output)[output_tiles], arch::shared_address tile) const {
    const auto values = arch::shared_operand<true>::at(tile);
    const auto weights = arch::shared_operand<>::at(addresses_.weights);
    arch::begin_products();
    MLA_UNROLL
    for (int k = 0; k < tile_tokens / step; ++k) {
      MLA_UNROLL
      for (int i = 0; i < output_tiles; ++i) {
        arch::product<type>(output[i],
                            values + ((i * cache_block_bytes) + (k * step * arch::block_row_bytes)),
                            weights + (k * step * 2));
      }
    }
    arch::commit_products();
  }

  /// For 8-bit values. Each warp takes one span of each block, and each chunk of that feeds one output tile.
  MLA_DEVICE void start_output_widened(fragment (&output)[output_tiles]) const {
    static_assert(latent_per_unit == 2);
    constexpr int blocks = cache_tile<Config>::latent_blocks;
    const auto weights = arch::shared_operand<>::at(addresses_.weights);
    pipeline<output_tiles * tile_tokens / step, 2>(
        [&](int span) {
          return arch::load_matrices_transposed(span_address(tile_, span / blocks, place_.wave * span_bytes) +
                                                (span % blocks * cache_block_bytes));
        },
        [&](const words& span, int i) { return value_operand(span, i % 2); },
        [&](const words& values, int i) {
          const int tile = i % output_tiles;
          const int copy = ops::scales_sums ? tile / 2 : 0;
          arch::product<type>(
              output[tile], values,
              weights + ((copy * Rows * arch::block_row_bytes) + (i / output_tiles * step * 2)));
        });
  }

  /// Starts `Count` products, `PerSpan` from each span. While one batch runs, the next is widened and the one
  /// after that is loaded.
  template <int Count, int PerSpan, class Load, class Operand, class Start>
  MLA_DEVICE static void pipeline(Load load, Operand operand, Start start) {
    constexpr int spans = ceil_div(Count, PerSpan);
    decltype(load(0)) loaded[spans];
    MLA_UNROLL
    for (int first = 0; first < Count; first += batch) {
      MLA_UNROLL
      for (int span = 0; span < spans; ++span) {
        if (max((span * PerSpan / batch) - 1, 0) == first / batch) loaded[span] = load(span);
      }
      words widened[batch];
      MLA_UNROLL
      for (int i = first; i < min(first + batch, Count); ++i) {
        widened[i - first] = operand(loaded[i / PerSpan], i);
        arch::pin(widened[i - first]);
      }
      arch::begin_products();
      MLA_UNROLL
      for (int i = first; i < min(first + batch, Count); ++i) start(widened[i - first], i);
      arch::commit_products();
      arch::wait_for_products<1>();
    }
  }

  /// The span of this warp's tokens that starts at `byte` of a row, which is value number `column`.
  [[nodiscard]] MLA_DEVICE key_span load_keys(int byte, [[maybe_unused]] int column) const {
    const arch::shared_address own =
        column < Config::latent
            ? span_address(tile_, place_.wave, byte)
            : tile_ + cache_tile<Config>::rope_offset(
                          (16 * place_.wave) + (place_.lane % 16),
                          ((byte - ops::latent_bytes) / arch::chunk_bytes) + (place_.lane / 16));
    key_span span{.values = arch::load_matrices(own), .scales = {}};
    if constexpr (ops::scales_values) {
      static_assert(ops::scale_block == 8 * latent_per_unit, "A scale must cover one chunk.");
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int block = min((column / ops::scale_block) + (i / 2), ops::scale_count - 1);
        span.scales[i] = to_bf16(scales_[i % 2][block]).bits * 0x10001U;
      }
    }
    return span;
  }

  /// The i-th operand in a span of keys.
  template <class T>
  [[nodiscard]] MLA_DEVICE words key_operand(const key_span& span, int i, [[maybe_unused]] int column) const {
    constexpr int chunk_steps = 8 / element<T>::bits;
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w) {
      const int source = (2 * (i / chunk_steps)) + (w % 2);
      operand[w] = ops::template widen<T>(span.values[source], (2 * (i % chunk_steps)) + (w / 2));
      if constexpr (ops::scales_values)
        operand[w] = ops::template rescale<T>(operand[w], span.scales[source]);
    }
    if constexpr (ops::scales_values) {
      if (column < Config::latent)
        arch::store_matrices(span_address(addresses_.widened, place_.wave, column * 2), operand);
    }
    return operand;
  }

  /// The operand in the first or second chunk of a transposed span. Its upper and lower rows are neighbouring
  /// columns of the output.
  MLA_DEVICE static words value_operand(const words& span, int second) {
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w)
      operand[w] = ops::template widen<latent_type>(span[(2 * second) + (w / 2)], w % 2);
    return operand;
  }

  /// Where a byte of a tile's first row lies.
  MLA_DEVICE static constexpr int offset_of(int byte) {
    return (byte / arch::block_row_bytes * cache_block_bytes) + (byte % arch::block_row_bytes);
  }

  /// This lane's address for the span at `byte` of the k-th 16 tokens.
  [[nodiscard]] MLA_DEVICE arch::shared_address span_address(arch::shared_address tile, int k,
                                                             int byte) const {
    const int chunk = (byte % arch::block_row_bytes / arch::chunk_bytes) + (place_.lane / 16);
    return tile + arch::swizzled(place_.lane % 16, chunk) + (k * step * arch::block_row_bytes) +
           (byte / arch::block_row_bytes * cache_block_bytes);
  }

  fragment_place place_;
  arch::shared_address tile_;
  operand_addresses addresses_;
  const typename ops::scale_type* scales_[2] = {};  // of the upper and the lower token
};

}  // namespace mla::detail::hopper
