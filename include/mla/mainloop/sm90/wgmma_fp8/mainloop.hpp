// The loop for 32 or 64 query rows over an 8-bit cache, which is the A operand of both products.
//
// Two warpgroups score the tiles in turn, and each accumulates half of the output's columns over all tiles:
//
//   first    score 0   weigh 0   accumulate 0   score 2   accumulate 1   weigh 2   accumulate 2
//   second   score 1             accumulate 0   weigh 1   accumulate 1   score 3   accumulate 2
//
// So one's products fill the other's softmax, and one buffer of weights is enough. Under precision::fast each
// has a buffer, and weighs its own tile before it accumulates both.
//
// Every branch in attend() is taken by whole warps, and the compiler can tell. One that splits a warp can
// make it give up the uniform registers for the whole loop, which then spills.
#pragma once

#include "mla/mainloop/sm90/pipeline.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/output.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/scores.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/softmax.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/values.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

template <class Config, class Storage, int Rows>
class consumer {
  using fragment = accumulator<Rows>;
  using position = ring_position<Storage::stages>;
  static constexpr bool fast = number_types<Config>::fast;

 public:
  MLA_DEVICE explicit consumer(Storage& shared)
      : shared_(shared), softmax_(shared.consumers.softmax, wave_) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const float output_scale = reader_of(args).scale();
    const logit_scale<Config> unscaled(args, 1.0F);
    const logit_scale<Config> to_logit = unscaled.times(stage_query(args, piece));
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    reset(args, piece, output_scale);

    if constexpr (fast) {
      run_fast_rounds(begin, end, to_logit);
    } else {
      run_rounds(begin, end, to_logit);
    }
    share_totals();
  }

  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    const staged_output<Config, Rows> staging(shared_.consumers.rows, warpgroup());
    const int rows = arch::uniform(piece.rows);
    MLA_NO_UNROLL
    for (int first = 0; first < rows; first += Rows / 2) {
      if (first == 0) {
        staging.template store<0>(output_);
      } else {
        staging.template store<1>(output_);
      }
      sync_consumers(0);
      staging.hand_out(first, rows, scratch().normaliser, scratch().lse, visit);
      sync_consumers(1);
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int warpgroup() const { return wave_ / 4; }
  /// Whether this thread stands for the row with its number.
  [[nodiscard]] MLA_DEVICE bool has_row() const { return wave_ < Rows / arch::wave_size; }
  [[nodiscard]] MLA_DEVICE stage_header<Config>& header(position at) const {
    return shared_.headers[at.slot];
  }
  [[nodiscard]] MLA_DEVICE weight_buffer<Config, Rows>& buffer_of(int writer) const {
    return shared_.consumers.buffers[fast ? writer : 0];
  }
  [[nodiscard]] MLA_DEVICE scratch_values<Rows>& scratch() const { return buffer_of(0).scratch; }
  [[nodiscard]] MLA_DEVICE row_peaks& peaks(position at) const { return header(at).peaks; }
  [[nodiscard]] MLA_DEVICE accurate_values<Config, Rows> values(position at) const {
    return {buffer_of(0).weights, shared_.tiles[at.slot], header(at)};
  }

  /// On an mbarrier, because compute-sanitizer's racecheck loses track of a named barrier here. The calls
  /// come in pairs, with the parities 0 and 1.
  MLA_DEVICE void sync_consumers(int parity) const {
    shared_.consumers.both.arrive();
    shared_.consumers.both.wait(parity);
  }

  /// Returns what the scores must be multiplied by.
  MLA_DEVICE float stage_query(const decode_args<Config>& args, const piece& piece) {
    query_part<Config, Rows> query(args, piece);
    scratch().query_exponents[wave_] = query.largest_exponent();
    sync_consumers(0);
    return query.store(shared_.consumers.rows.query,
                       arch::wave_max(scratch().query_exponents[arch::fresh_lane() % consumer_waves]));
  }

  MLA_DEVICE void reset(const decode_args<Config>& args, const piece& piece, float output_scale) {
    if (const int row = arch::fresh_thread(); has_row()) {
      const visible_tokens first_row = visible_to_row(args, piece, 0);
      if (wave_ == 0) {
        shared_.consumers.visible.first_row = first_row;
        shared_.consumers.output_scale = output_scale;
      }
      softmax_.reset_row(piece, row);
      shared_.consumers.visible.more[row] =
          static_cast<std::uint8_t>(visible_to_row(args, piece, row).from(first_row.end).end);
    }
    softmax_.reset();
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (float& sum : sums) sum = 0.0F;
    }
    arch::fence_proxy_async();
    sync_consumers(1);
  }

  /// A round takes this warpgroup's tile at `first`, and the other warpgroup's before it.
  MLA_DEVICE void run_rounds(int begin, int end, const logit_scale<Config>& to_logit) {
    MLA_NO_UNROLL
    for (int first = begin + (warpgroup() * tile_tokens); first - tile_tokens < end;
         first += 2 * tile_tokens) {
      const position before = ring_;
      if (first > begin) ring_.advance();
      fragment scores;
      const bool masks_some = first < end && score(scores, first);
      if (first > begin) {
        wait_until_full(before);
        accumulate(before, [&] { follow_post(before, first - tile_tokens > begin); });
      }
      if (first >= end) break;
      softmax_.to_exponents(to_logit, scores);
      if (masks_some) softmax_.mask(scores, header(ring_), shared_.consumers.visible, first);
      if (first > begin) wait_until_empty(before);  // which frees the weights
      weigh(scores, first > begin);
      accumulate(ring_, [&] { wait_for_post(ring_); });
      ring_.advance();
    }
  }

  /// The same rounds, with both tiles accumulated at the end, when the scores have left their registers.
  MLA_DEVICE void run_fast_rounds(int begin, int end, const logit_scale<Config>& to_logit) {
    MLA_NO_UNROLL
    for (int first = begin + (warpgroup() * tile_tokens); first - tile_tokens < end;
         first += 2 * tile_tokens) {
      if (first > begin) {
        wait_until_full(ring_);
        ring_.advance();
      }
      const position before = ring_.previous();  // worked out, since a copy would be spilled
      bool moved = false;
      if (first < end) {
        fragment scores;
        const bool masks_some = score(scores, first);
        if (first > begin) follow_post(before, first - tile_tokens > begin);
        softmax_.to_exponents(to_logit, scores);
        if (masks_some) softmax_.mask(scores, header(ring_), shared_.consumers.visible, first);
        if (first - tile_tokens > begin)
          wait_until_empty(before.previous());  // which frees this warpgroup's weights
        moved = arch::any(weigh(scores, first > begin));
        wait_for_post(ring_);  // now, since the other warpgroup may post again once its tile is accumulated
      } else if (first > begin) {
        follow_post(before, first - tile_tokens > begin);
      }

      MLA_NO_UNROLL
      for (int own = first > begin ? 0 : 1; own < (first < end ? 2 : 1); ++own) {
        const position at = own != 0 ? ring_ : before;
        if (own != 0 && moved && first > begin) softmax_.rescale(peaks(at), output_);
        fast_values<Config, Rows>(buffer_of(own != 0 ? warpgroup() : 1 - warpgroup()).weights)
            .accumulate(output_, shared_.tiles[at.slot], warpgroup());
        header(at).empty.arrive();
      }
      if (first >= end) break;
      ring_.advance();
    }
  }

  /// Returns whether any of the warp's scores needs a mask.
  MLA_DEVICE bool score(fragment& scores, int first) const {
    wait_until_full(ring_);
    const bool masks_some = softmax_.needs_mask(header(ring_), shared_.consumers.visible, first);
    if constexpr (fast) {
      fast_scores<Config, Rows>(scores, shared_.tiles[ring_.slot], shared_.consumers.rows.query);
    } else {
      accurate_scores<Config, Rows>(shared_.tiles[ring_.slot], header(ring_))
          .score(scores, shared_.consumers.rows.query);
    }
    return masks_some;
  }

  /// Turns exponents into weights and posts them. Returns whether the offsets moved. Under precision::fast
  /// the output is not yet rescaled for that, as the foreign tile is still to be added.
  ///
  /// A piece's first tile always moves them, but has no sums yet. Skipping their rescaling keeps that code
  /// out of the start, where fetching it takes microseconds.
  MLA_DEVICE bool weigh(fragment& exponents, bool has_sums) {
    const bool moves = softmax_.must_move(exponents);
    if (moves) softmax_.move(exponents, buffer_of(warpgroup()).scratch.by_wave, peaks(ring_));
    if (moves && has_sums) {
      softmax_.rescale_sums(peaks(ring_));
      if constexpr (!fast) softmax_.rescale(peaks(ring_), output_);
    }
    softmax_.add(exponents);
    if constexpr (fast) {
      fast_values<Config, Rows>(buffer_of(warpgroup()).weights).store_weights(exponents);
    } else {
      values(ring_).store_weights(exponents);
    }
    if (wave_ % 4 == 0) shared_.consumers.news = moves ? softmax_.state() : offset_state::unchanged;
    arch::fence_proxy_async();
    shared_.consumers.posted.arrive();
    return moves;
  }

  MLA_DEVICE void wait_until_full(position at) const { header(at).full.wait(at.lap); }
  MLA_DEVICE void wait_until_empty(position at) const { header(at).empty.wait(at.lap); }

  MLA_DEVICE void wait_for_post(position at) const {
    shared_.consumers.posted.wait((at.slot + (at.lap * Storage::stages)) & 1);  // the parity of its number
  }

  /// For a tile that the other warpgroup scored.
  MLA_DEVICE void follow_post(position at, bool has_sums) {
    wait_for_post(at);
    const auto news = static_cast<offset_state>(arch::uniform(static_cast<int>(shared_.consumers.news)));
    if (news == offset_state::unchanged) return;
    softmax_.follow(news);
    if (!has_sums) return;
    softmax_.rescale_sums(peaks(at));
    softmax_.rescale(peaks(at), output_);
  }

  template <class Ready>
  MLA_DEVICE void accumulate(position at, Ready ready) {
    values(at).accumulate(output_, warpgroup(), ready);
    header(at).empty.arrive();
  }

  MLA_DEVICE void share_totals() {
    sync_consumers(0);
    softmax_.share_sums(scratch().by_wave);
    sync_consumers(1);
    if (const int row = arch::fresh_thread(); has_row()) {
      const softmax_row total = softmax_.total(scratch().by_wave, row);
      scratch().normaliser[row] = total.normaliser() * power_of_two(-softmax<Config, Rows>::output_exponent) *
                                  shared_.consumers.output_scale;
      scratch().lse[row] = total.lse();
    }
  }

  Storage& shared_;
  int wave_ = arch::wave_index();
  position ring_;  // of the next tile to be accumulated
  softmax<Config, Rows> softmax_;
  fragment output_[output_tiles_of<Config>];
};

/// The consumers, as `pipeline` needs them described.
template <class Config, int Rows>
struct roles {
  static constexpr int rows = Rows;
  static constexpr int waves = consumer_waves + 4;
  using storage = consumer_storage<Config, Rows>;
  static constexpr int reserved_bytes = scheduler_shared_bytes + (piece_slots * sizeof(piece_slot));
  static constexpr int arrivals = 2 * arch::warpgroup_size;
  /// A launch gives each of the three warpgroups 168. At 32 rows, only consumers with block scales need more.
  static constexpr int producer_registers = Rows == 64 ? 56 : operands<Config>::scale_count > 0 ? 120 : 0;
  /// q, the output and filling the loop make a piece cost as much as several tiles.
  static constexpr loop_costs costs{
      .granule_log2 = 4, .piece = 192 + (4 * rows), .cut = 6 * rows, .least_share = 2 * rows};
  static constexpr slow_start start = Rows == 64 ? slow_start{4, 1} : slow_start{2, 2};

  template <class Storage, class Pieces, class Body>
  MLA_DEVICE static void run(Storage& shared, int /*wave*/, const Pieces& pieces, Body& body) {
    if constexpr (producer_registers != 0) arch::setmaxnreg_inc<((3 * 168) - producer_registers) / 2>();
    follow<consumer<Config, Storage, Rows>>(shared, pieces, body);
  }
};

/// The consumers hold two stages, so a third must fit.
template <class Config, int Rows>
constexpr bool serves() {
  if constexpr (reads<Config>()) {
    return fitting_stages<Config, roles<Config, Rows>> >= 3;
  } else {
    return false;
  }
}

template <class Config, int Rows>
using loop = pipeline<Config, roles<Config, Rows>>;

}  // namespace mla::detail::sm90::wgmma_fp8
