// The loop for 32 or 64 query rows over an 8-bit cache, which is the A operand of both products.
//
// Two warpgroups score the tiles in turn, and each accumulates half of the output's columns over all tiles:
//
//   first    score 0   weigh 0   accumulate 0   score 2   accumulate 1   weigh 2   accumulate 2
//   second   score 1             accumulate 0   weigh 1   accumulate 1   score 3   accumulate 2
//
// So one's products fill the other's softmax, and one buffer of weights is enough. fast/ has the consumers
// for precision::fast.
//
// Every branch in attend() is taken by whole warps, and the compiler can tell. One that splits a warp can
// make it give up the uniform registers for the whole loop, which then spills.
#pragma once

#include <type_traits>

#include "mla/mainloop/sm90/pipeline.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/consumer.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/fast/mainloop.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/scores.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/softmax.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/values.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

template <class Config, class Storage, int Rows>
class consumer : consumer_base<Config, Storage, Rows> {
  using base = consumer_base<Config, Storage, Rows>;
  using base::has_row, base::header, base::ring_, base::scratch, base::shared_, base::sync_consumers,
      base::wait_until_empty, base::wait_until_full, base::warpgroup, base::wave_;
  using position = typename base::position;
  using fragment = accumulator<Rows>;

 public:
  MLA_DEVICE explicit consumer(Storage& shared) : base(shared), softmax_(shared.consumers.softmax, wave_) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const logit_scale<Config> to_logit =
        base::start(args, piece, [&] { softmax_.reset_row(piece, arch::fresh_thread()); });
    softmax_.reset();
    MLA_UNROLL
    for (fragment& sums : output_) {
      MLA_UNROLL
      for (float& sum : sums) sum = 0.0F;
    }
    run_rounds(arch::uniform(piece.begin), arch::uniform(piece.end), to_logit);
    share_totals();
  }

  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    base::hand_out(piece, output_, visit);
  }

 private:
  [[nodiscard]] MLA_DEVICE row_peaks& peaks(position at) const { return header(at).peaks; }
  [[nodiscard]] MLA_DEVICE value_product<Config, Rows> values(position at) const {
    return {shared_.consumers.weights, shared_.tiles[at.slot], header(at)};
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

  /// Returns whether any of the warp's scores needs a mask.
  MLA_DEVICE bool score(fragment& scores, int first) const {
    wait_until_full(ring_);
    const bool masks_some = softmax_.needs_mask(header(ring_), shared_.consumers.visible, first);
    score_product<Config, Rows>(shared_.tiles[ring_.slot], header(ring_))
        .score(scores, shared_.consumers.rows.query);
    return masks_some;
  }

  /// Turns exponents into weights and posts them.
  ///
  /// A piece's first tile always moves them, but has no sums yet. Skipping their rescaling keeps that code
  /// out of the start, where fetching it takes microseconds.
  MLA_DEVICE void weigh(fragment& exponents, bool has_sums) {
    const bool moves = softmax_.must_move(exponents);
    if (moves) softmax_.move(exponents, scratch().by_wave, peaks(ring_));
    if (moves && has_sums) {
      softmax_.rescale_sums(peaks(ring_));
      softmax_.rescale(peaks(ring_), output_);
    }
    softmax_.add(exponents);
    values(ring_).store_weights(exponents);
    if (wave_ % 4 == 0) shared_.consumers.news = moves ? softmax_.state() : offset_state::unchanged;
    arch::fence_proxy_async();
    shared_.consumers.posted.arrive();
  }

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
    if (const int row = arch::fresh_thread(); has_row())
      base::set_total(row, softmax_.total(scratch().by_wave, row), softmax<Config, Rows>::output_exponent);
  }

  softmax<Config, Rows> softmax_;
  fragment output_[output_tiles_of<Config>];
};

/// The consumers, as `pipeline` needs them described.
template <class Config, int Rows>
struct roles {
  static constexpr int rows = Rows;
  static constexpr int waves = consumer_waves + 4;
  static constexpr bool is_fast = number_types<Config>::fast;
  using storage =
      std::conditional_t<is_fast, fast::consumer_storage<Config, Rows>, consumer_storage<Config, Rows>>;
  static constexpr int reserved_bytes = scheduler_shared_bytes + (piece_slots * sizeof(piece_slot));
  static constexpr int arrivals = 2 * arch::warpgroup_size;
  /// A launch gives each of the three warpgroups 168. At 32 rows, only consumers with block scales need more.
  static constexpr int producer_registers = Rows == 64 ? 56 : operands<Config>::scale_count > 0 ? 120 : 0;
  /// Block scales slow the small tile down more than a tall one.
  static constexpr int accurate_small_tokens = operands<Config>::scale_count > 0 ? 320
                                               : Rows == 64                      ? 448
                                                                                 : 384;
  static constexpr int small_tokens = !is_fast ? accurate_small_tokens : Rows == 64 ? 256 : 64;
  /// q, the output and filling the loop make a piece cost as much as several tiles.
  static constexpr loop_costs costs{
      .granule_log2 = tile_tokens_log2,
      .piece = 192 + (4 * rows),
      .cut = 6 * rows,
      .least_share = 2 * rows,
      .small_tokens = small_tokens,
      .headroom = is_fast && operands<Config>::latent_width == 512 ? 2 : least_headroom};
  /// The fast loop's code is short enough to be fetched beside the rows.
  static constexpr slow_start start = is_fast ? slow_start{} : slow_start{2, 2};
  static constexpr bool is_bound_by_products = !is_fast;

  template <class Storage, class Pieces, class Body>
  MLA_DEVICE static void run(Storage& shared, int /*wave*/, const Pieces& pieces, Body& body) {
    if constexpr (producer_registers != 0) arch::setmaxnreg_inc<((3 * 168) - producer_registers) / 2>();
    if constexpr (is_fast) {
      follow<fast::consumer<Config, Storage, Rows>>(shared, pieces, body);
    } else {
      follow<consumer<Config, Storage, Rows>>(shared, pieces, body);
    }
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
