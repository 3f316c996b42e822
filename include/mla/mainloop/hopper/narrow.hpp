// The math warps for few query rows: two warpgroups, of which one's products fill the other's softmax.
// They also serve 64 rows of the formats that wide.hpp has no room for.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/hopper/narrow_products.hpp"
#include "mla/mainloop/hopper/pipeline.hpp"
#include "mla/mainloop/hopper/query.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

template <class Config, int Rows>
struct narrow_storage {
  using ops = operands<Config>;
  /// Up to 32 rows, the groups take the tiles in turn and join at the end. Above, each takes half of the
  /// rows.
  static constexpr bool alternate = Rows <= 32;
  static constexpr int group_rows = alternate ? Rows : Rows / 2;
  static constexpr int staged_rows = 16;

  struct while_attending {
    query_operand<Config, Rows> query;
    alignas(1024) unsigned char weights[2][ops::scales_sums ? ops::scale_count : 1]
                                       [group_rows * arch::block_row_bytes];
    only_if<ops::scales_values, widened_tile<Config>[2]> widened;
  };
  union {
    while_attending operands;
    float staged_output[2][staged_rows][Config::latent];
  };
  vec<float, 4> by_wave[2][group_rows];  // each warp's maximum or sum of a row
  float row_max[2][group_rows];
  int visible[Rows];  // see visible_tokens()
  arch::mbarrier both;

  MLA_DEVICE void prepare() { both.init(2 * arch::warpgroup_size); }
};

template <class Config, class Storage, int TileRows>
class narrow_math {
  using ops = operands<Config>;
  using memory = narrow_storage<Config, TileRows>;
  static constexpr bool alternate = memory::alternate;
  static constexpr int group_rows = memory::group_rows;
  static constexpr int own_rows = group_rows / 4;
  using products = tile_products<Config, group_rows, TileRows>;
  using fragment = typename products::fragment;

 public:
  MLA_DEVICE explicit narrow_math(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const logit_scale<Config> to_logit(args, power_of_two(ops::score_unit_exponent));
    output_scale_ = scale_or_one(args.cache.scale) * power_of_two(-ops::output_exponent);
    constexpr int row_lanes = 2 * arch::warpgroup_size / TileRows;
    stage_query_row<false, row_lanes>(shared_.math.operands.query, args, piece,
                                      arch::thread_index() / row_lanes);
    if (const int row = arch::thread_index(); row < TileRows)
      shared_.math.visible[row] = visible_tokens(args, piece, row);
    const int end = arch::uniform(piece.end);
    reset();
    arch::publish_to_products();
    sync_groups();

    const int seen_by_all = arch::uniform(shared_.math.visible[first_row()]);
    bool mine = !alternate || group_ == 0;
    MLA_NO_UNROLL
    for (int first = arch::uniform(piece.begin); first < end;
         first += tile_tokens, ring_.advance(), mine ^= alternate) {
      if (!mine) continue;
      tile_notes<Config>& notes = shared_.notes[ring_.slot];
      notes.filled[0].wait(ring_.lap);
      if constexpr (products::reads_tile_in_place) arch::publish_to_products();

      if constexpr (ops::scales_values) sync();  // every warp is done with the widened tile
      const products tile(shared_.tiles[ring_.slot], notes, addresses());

      const vec<float, 2> masks{notes.mask[place_.token(0)], notes.mask[place_.token(1)]};
      fragment scores;
      tile.score(scores);
      MLA_UNROLL
      for (int i = 0; i < group_rows / 2; ++i)
        scores[i] = to_logit(scores[i], masks[fragment_place::is_lower(i)]);
      if constexpr (ops::scales_values) notes.drained.arrive();
      if (min(first + tile_tokens, end) > seen_by_all) mask_future(first, scores);
      raise_maximum(scores);
      share_weights(tile, scores);
      tile.accumulate(output_);
      if constexpr (!ops::scales_values) notes.drained.arrive();
    }
  }

  /// The output goes through shared memory, 16 rows of each group at a time, so that half a warp hands out
  /// one row.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    const int rows = arch::uniform(piece.rows);
    share_sums();
    sync_groups();
    MLA_NO_UNROLL
    for (int first = 0; first < min(rows, group_rows); first += memory::staged_rows) {
      stage_output(first);
      sync_groups();
      const int row = first + (arch::thread_index() / 16);
      if constexpr (alternate) {
        if (row < rows) hand_out<2>(row, 0, visit);
      } else {
        MLA_NO_UNROLL
        for (int group = 0; group < 2 && row + (group * group_rows) < rows; ++group)
          hand_out<1>(row, group, visit);
      }
      sync_groups();
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int first_row() const { return alternate ? 0 : group_ * group_rows; }
  MLA_DEVICE void sync() const { arch::sync_threads<arch::warpgroup_size>(1 + group_); }
  /// On an mbarrier, because compute-sanitizer's racecheck loses track of a named barrier here.
  MLA_DEVICE void sync_groups() {
    shared_.math.both.arrive();
    shared_.math.both.wait(syncs_);
    syncs_ ^= 1;
  }

  [[nodiscard]] MLA_DEVICE operand_addresses addresses() const {
    auto& operands = shared_.math.operands;
    return {.query = arch::address_of(&operands.query) + (first_row() * arch::block_row_bytes),
            .weights = arch::address_of(operands.weights[group_]),
            .widened = arch::address_of(&operands.widened) +
                       (group_ * static_cast<int>(sizeof(widened_tile<Config>)))};
  }

  MLA_DEVICE void reset() {
    MLA_UNROLL
    for (softmax_row& row : softmax_) row = {};
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (float& sum : sums) sum = 0.0F;
    }
  }

  MLA_DEVICE void mask_future(int first, fragment& logits) const {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      const int visible = shared_.math.visible[first_row() + place_.row(r)];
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
      shared_.math.by_wave[group_][place_.row(place_.lane / lanes_per_row)][place_.wave] = values[0];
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
      const vec<float, 4> waves = shared_.math.by_wave[group_][place_.row(r)];
      factors[r] =
          softmax_[r].raise(arch::fmax(arch::fmax(waves[0], waves[1]), arch::fmax(waves[2], waves[3])));
      raised |= factors[r] != 1.0F;
    }
    if (!arch::any(raised)) return;
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (int i = 0; i < group_rows / 2; ++i) sums[i] *= factors[fragment_place::row_of(i)];
    }
  }

  /// Stores the tile's probabilities as [rows, tokens]: once, or once for each scale that goes into them.
  MLA_DEVICE void share_weights([[maybe_unused]] const products& tile, fragment& logits) {
    MLA_UNROLL
    for (int i = 0; i < group_rows / 2; ++i) logits[i] = softmax_[fragment_place::row_of(i)].add(logits[i]);

    const int offset =
        arch::swizzled((place_.lane / 16 * 8) + (place_.lane % 8), (2 * place_.wave) + (place_.lane / 8 % 2));
    MLA_UNROLL
    for (int copy = 0; copy < (ops::scales_sums ? ops::scale_count : 1); ++copy) {
      MLA_UNROLL
      for (int first = 0; first < group_rows; first += 16) {
        vec<std::uint32_t, 4> words;
        MLA_UNROLL
        for (int w = 0; w < 4; ++w) {
          float scale = power_of_two(ops::weight_exponent);
          if constexpr (ops::scales_sums) scale *= tile.sum_scale(copy, w % 2);
          const int i = (first / 2) + (2 * w);
          words[w] = arch::pack<typename ops::type>(logits[i] * scale, logits[i + 1] * scale);
        }
        arch::store_matrices_transposed(arch::address_of(shared_.math.operands.weights[group_][copy]) +
                                            offset + (first * arch::block_row_bytes),
                                        words);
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
      if (place_.wave == 0 && place_.lane < 4) shared_.math.row_max[group_][place_.row(r)] = softmax_[r].max;
    }
    join_in_wave(sums, [](float a, float b) { return a + b; });
  }

  /// Rows are permuted differently, so that the four that a warp stores at once fall into different banks.
  [[nodiscard]] MLA_DEVICE float& staged(int group, int row, int column) const {
    return shared_.math.staged_output[group][row][column ^ (row / 2 % 4 * 8)];
  }

  /// The group's rows from `first` on.
  MLA_DEVICE void stage_output(int first) const {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      if (group_rows > memory::staged_rows && r / 4 * 16 != first) continue;
      MLA_UNROLL
      for (int tile = 0; tile < products::output_tiles; ++tile) {
        const vec<float, 2> pair{output_[tile][fragment_place::index(r, 0)],
                                 output_[tile][fragment_place::index(r, 1)]};
        float& upper = staged(group_, place_.row(r % 4), products::output_column(tile, 0));
        if constexpr (products::pairs_columns) {
          reinterpret_cast<vec<float, 2>&>(upper) = pair;
        } else {
          upper = pair[0];
          staged(group_, place_.row(r % 4), products::output_column(tile, 1)) = pair[1];
        }
      }
    }
  }

  /// Joins a staged row of `Groups` groups, from `group` on.
  template <int Groups, class Visit>
  MLA_DEVICE void hand_out(int row, int group, Visit& visit) const {
    softmax_row total;
    MLA_UNROLL
    for (int g = 0; g < Groups; ++g) total.max = arch::fmax(total.max, shared_.math.row_max[group + g][row]);
    float factors[Groups];
    MLA_UNROLL
    for (int g = 0; g < Groups; ++g) {
      const vec<float, 4> sums = shared_.math.by_wave[group + g][row];
      factors[g] = arch::exp2(shared_.math.row_max[group + g][row] - total.max);
      total.sum += factors[g] * ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    vec<float, 4> quads[Config::latent / 64] = {};
    MLA_UNROLL
    for (int i = 0; i < Groups * Config::latent / 64; ++i) {
      const int column = (i / Groups * 64) + (place_.lane % 16 * 4);
      const auto part = *reinterpret_cast<const vec<float, 4>*>(
          &staged(group + (i % Groups), row % memory::staged_rows, column));
      const float factor = factors[i % Groups] * total.normaliser() * output_scale_;
      MLA_UNROLL
      for (int j = 0; j < 4; ++j) quads[i / Groups][j] += factor * part[j];
    }
    const auto visit_quad = visit((group * group_rows) + row, total.lse());
    MLA_UNROLL
    for (int i = 0; i < Config::latent / 64; ++i) visit_quad((i * 64) + (place_.lane % 16 * 4), quads[i]);
  }

  Storage& shared_;
  int group_ = arch::wave_index() / 4;
  fragment_place place_;
  ring_position<Storage::stages> ring_;

  int syncs_ = 0;  // their parity
  float output_scale_ = 1.0F;
  softmax_row softmax_[own_rows];
  fragment output_[products::output_tiles];
};

template <class Config, int Rows>
struct narrow_jobs {
  static constexpr int rows = Rows;
  static constexpr int waves = 12;
  using tile = cache_tile<Config>;
  using storage = narrow_storage<Config, Rows>;
  static constexpr int reserved_bytes = Rows == 16 ? 3072 : 1024;
  static constexpr int arrivals = (storage::alternate ? 1 : 2) * arch::warpgroup_size;
  static constexpr int launch_threads = Rows == 16 ? 512 : 384;
  static constexpr int loader_registers = Rows == 16 ? 80 : 72;
  static constexpr loop_costs costs{.granule_log2 = 4,
                                    .piece = row_layout<Config>::bytes > 1000 && rows == 16 ? 96 : 160,
                                    .cut = 4 * rows,
                                    .least_share = rows == 64 ? 128 : 64};

  template <class Storage, class Body>
  MLA_DEVICE static void run(Storage& shared, int /*wave*/, const piece* first, Body& body) {
    arch::grow_registers<Rows == 16 ? 152 : 216>();
    follow<narrow_math<Config, Storage, Rows>>(shared, first, body);
  }
};

template <class Config, int Rows>
inline constexpr bool has_narrow_loop = fitting_stages<Config, narrow_jobs<Config, Rows>> >= 2;

template <class Config, int Rows>
using narrow_loop = pipeline<Config, narrow_jobs<Config, Rows>>;

}  // namespace mla::detail::hopper
