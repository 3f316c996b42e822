// A warpgroup that attends `Rows` query rows to the tiles in the ring.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/hopper/products.hpp"
#include "mla/mainloop/hopper/query.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

/// What the warps of a math warpgroup tell one another.
template <class Config, int Rows>
struct group_exchange {
  using ops = operands<Config>;
  vec<float, 4> by_wave[Rows];  // each warp's maximum or sum of a row
  float row_max[Rows];
  /// The scales as bf16. A warp may be a tile ahead of another, hence two copies.
  only_if<ops::scales_values, std::uint16_t[2][max(ops::scale_count, 1)][tile_tokens]> scales;
};

template <class Config, int Rows>
struct wide_storage {
  group_operands<Config, Rows> operands[2];
  group_exchange<Config, Rows> exchange[2];
};

template <class Config, class Storage, int Rows>
class wide_math {
  using ops = operands<Config>;
  using products = tile_products<Config, Rows>;
  using fragment = typename products::fragment;
  static constexpr int own_rows = Rows / 4;

 public:
  static constexpr int arrivals = 8;  // at a slice's `drained`

  MLA_DEVICE explicit wide_math(Storage& shared)
      : shared_(shared), operands_(shared.math.operands[group_]), exchange_(shared.math.exchange[group_]) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const logit_scale<Config> to_logit(args, power_of_two(ops::score_unit_exponent));

    const int seen_by_all = arch::uniform(visible_tokens(args, piece, first_row()));
    const int end = arch::uniform(piece.end);
    stage_query<Rows>(operands_.query, args, piece, first_row());
    reset();
    arch::publish_to_products();
    sync();

    MLA_NO_UNROLL
    for (int first = arch::uniform(piece.begin); first < end; first += tile_tokens) {
      tile_notes<Config>& notes = shared_.notes[ring_.slot];
      notes.filled[place_.lane % tile_slices].wait(ring_.lap);
      arch::sync_wave();
      if constexpr (products::reads_tile_in_place) arch::publish_to_products();
      const products tile(shared_.tiles[ring_.slot], notes, operands_, unpack_scales(notes));

      fragment scores;
      tile.score(scores);
      MLA_UNROLL
      for (int i = 0; i < Rows / 2; ++i) scores[i] = to_logit(scores[i], notes.mask[place_.token(i / 2 % 2)]);
      if (min(first + tile_tokens, end) > seen_by_all) mask_future(args, piece, first, scores);
      raise_maximum(scores);
      share_weights(tile, scores);
      tile.accumulate(output_);

      arch::sync_wave();
      if (place_.lane < tile_slices) notes.drained[place_.lane].arrive();
      ring_.advance();
    }
  }

  /// The output is transposed through shared memory, half of the rows at a time, so that a warp hands out
  /// neighbouring columns of one row.
  template <class Visit>
  MLA_DEVICE void for_each_output(const decode_args<Config>& args, const piece& piece, Visit visit) {
    const float scale = scale_or_one(args.cache.scale) * power_of_two(-ops::output_exponent);
    constexpr int row_quads = Config::latent / 4;
    share_sums();
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = half * Rows / 2;
      if (half > 0 && first_row() + first >= arch::uniform(piece.rows)) break;
      stage_output(half);
      sync();
      const int thread = arch::thread_index() % arch::warpgroup_size;
      const int column = thread % row_quads * 4;
      const int rows = min(Rows / 2, piece.rows - first_row() - first);
#pragma unroll 2
      for (int row = thread / row_quads; row < rows; row += arch::warpgroup_size / row_quads) {
        const vec<float, 4> sums = exchange_.by_wave[first + row];
        const softmax_row total{exchange_.row_max[first + row], (sums[0] + sums[1]) + (sums[2] + sums[3])};
        const auto values = *reinterpret_cast<const vec<float, 4>*>(&staged(row, column));
        visit(first_row() + first + row, total.lse())(column, scaled(values, total.normaliser() * scale));
      }
      sync();
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int first_row() const { return group_ * Rows; }
  MLA_DEVICE void sync() const { arch::sync_threads<arch::warpgroup_size>(1 + group_); }

  MLA_DEVICE void reset() {
    MLA_UNROLL
    for (softmax_row& row : softmax_) row = {};
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (float& sum : sums) sum = 0.0F;
    }
  }

  /// Each warp turns the scales of its own 16 tokens into bf16. It needs no others until after a barrier.
  MLA_DEVICE typename products::scale_table unpack_scales([[maybe_unused]] const tile_notes<Config>& notes) {
    if constexpr (ops::scales_values) {
      scale_copy_ ^= 1;
      auto& table = exchange_.scales[scale_copy_];
      const int token = (16 * place_.wave) + (place_.lane % 16);
      const auto* stored = notes.scales(token);
      MLA_UNROLL
      for (int pair = 0; pair < ops::scale_count; pair += 2) {
        const int block = pair + (place_.lane / 16);
        if (block < ops::scale_count) table[block][token] = to_bf16(stored[block]).bits;
      }
      arch::sync_wave();
      return table;
    } else {
      return nullptr;
    }
  }

  MLA_DEVICE void mask_future(const decode_args<Config>& args, const piece& piece, int first,
                              fragment& logits) const {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      const int visible = visible_tokens(args, piece, first_row() + place_.row(r));
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        // Added, so that the NaN of a corrupt entry stays.
        if (first + place_.token(lower) >= visible) logits[fragment_place::index(r, lower)] += -infinity;
      }
    }
  }

  /// Joins each row's values over the warp, and leaves the result in the warp's column of `by_wave`. At each
  /// step a lane gives half of its rows away, so few shuffles serve all the rows.
  template <class Join>
  MLA_DEVICE void join_in_wave(float (&values)[own_rows], Join join) {
    MLA_UNROLL
    for (int mask = 16; mask >= 4; mask /= 2) {
      const int kept = own_rows * mask / 32;
      const bool upper = (place_.lane & mask) != 0;
      if (kept == 0) values[0] = join(values[0], arch::shuffle_xor(values[0], mask));
      MLA_UNROLL
      for (int r = 0; r < kept; ++r) {
        const float given = upper ? values[r] : values[r + kept];
        values[r] = join(upper ? values[r + kept] : values[r], arch::shuffle_xor(given, mask));
      }
    }
    constexpr int lanes_per_row = arch::wave_size / own_rows;
    if (place_.lane % lanes_per_row < 4)
      exchange_.by_wave[place_.row(place_.lane / lanes_per_row)][place_.wave] = values[0];
  }

  MLA_DEVICE void raise_maximum(const fragment& logits) {
    float largest[own_rows];
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      largest[r] = arch::fmax(logits[fragment_place::index(r, 0)], logits[fragment_place::index(r, 1)]);
    }
    join_in_wave(largest, [](float a, float b) { return arch::fmax(a, b); });
    sync();

    float factors[own_rows];
    bool raised = false;
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      const vec<float, 4> waves = exchange_.by_wave[place_.row(r)];
      factors[r] =
          softmax_[r].raise(arch::fmax(arch::fmax(waves[0], waves[1]), arch::fmax(waves[2], waves[3])));
      raised |= factors[r] != 1.0F;
    }
    if (!arch::any(raised)) return;
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (int i = 0; i < Rows / 2; ++i) sums[i] *= factors[(2 * (i / 4)) + (i % 2)];
    }
  }

  /// Stores the tile's probabilities as [rows, tokens]: once, or once for each scale that goes into them.
  MLA_DEVICE void share_weights([[maybe_unused]] const products& tile, fragment& logits) {
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i) logits[i] = softmax_[(2 * (i / 4)) + (i % 2)].add(logits[i]);

    const int offset =
        arch::swizzled((place_.lane / 16 * 8) + (place_.lane % 8), (2 * place_.wave) + (place_.lane / 8 % 2));
    MLA_UNROLL
    for (int copy = 0; copy < (ops::scales_sums ? ops::scale_count : 1); ++copy) {
      MLA_UNROLL
      for (int first = 0; first < Rows; first += 16) {
        vec<std::uint32_t, 4> words;
        MLA_UNROLL
        for (int w = 0; w < 4; ++w) {
          float scale = power_of_two(ops::weight_exponent);
          if constexpr (ops::scales_sums) scale *= tile.sum_scale(copy, w % 2);
          const int i = (first / 2) + (2 * w);
          words[w] = arch::pack<typename ops::type>(logits[i] * scale, logits[i + 1] * scale);
        }
        arch::store_matrices_transposed(
            arch::address_of(operands_.weights[copy]) + offset + (first * arch::block_row_bytes), words);
      }
    }
    arch::publish_to_products();
    sync();
  }

  MLA_DEVICE void share_sums() {
    float sums[own_rows];
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      sums[r] = softmax_[r].sum;
      if (place_.wave == 0 && place_.lane < 4) exchange_.row_max[place_.row(r)] = softmax_[r].max;
    }
    join_in_wave(sums, [](float a, float b) { return a + b; });
  }

  /// Rows are permuted differently, so that the four that a warp stores at once fall into different banks.
  MLA_DEVICE float& staged(int row, int column) const {
    return operands_.staged_output[row][column ^ (row / 2 % 4 * 8)];
  }

  MLA_DEVICE void stage_output(int half) const {
    MLA_UNROLL
    for (int tile = 0; tile < products::output_tiles; ++tile) {
      MLA_UNROLL
      for (int r = 0; r < own_rows / 2; ++r) {
        MLA_UNROLL
        for (int lower = 0; lower < 2; ++lower) {
          staged(place_.row(r), products::output_column(tile, lower)) =
              output_[tile][fragment_place::index((half * own_rows / 2) + r, lower)];
        }
      }
    }
  }

  int group_ = arch::uniform(arch::thread_index() / arch::warpgroup_size);
  Storage& shared_;
  group_operands<Config, Rows>& operands_;
  group_exchange<Config, Rows>& exchange_;
  fragment_place place_;
  ring_position<Storage::stages> ring_;
  int scale_copy_ = 0;

  softmax_row softmax_[own_rows];
  fragment output_[products::output_tiles];
};

}  // namespace mla::detail::hopper
