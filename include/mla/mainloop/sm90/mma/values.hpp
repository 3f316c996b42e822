// One warp's part of the mma loop's second product: an eighth of the output's columns, for all the rows.
#pragma once

#include <cstdint>

#include "mla/mainloop/sm90/mma/storage.hpp"

namespace mla::detail::sm90::mma {

template <class Config, int Rows>
class output_fold;

/// Of a chunk of the cache, transposed, lane (g, t) loads 16-bit unit g of two tokens. Value i of that unit
/// goes to the chunk's i-th product, so the lane ends with the sums of units 2t and 2t + 1: neighbouring
/// columns. A bf16 tail is the last warp's columns, and there a product is a chunk.
template <class Config, int Rows>
class output_columns {
  using ops = operands<Config>;
  using type = typename ops::type;
  using latent_type = typename ops::latent_type;
  using exchange = score_exchange<Config, Rows>;
  using scales = block_scales<Config>;
  static constexpr int bands = exchange::bands;
  static constexpr int per_unit = 16 / element<latent_type>::bits;
  /// Values in a unit of what is loaded, which is one if they are widened already.
  static constexpr int per_load = scales::value_source::widened ? 1 : per_unit;
  static constexpr int columns = ops::value_width / role_waves;
  static constexpr int chunk_columns = 8 * per_unit;
  static constexpr int chunks = columns / chunk_columns;
  static constexpr int half_steps = half_tokens / step;
  using half_weights = arch::mma_a[bands][half_steps];

 public:
  MLA_DEVICE void clear() {
    place_.lane = arch::fresh_lane();
    MLA_UNROLL
    for (int i = 0; i < bands * chunks * per_unit; ++i) sums(i) = {};
  }

  MLA_DEVICE void rescale(const exchange& shared) {
    vec<float, 2> factors[bands];
    bool raised = false;
    MLA_UNROLL
    for (int band = 0; band < bands; ++band) {
      factors[band] = shared.factors[band][place_.g()];
      raised |= factors[band][0] != 1.0F || factors[band][1] != 1.0F;
    }
    if (!arch::any(raised)) return;
    MLA_UNROLL
    for (int i = 0; i < bands * chunks * per_unit * 4; ++i)
      sums(i / 4)[i % 4] *= factors[i / 4 / (chunks * per_unit)][lane_place::is_lower(i)];
  }

  MLA_DEVICE void accumulate(const exchange& shared, const cache_tile<Config>& tile, int half) {
    if constexpr (ops::has_tail) {
      if (has_tail()) return accumulate_tail(shared, tile, half);
    }
    const int copy = scales::copy_for(place_.wave * columns);
    half_weights weights;
    MLA_UNROLL
    for (int i = 0; i < bands * half_steps; ++i) {
      weights[i / half_steps][i % half_steps] = shared.weights[copy][i / half_steps][fragment_index(
          (half * half_steps) + (i % half_steps), place_.lane)];
    }
    const arch::shared_address values =
        own_values(shared, tile) + (half * half_tokens * arch::block_row_bytes);
    [[maybe_unused]] vec<std::uint32_t, 4> factors;
    MLA_UNROLL
    for (int chunk = 0; chunk < chunks * per_unit / per_load; ++chunk) {
      const vec<std::uint32_t, 4> words = arch::ldmatrix_trans(cache_tile<Config>::next_chunk(values, chunk));
      if constexpr (scales::value_source::factored) {
        if (chunk * chunk_columns % ops::scale_block == 0)
          factors = shared.source.factors[block_of(chunk)][half][place_.t()];
      }
      MLA_UNROLL
      for (int i = 0; i < half_steps * per_load; ++i) {
        const int k = i / per_load;
        arch::mma_b operand{widen(words[2 * k], i % per_load), widen(words[(2 * k) + 1], i % per_load)};
        if constexpr (scales::value_source::factored) {
          operand = {arch::multiply_bf16(operand[0], factors[2 * k]),
                     arch::multiply_bf16(operand[1], factors[(2 * k) + 1])};
        }
        MLA_UNROLL
        for (int band = 0; band < bands; ++band)
          arch::mma<type>(sums((band * chunks * per_unit) + (chunk * per_load) + (i % per_load)),
                          weights[band][k], operand);
      }
    }
  }

  /// After the last tile.
  MLA_DEVICE void take(const row_totals<Rows>& shared) {
    place_ = {{arch::fresh_lane()}};
    if constexpr (ops::has_tail) {
      if (has_tail()) gather_tail_quads();
    }
    MLA_UNROLL
    for (int band = 0; band < bands; ++band) {
      normalisers_[band] = shared.normalisers[band][place_.g()];
      lse_[band] = shared.lse[band][place_.g()];
    }
  }

  /// Calls visit(row, lse)(column, values) for the rows below `rows`.
  template <class Visit>
  MLA_DEVICE void hand_out(int rows, Visit& visit) {
    MLA_UNROLL
    for (int band = 0; band < bands; ++band) {
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        const int row = (band * band_rows) + (8 * lower) + place_.g();
        const auto visit_quad = visit(min(row, rows - 1), lse_[band][lower]);
        MLA_UNROLL
        for (int j = 0; j < columns / 16; ++j) {
          const vec<float, 4> values = scaled(quad(band, j, lower), normalisers_[band][lower]);
          if (row < rows) visit_quad(quad_column(j), values);
        }
      }
    }
  }

 private:
  friend class output_fold<Config, Rows>;

  MLA_DEVICE arch::mma_accumulator& sums(int i) {
    return sums_[i / (chunks * per_unit)][i / per_unit % chunks][i % per_unit];
  }

  [[nodiscard]] MLA_DEVICE arch::shared_address own_values(const exchange& shared,
                                                           const cache_tile<Config>& tile) const {
    const int offset =
        cache_tile<Config>::latent_offset(place_.lane, place_.wave * chunks * per_unit / per_load);
    return shared.source.values(tile) + offset;
  }

  /// The scale block of this lane's unit of a chunk.
  [[nodiscard]] MLA_DEVICE int block_of(int chunk) const {
    const int in_chunk = chunk_columns > ops::scale_block ? place_.g() * per_unit / ops::scale_block : 0;
    return (place_.wave * (columns / ops::scale_block)) + (chunk * chunk_columns / ops::scale_block) +
           in_chunk;
  }

  [[nodiscard]] MLA_DEVICE bool has_tail() const { return ops::has_tail && place_.wave == role_waves - 1; }

  /// A step at a time, two chunks to a load. Unrolled, all the loads would come first and spill.
  MLA_DEVICE void accumulate_tail(const exchange& shared, const cache_tile<Config>& tile, int half) {
    static_assert(ops::tail_width == columns && per_unit == 2);
    const int lane = arch::fresh_lane();
    MLA_NO_UNROLL
    for (int k = half * half_steps; k < (half + 1) * half_steps; ++k) {
      const arch::shared_address row = arch::address_of(&tile) + (k * step * arch::block_row_bytes) +
                                       cache_tile<Config>::latent_offset(lane % step, lane / step);
      arch::mma_a weights[bands];
      MLA_UNROLL
      for (int band = 0; band < bands; ++band)
        weights[band] = shared.weights[0][band][fragment_index(k, lane)];
      MLA_UNROLL
      for (int j = 0; j < chunks; ++j) {
        const vec<std::uint32_t, 4> words = arch::ldmatrix_trans(
            cache_tile<Config>::next_chunk(row, (ops::coded_bytes / arch::chunk_bytes) + (2 * j)));
        MLA_UNROLL
        for (int i = 0; i < 2 * bands; ++i) {
          arch::mma<type>(sums_[i / 2][j][i % 2], weights[i / 2],
                          {words[2 * (i % 2)], words[(2 * (i % 2)) + 1]});
        }
      }
    }
  }

  /// Gives the tail's sums the unit of the others, and puts them where quad() takes them from.
  MLA_DEVICE void gather_tail_quads() {
    MLA_UNROLL
    for (int i = 0; i < bands * chunks * 2; ++i) {
      auto& sixteen = sums_[i / 2 / chunks][i / 2 % chunks];
      const int first = 2 * (i % 2);  // of the upper or the lower row
      const vec<float, 4> values =
          swap_to_quad({sixteen[0][first], sixteen[0][first + 1]}, {sixteen[1][first], sixteen[1][first + 1]},
                       place_.lane % 2 != 0);
      MLA_UNROLL
      for (int j = 0; j < 4; ++j)
        sixteen[j % 2][first + (j / 2)] = values[j] * power_of_two(exponents<Config>::value);
    }
  }

  MLA_DEVICE static std::uint32_t widen(std::uint32_t word, [[maybe_unused]] int i) {
    if constexpr (per_load == 1) {
      return word;
    } else {
      return ops::template widen<latent_type>(word, i);
    }
  }

  /// The lane's j-th four columns of the upper or lower row.
  [[nodiscard]] MLA_DEVICE vec<float, 4> quad(int band, int j, int lower) const {
    vec<float, 4> values;
    if constexpr (per_unit == 1) {
      const auto pair = [&](int chunk) {
        return vec<float, 2>{sums_[band][chunk][0][2 * lower], sums_[band][chunk][0][(2 * lower) + 1]};
      };
      values = swap_to_quad(pair(2 * j), pair((2 * j) + 1), place_.lane % 2 != 0);
    } else {
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int value = (j % (per_unit / 2) * 4) + i;  // of the lane's two units
        values[i] = sums_[band][j / (per_unit / 2)][value % per_unit][(2 * lower) + (value / per_unit)];
      }
    }
    return values;
  }

  [[nodiscard]] MLA_DEVICE int quad_column(int j) const {
    if (per_unit == 1 || has_tail()) return (place_.wave * columns) + (16 * j) + quad_in_sixteen(place_.lane);
    constexpr int chunk_quads = ceil_div(per_unit, 2);
    return (place_.wave * columns) + (j / chunk_quads * chunk_columns) + (place_.t() * per_unit / 2 * 4) +
           (j % chunk_quads * 4);
  }

  lane_place place_;
  arch::mma_accumulator sums_[bands][chunks][per_unit];
  vec<float, 2> normalisers_[bands];  // of the upper and the lower row
  vec<float, 2> lse_[bands];
};

}  // namespace mla::detail::sm90::mma
