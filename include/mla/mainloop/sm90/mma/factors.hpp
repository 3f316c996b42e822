// Exact block scales as bf16 factors, for a loop that multiplies them into the widened cache in each product.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/sm90/mma/value_source.hpp"
#include "mla/mainloop/sm90/widen.hpp"

namespace mla::detail::sm90::mma {

/// A widened element times its factor is its value times 2 to this power, which keeps the factor of any scale
/// below 2^30 finite.
inline constexpr int factored_exponent = -24;

/// The factors of two scales.
template <class Config, class Scale>
MLA_DEVICE std::uint32_t factor_pair(Scale low, Scale high) {
  using ops = operands<Config>;
  constexpr int bias = factored_exponent - element<typename ops::latent_type>::widened_exponent;
  if constexpr (std::is_same_v<Scale, e8m0>) {
    const auto field = [](e8m0 scale) { return static_cast<std::uint32_t>(min(scale.bits + bias, 255)); };
    return (field(low) << 7) | (field(high) << 23);
  } else {
    // No one bf16 is large enough to make up for both widenings.
    constexpr int exponent = bias - element<Scale>::widened_exponent;
    const std::uint32_t widened = ops::template widen<Scale>(low.bits | (std::uint32_t{high.bits} << 16), 0);
    return arch::multiply_bf16(arch::multiply_bf16(widened, bf16_powers(exponent / 2)),
                               bf16_powers(exponent - (exponent / 2)));
  }
}

/// A scorer's factors: those of `Blocks` neighbouring blocks, for token g of each column of its half. It
/// takes them from other lanes two blocks at a time, since it has no registers for more.
template <class Config, int Blocks>
class key_factors {
 public:
  /// `scales` are those of the half's token number `place.lane`.
  template <class Scale>
  MLA_DEVICE key_factors(const Scale* scales, const lane_place& place) : g_(place.g()) {
    MLA_UNROLL
    for (int block = 0; block < Blocks; block += 2)
      own_[block / 2] = factor_pair<Config>(scales[block], scales[min(block + 1, Blocks - 1)]);
  }

  /// Takes an even block and the next.
  MLA_DEVICE void fetch(int block, int column) {
    fetched_[column] =
        static_cast<std::uint32_t>(arch::from_lane(static_cast<int>(own_[block / 2]), (8 * column) + g_));
  }

  /// One of those two, in both halves.
  [[nodiscard]] MLA_DEVICE std::uint32_t of(int odd, int column) const {
    return arch::select_halves(fetched_[column], odd, fetched_[column], odd);
  }

 private:
  int g_;
  std::uint32_t own_[ceil_div(Blocks, 2)];
  std::uint32_t fetched_[half_columns];
};

/// A value source (value_source.hpp): the stage, and the accumulators' factors. The softmax writes those with
/// the weights, and so under the same barriers.
template <class Config>
struct factored_values : staged_values<Config> {
  using ops = operands<Config>;
  static constexpr bool factored = true;
  static constexpr role weigher = role::accumulator;
  static constexpr int wave_blocks = ops::value_width / role_waves / ops::scale_block;

  /// [block][half][t][m] is for tokens 8m + 2t and the next of a half, which is how ldmatrix deals them.
  vec<std::uint32_t, 4> factors[role_waves * wave_blocks][2][4];

  /// Lane l has tokens 2l and 2l + 1, and a warp the blocks of its own output columns.
  MLA_DEVICE void note_scales(const stage_header<Config>& header, const lane_place& place) {
    const auto* even = header.scales(2 * place.lane);
    const auto* odd = header.scales((2 * place.lane) + 1);
    MLA_UNROLL
    for (int i = 0; i < wave_blocks; ++i) {
      const int block = (place.wave * wave_blocks) + i;
      const int stored = min(block, ops::scale_count - 1);  // a tail has none
      factors[block][place.lane / 16][place.t()][place.g() % 4] =
          factor_pair<Config>(even[stored], odd[stored]);
    }
  }
};

}  // namespace mla::detail::sm90::mma
