// The consumers of the wgmma_fp8 loop under precision::fast, where both products are in fp8.
//
// Two warpgroups score the tiles in turn. Each then adds its own tile, and the other's before it, to its half
// of the output's columns:
//
//   first    score 0   weigh 0   add 0      score 2   weigh 2   add 1, 2
//   second             score 1   weigh 1    add 0, 1            score 3   weigh 3   add 2, 3
//
// While products run, any other access to shared memory takes some 200 clocks, and a round is a chain of
// those. So the scores have the query rows as their rows, which keeps the softmax in registers, and all that
// a round must read is read while its scores are running.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/consumer.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/fast/softmax.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/fast/storage.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/fast/values.hpp"

namespace mla::detail::sm90::wgmma_fp8::fast {

template <class Config, class Storage, int Rows>
class consumer : consumer_base<Config, Storage, Rows> {
  using base = consumer_base<Config, Storage, Rows>;
  using base::has_row, base::header, base::ring_, base::shared_, base::sync_consumers, base::wait_until_empty,
      base::wait_until_full, base::warpgroup, base::wave_;
  using position = typename base::position;

 public:
  MLA_DEVICE explicit consumer(Storage& shared) : base(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    softmax_.start(piece);
    const logit_scale<Config> to_logit = base::start(args, piece, [] {});
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    output_.clear();

    // A round takes this warpgroup's tile at `first`, and the other warpgroup's before it.
    MLA_NO_UNROLL
    for (int first = begin + (warpgroup() * tile_tokens); first - tile_tokens < end;
         first += 2 * tile_tokens) {
      const bool follows = first > begin;
      const bool leads = first < end;
      if (follows) ring_.advance();
      raised_tiles raised{};
      if (leads) {
        raised = lead(first, follows, first - tile_tokens > begin, to_logit);
      } else {
        raised.other = follows && follow();
      }
      if (leads || follows) accumulate(follows, leads, raised);
      if (!leads) break;
      ring_.advance();
    }
    share_totals();
  }

  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    base::hand_out(piece, output_.sums, visit);
  }

 private:
  /// Whether the output must be rescaled before each tile of a round.
  struct raised_tiles {
    bool other;
    bool own;
  };

  [[nodiscard]] MLA_DEVICE bool weighs() const { return Rows == 64 || wave_ % 4 < Rows / 16; }
  [[nodiscard]] MLA_DEVICE int own_row(int lower) const { return place_.row(lower) % Rows; }

  /// Scores and weighs the tile at `ring_`.
  MLA_DEVICE raised_tiles lead(int first, bool follows, bool has_led, const logit_scale<Config>& to_logit) {
    auto& own = shared_.consumers;
    score_product<Config, Rows> product;
    wait_until_full(ring_);
    product.start(shared_.tiles[ring_.slot], own.rows.query);
    const bool masks_some = softmax_.needs_mask(header(ring_), own.visible, first, place_.lane);
    raised_tiles raised{.other = follows && follow()};
    tile_scores logits;
    product.finish(logits);

    vec<float, 2> factors{1.0F, 1.0F};
    tile_weights weights;
    if (weighs()) {
      MLA_UNROLL
      for (float& logit : logits) logit = to_logit(logit, 0.0F);
      if (masks_some) softmax_.mask(logits, header(ring_), own.visible, first);
      factors = softmax_.weigh(logits, weights);
    }
    if (has_led) wait_until_empty(ring_.previous().previous());  // which frees this warpgroup's weights
    if (weighs()) store(weights);
    // A piece's first tile has no sums before it.
    raised.own = post(factors, follows && (factors[0] != 1.0F || factors[1] != 1.0F));
    return raised;
  }

  MLA_DEVICE void store(const tile_weights& weights) const {
    const arch::shared_address block = arch::address_of(shared_.consumers.weights);
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      arch::stmatrix(block + lane_place{place_}.span_offset(16 * place_.wave,
                                                            (warpgroup() * tile_tokens) + (i * span_bytes)),
                     weights[i]);
      shared_.consumers.maxima[own_row(i)] = softmax_.row(i).max;
    }
  }

  /// Tells both warpgroups that the weights are stored. Returns whether any of this one's threads `raised`.
  [[nodiscard]] MLA_DEVICE bool post(vec<float, 2> factors, bool raised) const {
    const int barrier = 1 + warpgroup();
    arch::fence_proxy_async();
    const bool any_raised = arch::any(arch::bar_red_or<arch::warpgroup_size>(barrier, raised));
    if (any_raised) {
      if (weighs()) {
        header(ring_).peaks[own_row(0)] = factors[0];
        header(ring_).peaks[own_row(1)] = factors[1];
      }
      arch::bar_sync<arch::warpgroup_size>(barrier);
    }
    shared_.consumers.raised = int{any_raised};
    shared_.consumers.posted[warpgroup()].arrive();
    return any_raised;
  }

  /// Takes in the other warpgroup's post of the tile before `ring_`. Returns whether that raised a row.
  MLA_DEVICE bool follow() {
    wait_until_full(ring_.previous());
    shared_.consumers.posted[1 - warpgroup()].wait(followed_);
    followed_ ^= 1;
    if (weighs())
      softmax_.follow({shared_.consumers.maxima[own_row(0)], shared_.consumers.maxima[own_row(1)]});
    return arch::any(shared_.consumers.raised != 0);
  }

  /// Adds both tiles of a round at once, unless the output must be rescaled between them.
  MLA_DEVICE void accumulate(bool follows, bool leads, raised_tiles raised) {
    const auto weighed = [&](position at, int writer) {
      return weighed_tile{
          arch::address_of(&shared_.tiles[at.slot]),
          arch::shared_operand<>::at(arch::address_of(shared_.consumers.weights)) + (writer * tile_tokens)};
    };
    MLA_NO_UNROLL
    for (bool is_own = !follows;; is_own = true) {
      const position at = is_own ? ring_ : ring_.previous();
      const bool both = !is_own && leads && !raised.own;
      if (is_own ? raised.own : raised.other) output_.rescale(header(at).peaks);
      output_.accumulate(weighed(at, is_own ? warpgroup() : 1 - warpgroup()), weighed(ring_, warpgroup()),
                         both, warpgroup());
      header(at).empty.arrive();
      if (both) header(ring_).empty.arrive();
      if (is_own || both || !leads) break;
    }
  }

  MLA_DEVICE void share_totals() {
    scratch_values<Rows>& scratch = shared_.consumers.scratch;
    const vec<float, 2> sums{softmax_.joined_sum(0), softmax_.joined_sum(1)};
    sync_consumers(0);
    if (weighs()) {
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        scratch.by_wave[warpgroup()][own_row(lower)] = sums[lower];
        shared_.consumers.maxima[own_row(lower)] = softmax_.row(lower).max;  // for a piece with no tile
      }
    }
    sync_consumers(1);
    if (const int row = arch::fresh_thread(); has_row()) {
      constexpr int exponent = softmax<Config, Rows>::weight_exponent;
      const float sum = scratch.by_wave[0][row] + scratch.by_wave[1][row];
      base::set_total(row, {.max = shared_.consumers.maxima[row], .sum = sum * power_of_two(-exponent)},
                      exponent);
    }
  }

  int followed_ = 0;  // the parity of the other warpgroup's posts
  arch::wgmma_layout place_;
  softmax<Config, Rows> softmax_;
  output_half<Config, Rows> output_;
};

}  // namespace mla::detail::sm90::wgmma_fp8::fast
