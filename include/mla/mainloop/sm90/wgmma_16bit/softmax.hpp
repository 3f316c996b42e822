// The wgmma_16bit loop's softmax, for a thread's upper and lower query row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/sm90/wgmma_16bit/storage.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::wgmma_16bit {

template <class Config>
class softmax {
  using ops = operands<Config>;
  using type = typename ops::type;
  static constexpr float spare_range = std::is_same_v<type, bf16> ? 8.0F : 0.0F;  // fp16 weights have none

 public:
  MLA_DEVICE void start(const piece& piece) {
    threshold_ = rescale_threshold<Config>(spare_range, piece.request.rows);
    rows_[0] = rows_[1] = {};
  }

  [[nodiscard]] MLA_DEVICE const softmax_row& row(int lower) const { return rows_[lower]; }

  /// `states` are the tile's, and `visible` is what the warp's first row sees of it, which is the least.
  MLA_DEVICE static bool needs_mask(const std::uint8_t* states, visible_tokens visible, int lane) {
    static_assert(static_cast<int>(row_state::present) == 0);
    const auto two_states = reinterpret_cast<const std::uint16_t*>(states)[lane];
    const bool hides_some = !visible.sees_all(tile_tokens);
    return arch::any(two_states != 0 || hides_some);
  }

  /// visible_to(row) is what a row sees of the tile.
  template <class VisibleTo>
  MLA_DEVICE void mask(tile_scores& logits, const std::uint8_t* states, VisibleTo visible_to) {
    const auto place = arch::wgmma_layout::fresh();
    const auto state = [&](int token) { return row_state{states[token]}; };
    if (arch::any(state(place.lane) == row_state::corrupt ||
                  state(place.lane + arch::wave_size) == row_state::corrupt))
      rows_[0].sum = rows_[1].sum = not_a_number;
    const visible_tokens visible[2] = {visible_to(place.row(0)), visible_to(place.row(1))};
    MLA_UNROLL
    for (int i = 0; i < tile_tokens / 2; ++i) {
      const int token = place.column(i);
      if (state(token) != row_state::present || !visible[arch::wgmma_layout::is_lower(i)].sees(token))
        logits[i] = -infinity;
    }
  }

  /// Returns the factors for the output.
  MLA_DEVICE vec<float, 2> weigh(const tile_scores& logits, tile_weights& weights) {
    const vec<float, 2> largest = own_largest(logits);
    vec<float, 2> factors{1.0F, 1.0F};
    if (arch::any(largest[0] > rows_[0].max + threshold_ || largest[1] > rows_[1].max + threshold_))
      factors = raise({across_row(largest[0], arch::fmax), across_row(largest[1], arch::fmax)});

    for (softmax_row& row : rows_) row.sum *= 0.25F;  // each of a row's four lanes adds to its part
    const float scale = power_of_two(ops::weight_exponent);
    MLA_UNROLL
    for (int i = 0; i < tile_tokens / 2; i += 2) {
      softmax_row& row = rows_[arch::wgmma_layout::is_lower(i)];
      const float low = row.add(logits[i]) * scale;
      weights[i / 8][i / 2 % 4] = arch::pack<type>(low, row.add(logits[i + 1]) * scale);
    }
    for (arch::register_operand& words : weights) arch::pin(words);
    return factors;
  }

  /// Gives every lane of a row the whole sum, which the functions below need.
  MLA_DEVICE void join_sums() {
    for (softmax_row& row : rows_) row.sum = across_row(row.sum, [](float a, float b) { return a + b; });
  }

  /// Both rows' max, then their sums.
  [[nodiscard]] MLA_DEVICE vec<float, 4> state() const {
    return {rows_[0].max, rows_[1].max, rows_[0].sum, rows_[1].sum};
  }

  /// Takes over a later state(). Calls rescale(factors) if that has raised a row of the warp.
  template <class Rescale>
  MLA_DEVICE void follow(const vec<float, 4>& later, Rescale rescale) {
    if (arch::any(later[0] != rows_[0].max || later[1] != rows_[1].max)) rescale(raise({later[0], later[1]}));
    rows_[0].sum = later[2];
    rows_[1].sum = later[3];
  }

 private:
  MLA_DEVICE vec<float, 2> raise(vec<float, 2> largest) {
    return {rows_[0].raise(largest[0]), rows_[1].raise(largest[1])};
  }

  softmax_row rows_[2];
  float threshold_ = 0.0F;
};

}  // namespace mla::detail::sm90::wgmma_16bit
