// The loop for 32 or 64 query rows over an 8-bit cache, with the tokens on the tall side of the products.
//
// Two warpgroups score the tiles in turn, and each accumulates half of the output's columns over all tiles:
//
//   group 0   score 0   weigh 0   accumulate 0   score 2   accumulate 1   weigh 2   accumulate 2
//   group 1   score 1             accumulate 0   weigh 1   accumulate 1   score 3   accumulate 2
//
// So one group's products fill the other's softmax, and one buffer of weights is enough.
//
// Every branch here is taken by whole warps, and the compiler can tell. One that splits a warp can make it
// give up the uniform registers for the whole loop, which then spills.
#pragma once

#include <cstdint>

#include "mla/mainloop/hopper/pipeline.hpp"
#include "mla/mainloop/hopper/tall_products.hpp"
#include "mla/mainloop/hopper/tall_softmax.hpp"

namespace mla::detail::hopper {

/// What the warps exchange in the place of the weights, while those are not needed.
template <int Rows>
struct tall_scratch {
  values_by_wave<Rows> by_wave;
  row_values<Rows> normaliser;
  row_values<Rows> lse;
  int query_exponents[tall_waves];
};

/// It lies after the tiles, which aligns it. Saying so would pad it, and cost fp8 at 64 rows its fourth
/// stage.
template <class Config, int Rows>
struct tall_storage {
  tall_operands<Config, Rows> operands;
  tall_softmax_storage<Rows> softmax;
  std::uint8_t more_visible[Rows];  // than to the first row
  int moved;                        // whether the posted tile moved the offsets
  arch::mbarrier posted;            // a tile's weights
  arch::mbarrier both;

  MLA_DEVICE void prepare() {
    posted.init(arch::warpgroup_size);
    both.init(2 * arch::warpgroup_size);
  }
};

template <class Config, class Storage, int Rows>
class tall_math {
  using products = tall_products<Config, Rows>;
  using softmax = tall_softmax<Config, Rows>;
  using fragment = typename products::fragment;
  using position = ring_position<Storage::stages>;
  static constexpr int staged_rows = Rows / 2;

 public:
  MLA_DEVICE explicit tall_math(Storage& shared) : shared_(shared), softmax_(shared.math.softmax, wave_) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const float output_scale = scale_or_one(args.cache.scale);
    const logit_scale<Config> unscaled(args, 1.0F);
    const logit_scale<Config> to_logit = unscaled.times(stage_query(args, piece));
    const int seen_by_all = arch::uniform(visible_tokens(args, piece, 0));
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    reset(args, piece, seen_by_all);

    // In a round one group scores the tile at `first`, and both accumulate the one before.
    bool own_turn = group() == 0;
    position before;
    MLA_NO_UNROLL
    for (int first = begin; first - tile_tokens < end; first += tile_tokens, own_turn = !own_turn) {
      const bool scores_tile = own_turn && first < end;
      fragment scores;
      if (scores_tile) score(scores);
      if (first > begin) accumulate(before, own_turn);
      if (scores_tile) {
        softmax_.to_exponents(to_logit, scores);
        mask(scores, first - seen_by_all, min(first + tile_tokens, end) > seen_by_all);
        if (first > begin) notes(before).drained.wait(before.lap);  // which frees the weights
        weigh(scores);
      }
      before = ring_;
      if (first < end) ring_.advance();
    }
    share_totals(output_scale);
  }

  /// The output goes through the place of q, half of the rows at a time, so that a warp hands out whole rows.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    const int rows = arch::uniform(piece.rows);
    MLA_NO_UNROLL
    for (int first = 0; first < rows; first += staged_rows) {
      if (first == 0) {
        stage_output<0>();
      } else {
        stage_output<1>();
      }
      sync_groups();
      MLA_NO_UNROLL
      for (int row = first + wave_; row < min(rows, first + staged_rows); row += tall_waves)
        hand_out(row, visit);
      sync_groups();
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int group() const { return wave_ / 4; }
  /// Whether this thread stands for the row with its number.
  [[nodiscard]] MLA_DEVICE bool has_row() const { return wave_ < Rows / arch::wave_size; }
  [[nodiscard]] MLA_DEVICE tile_notes<Config>& notes(position at) const { return shared_.notes[at.slot]; }
  [[nodiscard]] MLA_DEVICE products tile(position at) const {
    return products(shared_.math.operands, shared_.tiles[at.slot], notes(at));
  }
  [[nodiscard]] MLA_DEVICE tall_scratch<Rows>& scratch() const {
    return reinterpret_cast<tall_scratch<Rows>&>(shared_.math.operands.weights);
  }
  /// A tile's masks, once they are read, make room for its peaks: see tall_softmax::move().
  [[nodiscard]] MLA_DEVICE row_values<Rows>& peaks(position at) const {
    return reinterpret_cast<row_values<Rows>&>(notes(at).mask);
  }

  /// On an mbarrier, because compute-sanitizer's racecheck loses track of a named barrier here.
  MLA_DEVICE void sync_groups() {
    shared_.math.both.arrive();
    shared_.math.both.wait(syncs_);
    syncs_ ^= 1;
  }

  /// Returns what the scores must be multiplied by.
  MLA_DEVICE float stage_query(const decode_args<Config>& args, const piece& piece) {
    tall_query<Config, Rows> query(args, piece);
    scratch().query_exponents[wave_] = query.largest_exponent();
    sync_groups();
    return query.store(shared_.math.operands.query,
                       arch::wave_max(scratch().query_exponents[place_.lane % tall_waves]));
  }

  MLA_DEVICE void reset(const decode_args<Config>& args, const piece& piece, int seen_by_all) {
    if (const int row = arch::thread_index(); has_row()) {
      softmax_.reset_row(row);
      shared_.math.more_visible[row] =
          static_cast<std::uint8_t>(visible_tokens(args, piece, row) - seen_by_all);
    }
    softmax_.reset();
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (float& sum : sums) sum = 0.0F;
    }
    arch::publish_to_products();
    sync_groups();
  }

  MLA_DEVICE void score(fragment& scores) const {
    notes(ring_).filled.wait(ring_.lap);
    if constexpr (tall_types<Config>::wide_rope) arch::publish_to_products();
    tile(ring_).score(scores);
  }

  /// `first` is the tile's first token, counted from the first that some row does not see.
  MLA_DEVICE void mask(fragment& exponents, int first, bool has_future) const {
    const vec<float, 2> masks{notes(ring_).mask[place_.token(0)], notes(ring_).mask[place_.token(1)]};
    if (!arch::any(has_future || masks[0] != 0.0F || masks[1] != 0.0F)) return;
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      const int lower = tall_place::is_lower(i);
      const bool seen =
          first + place_.token(lower) < shared_.math.more_visible[place_.row(tall_place::row_of(i))];
      // Added, so that the NaN of a corrupt entry stays.
      exponents[i] += seen ? masks[lower] : masks[lower] - infinity;
    }
  }

  /// Turns exponents into weights and posts them.
  MLA_DEVICE void weigh(fragment& exponents) {
    const bool moves = softmax_.must_move(exponents);
    if (moves) {
      softmax_.move(exponents, scratch().by_wave, peaks(ring_));
      softmax_.rescale(peaks(ring_), output_);
    }
    softmax_.add(exponents);
    tile(ring_).store_weights(exponents);
    if (wave_ % 4 == 0) shared_.math.moved = moves ? 1 : 0;
    arch::publish_to_products();
    shared_.math.posted.arrive();
  }

  /// `foreign` is whether the other group scored the tile.
  MLA_DEVICE void accumulate(position at, bool foreign) {
    if (foreign) notes(at).filled.wait(at.lap);
    tile(at).accumulate(output_, group(), [&] {
      shared_.math.posted.wait(posts_);
      if (foreign && arch::uniform(shared_.math.moved) != 0) softmax_.rescale(peaks(at), output_);
    });
    posts_ ^= 1;
    notes(at).drained.arrive();
  }

  MLA_DEVICE void share_totals(float output_scale) {
    sync_groups();
    softmax_.share_sums(scratch().by_wave);
    sync_groups();
    if (const int row = arch::thread_index(); has_row()) {
      const softmax_row total = softmax_.total(scratch().by_wave, row);
      scratch().normaliser[row] = total.normaliser() * power_of_two(-softmax::output_exponent) * output_scale;
      scratch().lse[row] = total.lse();
    }
  }

  /// Two neighbouring columns of a row. They are permuted, so that no access has a bank conflict.
  [[nodiscard]] MLA_DEVICE vec<float, 2>& staged(int row, int column) const {
    using rows = vec<float, 2>[staged_rows][Config::latent / 2];
    static_assert(sizeof(rows) <= sizeof(shared_.math.operands.query));
    return reinterpret_cast<rows&>(shared_.math.operands.query)[row][(column / 2) ^ (row / 2 % 4 * 4)];
  }

  template <int Half>
  MLA_DEVICE void stage_output() const {
    constexpr int own_rows = staged_rows / 4;
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      MLA_UNROLL
      for (int tile = 0; tile < products::output_tiles; ++tile) {
        const int own = (Half * own_rows) + r;
        staged(place_.row(r), products::output_column(group(), tile)) = {
            output_[tile][tall_place::index(own, 0)], output_[tile][tall_place::index(own, 1)]};
      }
    }
  }

  template <class Visit>
  MLA_DEVICE void hand_out(int row, Visit& visit) const {
    constexpr int own_quads = Config::latent / 4 / arch::wave_size;
    const auto column = [&](int i) { return 4 * ((i * arch::wave_size) + place_.lane); };
    vec<float, 4> quads[own_quads];
    MLA_UNROLL
    for (int i = 0; i < own_quads; ++i)
      quads[i] = reinterpret_cast<vec<float, 4>&>(staged(row % staged_rows, column(i)));
    const float factor = scratch().normaliser[row];
    const auto visit_quad = visit(row, scratch().lse[row]);
    MLA_UNROLL
    for (int i = 0; i < own_quads; ++i) visit_quad(column(i), scaled(quads[i], factor));
    arch::sync_wave();
  }

  Storage& shared_;
  int wave_ = arch::wave_index();
  tall_place place_;
  position ring_;  // of the next tile to be scored
  int posts_ = 0;  // the parities of the two barriers
  int syncs_ = 0;
  softmax softmax_;
  fragment output_[products::output_tiles];
};

template <class Config, int Rows>
struct tall_jobs {
  static constexpr int rows = Rows;
  static constexpr int waves = tall_waves + 4;
  using storage = tall_storage<Config, Rows>;
  static constexpr int reserved_bytes = 1024 + (piece_slots * sizeof(piece_slot));
  static constexpr int arrivals = 2 * arch::warpgroup_size;
  static constexpr int launch_threads = 384;
  static constexpr int loader_registers = 72;
  static constexpr loop_costs costs{
      .granule_log2 = 4, .piece = 160, .cut = 4 * rows, .least_share = 2 * rows};

  template <class Storage, class Body>
  MLA_DEVICE static void run(Storage& shared, int /*wave*/, const piece* first, Body& body) {
    arch::grow_registers<216>();
    follow<tall_math<Config, Storage, Rows>>(shared, first, body);
  }
};

/// The math holds two stages, so a third must fit.
template <class Config, int Rows>
constexpr bool has_tall_loop() {
  if constexpr (fp8_float<typename row_layout<Config>::latent_type>) {
    return fitting_stages<Config, tall_jobs<Config, Rows>> >= 3;
  } else {
    return false;
  }
}

template <class Config, int Rows>
using tall_loop = pipeline<Config, tall_jobs<Config, Rows>>;

}  // namespace mla::detail::hopper
