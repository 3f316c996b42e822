// Online softmax for two warpgroups that take tiles in turn, with the tokens as the rows of the products.
//
// A row's tokens lie in four warps there, so its exact maximum is dear. Instead each row has an offset that
// took its largest weight to 2^usual_exponent when it was set. The offsets stay until some weight would be
// above 2^largest_exponent, which one vote finds out. On usual data they move once or twice in a piece.
#pragma once

#include "mla/arch/nvidia/vote.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/storage.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

/// One thread's state. Where a function takes a row, only the first Rows threads of a warpgroup call it.
template <class Config, int Rows>
class softmax {
  using types = number_types<Config>;
  using scales = block_scales<Config>;
  using fragment = accumulator<Rows>;
  static constexpr int own_rows = Rows / 4;
  /// bf16 weights are this large to meet the widened values, which are tiny.
  static constexpr int usual_exponent = 86 - scales::weight_exponent;
  static constexpr float spare_range = 10.0F;
  static constexpr float largest_exponent = usual_exponent + spare_range;
  static constexpr auto usual = static_cast<float>(usual_exponent);

 public:
  MLA_DEVICE softmax(softmax_storage<Rows>& shared, int wave) : shared_(shared), wave_(wave) {}

  /// After a move, the other warpgroup must follow() this one's state().
  [[nodiscard]] MLA_DEVICE offset_state state() const { return state_; }
  MLA_DEVICE void follow(offset_state state) { state_ = state; }

  MLA_DEVICE void reset() {
    state_ = offset_state::unsettled;
    MLA_UNROLL
    for (float& sum : sums_) sum = 0.0F;
  }

  MLA_DEVICE void reset_row(const piece& piece, int row) const {
    shared_.offset[row] = 0.0F;
    shared_.has_offset[row] = false;
    if (wave_ == 0) shared_.may_settle = rescale_threshold<Config>(spare_range, piece.request.rows) > 0.0F;
  }

  /// Turns dot products into the exponents of their weights.
  MLA_DEVICE void to_exponents(const logit_scale<Config>& to_logit, fragment& scores) const {
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i)
      scores[i] = to_logit(scores[i], place_.own(shared_.offset, lane_place::own_of(i)));
  }

  /// Whether any of the warp's tokens needs mask(), in the tile that starts at token `first`.
  [[nodiscard]] MLA_DEVICE bool needs_mask(const stage_header<Config>& header,
                                           const visible_by_row<Rows>& visible, int first) const {
    const int token = (16 * place_.wave) + (place_.lane % 16);
    const bool all_see = visible.first_row.sees(first + token);
    return arch::any(header.mask[token] != 0.0F || !all_see);
  }

  MLA_DEVICE void mask(fragment& exponents, const stage_header<Config>& header,
                       const visible_by_row<Rows>& visible, int first) const {
    const int beyond = first - visible.origin();
    const vec<float, 2> masks{header.mask[place_.token(0)], header.mask[place_.token(1)]};
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      const int lower = lane_place::is_lower(i);
      const bool seen =
          visible.of(place_.query_row(lane_place::own_of(i))).sees(beyond + place_.token(lower));
      // As bias() would, with two sums for all the rows.
      exponents[i] += seen ? masks[lower] : masks[lower] - infinity;
    }
  }

  /// A barrier of the warpgroup.
  [[nodiscard]] MLA_DEVICE bool must_move(const fragment& exponents) const {
    // Positive floats compare as their bits do.
    int largest[2] = {state_ == offset_state::unsettled ? max_int : 0, 0};
    MLA_UNROLL
    for (int i = 0; i < Rows / 4; ++i) {
      largest[i % 2] = arch::max_of_three(largest[i % 2], bit_cast<int>(exponents[2 * i]),
                                          bit_cast<int>(exponents[(2 * i) + 1]));
    }
    return any_in_warpgroup(max(largest[0], largest[1]) > bit_cast<int>(float{largest_exponent}));
  }

  /// Finds each row's peak, the exponent that is to become the usual one, and moves its offset and
  /// `exponents` to match. Both warpgroups must then rescale their sums and output.
  MLA_DEVICE void move(fragment& exponents, values_by_wave<Rows>& by_wave, row_peaks& peaks) {
    const auto larger = [](float a, float b) { return arch::fmax(a, b); };
    float largest[own_rows];
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r)
      largest[r] = larger(exponents[lane_place::index(r, 0)], exponents[lane_place::index(r, 1)]);
    join_in_wave(largest, larger, by_wave[wave_ % 4]);
    arch::bar_sync<arch::warpgroup_size>(barrier());

    bool lacks_offset = false;
    if (const int row = arch::thread_index() % arch::warpgroup_size; wave_ % 4 < Rows / arch::wave_size) {
      const float top = join_waves<4>(by_wave, row, larger);
      const bool had_offset = shared_.has_offset[row];
      const bool is_first = !had_offset && top > -infinity;
      const float peak = is_first ? top : larger(top, usual);
      peaks[row] = peak;
      shared_.offset[row] += usual - peak;
      lacks_offset = !had_offset && !is_first;
      shared_.has_offset[row] = !lacks_offset;
    }
    const bool may_settle = shared_.may_settle;
    state_ = !any_in_warpgroup(lacks_offset) && may_settle ? offset_state::settled : offset_state::unsettled;
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i)
      exponents[i] = (exponents[i] - place_.own(peaks, lane_place::own_of(i))) + usual;
  }

  /// These two bring all that was accumulated so far to the moved offsets.
  MLA_DEVICE void rescale_sums(const row_peaks& peaks) {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) sums_[r] *= factor(peaks, r);
  }

  template <int Tiles>
  MLA_DEVICE void rescale(const row_peaks& peaks, fragment (&output)[Tiles]) const {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      const float own = factor(peaks, r);
      MLA_UNROLL
      for (fragment& sums : output) {
        sums[lane_place::index(r, 0)] *= own;
        sums[lane_place::index(r, 1)] *= own;
      }
    }
  }

  /// Turns exponents into weights.
  MLA_DEVICE void add(fragment& exponents) {
    MLA_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      exponents[i] = arch::exp2(exponents[i]);
      sums_[lane_place::own_of(i)] += exponents[i];
    }
  }

  MLA_DEVICE void share_sums(values_by_wave<Rows>& by_wave) const {
    join_in_wave(sums_, plus, by_wave[wave_]);
  }

  /// Once all warps have shared their sums. The output is in units of 2^output_exponent.
  [[nodiscard]] MLA_DEVICE softmax_row total(values_by_wave<Rows>& by_wave, int row) const {
    return {.max = usual - shared_.offset[row],
            .sum = join_waves<consumer_waves>(by_wave, row, plus) * power_of_two(-usual_exponent)};
  }
  static constexpr int output_exponent = usual_exponent + scales::weight_exponent + types::value_exponent;

 private:
  MLA_DEVICE static float plus(float a, float b) { return a + b; }

  /// A row's first peak may be below the usual one, but then its sums are zeros.
  [[nodiscard]] MLA_DEVICE float factor(const row_peaks& peaks, int r) const {
    return arch::exp2(usual - arch::fmax(place_.own(peaks, r), usual));
  }

  [[nodiscard]] MLA_DEVICE int barrier() const { return 1 + (wave_ / 4); }
  [[nodiscard]] MLA_DEVICE bool any_in_warpgroup(bool x) const {
    return arch::bar_red_or<arch::warpgroup_size>(barrier(), x);
  }

  /// Joins each row's values over the warp. At each step a lane gives half of its rows away, so few shuffles
  /// serve all the rows.
  template <int Count, class Join>
  MLA_DEVICE void join_in_wave(const float (&values)[Count], Join join, row_values<Rows>& result,
                               int lane = arch::fresh_lane()) const {
    if constexpr (Count > 2) {
      const bool upper = (lane & Count) != 0;
      float kept[Count / 2];
      MLA_UNROLL
      for (int r = 0; r < Count / 2; ++r) {
        const float low = values[r];
        const float high = values[r + (Count / 2)];
        kept[r] = join(upper ? high : low, arch::shuffle_xor(upper ? low : high, Count));
      }
      join_in_wave(kept, join, result, lane);
    } else if constexpr (Rows == 32) {
      result.pairs[lane % 16] = {join(values[0], arch::shuffle_xor(values[0], 16)),
                                 join(values[1], arch::shuffle_xor(values[1], 16))};
    } else {
      result.pairs[lane] = {values[0], values[1]};
    }
  }

  template <int Waves, class Join>
  MLA_DEVICE static float join_waves(values_by_wave<Rows>& by_wave, int row, Join join) {
    float result = by_wave[0][row];
    MLA_UNROLL
    for (int wave = 1; wave < Waves; ++wave) result = join(result, by_wave[wave][row]);
    return result;
  }

  softmax_storage<Rows>& shared_;
  int wave_;
  lane_place place_;
  offset_state state_ = offset_state::unsettled;
  float sums_[own_rows];  // of this thread's weights
};

}  // namespace mla::detail::sm90::wgmma_fp8
