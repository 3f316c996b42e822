// The softmax under precision::fast, for a thread's upper and lower query row.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/fast/scores.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/storage.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::wgmma_fp8::fast {

/// A thread has a word of each 16 tokens for its upper row, and then one for its lower. Within the 16, token
/// i is followed by token i + 8, which is how both the scores and the transposed values come.
using tile_weights = arch::register_operand[2];

/// Both warpgroups keep the same maxima. A thread's sums are those of its own weights.
template <class Config, int Rows>
class softmax {
  static constexpr float spare_range = 3.75F;  // of e4m3fn, above the weight of a row's maximum

 public:
  /// A row's maximum has a weight of 2 to this power.
  static constexpr int weight_exponent = 5;

  MLA_DEVICE void start(const piece& piece) {
    threshold_ = rescale_threshold<Config>(spare_range, piece.request.rows);
    rows_[0] = rows_[1] = {};
  }

  [[nodiscard]] MLA_DEVICE const softmax_row& row(int lower) const { return rows_[lower]; }

  /// Whether the tile that starts at token `first` needs mask().
  MLA_DEVICE static bool needs_mask(const stage_header<Config>& header, const visible_by_row<Rows>& visible,
                                    int first, int lane) {
    const auto two = reinterpret_cast<const vec<float, 2>*>(header.mask)[lane];
    const bool all_see = visible.first_row.sees_all(first + tile_tokens);
    return arch::any(two[0] + two[1] != 0.0F || !all_see);
  }

  MLA_DEVICE static void mask(tile_scores& logits, const stage_header<Config>& header,
                              const visible_by_row<Rows>& visible, int first) {
    const auto place = arch::wgmma_layout::fresh();
    const int origin = first - visible.origin();
    const visible_tokens seen[2] = {visible.of(place.row(0)).from(origin),
                                    visible.of(place.row(1)).from(origin)};
    MLA_UNROLL
    for (int i = 0; i < tile_tokens / 2; ++i) {
      const int token = place.column(i);
      logits[i] += header.mask[token] + seen[arch::wgmma_layout::is_lower(i)].bias(token);
    }
  }

  /// Takes over the maxima that the other warpgroup left.
  MLA_DEVICE void follow(vec<float, 2> maxima) {
    rows_[0].raise(maxima[0]);
    rows_[1].raise(maxima[1]);
  }

  /// Returns the factors for the output.
  MLA_DEVICE vec<float, 2> weigh(const tile_scores& logits, tile_weights& weights) {
    const vec<float, 2> largest = own_largest(logits);
    vec<float, 2> factors{1.0F, 1.0F};
    if (arch::any(largest[0] > rows_[0].max + threshold_ || largest[1] > rows_[1].max + threshold_)) {
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower)
        factors[lower] = rows_[lower].raise(across_row(largest[lower], arch::fmax));
    }

    MLA_UNROLL
    for (int word = 0; word < 8; ++word) {
      const int lower = word % 2;
      const float offset = weight_exponent - rows_[lower].max;
      vec<float, 4> four;
      MLA_UNROLL
      for (int j = 0; j < 4; ++j)
        four[j] = arch::exp2(logits[(word / 2 * 8) + (j % 2 * 4) + (2 * lower) + (j / 2)] + offset);
      rows_[lower].sum += (four[0] + four[1]) + (four[2] + four[3]);
      weights[word / 4][word % 4] = arch::pack_fp8(four);
    }
    return factors;
  }

  /// Of a row, over this warpgroup's tiles.
  [[nodiscard]] MLA_DEVICE float joined_sum(int lower) const {
    return across_row(rows_[lower].sum, [](float a, float b) { return a + b; });
  }

 private:
  softmax_row rows_[2];
  float threshold_ = 0.0F;
};

}  // namespace mla::detail::sm90::wgmma_fp8::fast
