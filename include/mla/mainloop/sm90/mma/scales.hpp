// How the mma loop applies each kind of block scale. A `block_scales` has:
//
//   value_source           see value_source.hpp
//   cache_exponent<T>      the products see an element of type T times 2 to this power
//   weight_range           the powers of two that the weights must keep free for a scale
//   plain_scores           whether score() leaves the dot products themselves, with no exponent
//   score(slice, scores, tile, header, source)
//                          adds up the parts of a slice_scorer, and applies the scales in between
//   weight_copies          each copy of the weights serves some of the output's columns
//   copy_for(column)
//   weight_scale(header, token, copy)
//   ceiling(header, token, logit)
//                          what a row's maximum is raised to if that token has the largest
#pragma once

#include <cstdint>

#include "mla/arch/nvidia/vote.hpp"
#include "mla/mainloop/sm90/mma/factors.hpp"
#include "mla/mainloop/sm90/mma/formats.hpp"
#include "mla/mainloop/sm90/mma/value_source.hpp"
#include "mla/softmax/online.hpp"

namespace mla::detail::sm90::mma {

template <class Config, scale_kind Kind = operands<Config>::scales>
struct block_scales;

/// For slice_scorer's add_latent() and add_rope(): leaves the widened keys as they are.
struct keep_keys {
  template <class Pairs>
  MLA_DEVICE void operator()(int /*span*/, int /*column*/, Pairs& /*pairs*/) const {}
};

/// One copy of the weights, which holds no scale.
template <class Config>
struct unscaled_weights {
  static constexpr int weight_range = 0;
  static constexpr int weight_copies = 1;

  MLA_DEVICE static int copy_for(int /*column*/) { return 0; }
  MLA_DEVICE static float weight_scale(const stage_header<Config>& /*header*/, int /*token*/, int /*copy*/) {
    return 1.0F;
  }
  MLA_DEVICE static float ceiling(const stage_header<Config>& /*header*/, int /*token*/, float logit) {
    return logit;
  }
};

template <class Config>
struct block_scales<Config, scale_kind::none> : unscaled_weights<Config> {
  using value_source = staged_values<Config>;
  template <class T>
  static constexpr int cache_exponent = element<T>::widened_exponent + operands<Config>::tile_exponent;
  static constexpr bool plain_scores = false;

  template <class Slice, int Bands>
  MLA_DEVICE static void score(const Slice& slice, half_scores<Bands>& scores, const cache_tile<Config>& tile,
                               const stage_header<Config>& /*header*/, value_source& /*source*/) {
    slice.add_latent(scores, tile, keep_keys{});
    slice.add_rope(scores, tile, keep_keys{});
    slice.undo_query_fit(scores);
  }
};

/// The scales go into the scores, and into the weights before those are rounded: one copy for each block.
template <class Config>
struct block_scales<Config, scale_kind::arbitrary> {
  using ops = operands<Config>;
  using value_source = staged_values<Config>;
  template <class T>
  static constexpr int cache_exponent = element<T>::widened_exponent;
  static constexpr int weight_range = 24;
  static constexpr bool plain_scores = true;
  static constexpr int weight_copies = max(ops::scale_count, 1);

  /// A rope part that has no scale is bf16, and so has no exponent either.
  template <class Slice, int Bands>
  MLA_DEVICE static void score(const Slice& slice, half_scores<Bands>& scores, const cache_tile<Config>& tile,
                               const stage_header<Config>& header, value_source& /*source*/) {
    slice.add_latent(scores, tile, keep_keys{});
    if constexpr (!ops::scaled_rope) apply(slice, scores, header);
    slice.add_rope(scores, tile, keep_keys{});
    if constexpr (ops::scaled_rope) apply(slice, scores, header);
  }

  MLA_DEVICE static int copy_for(int column) { return weight_copies == 1 ? 0 : column / ops::scale_block; }
  MLA_DEVICE static float weight_scale(const stage_header<Config>& header, int token, int copy) {
    return header.scales(token)[copy];
  }
  MLA_DEVICE static float ceiling(const stage_header<Config>& header, int token, float logit) {
    return scaled_ceiling<arch::fast_math, weight_copies>(logit, weight_scale(header, token, 0));
  }

 private:
  /// The slice lies within one block.
  template <class Slice, int Bands>
  MLA_DEVICE static void apply(const Slice& slice, half_scores<Bands>& scores,
                               const stage_header<Config>& header) {
    MLA_UNROLL
    for (int i = 0; i < 2 * half_columns; ++i) {
      const int token = slice.first_token() + (i / 2 * 8) + (2 * slice.place().t()) + (i % 2);
      const float scale = header.scales(token)[copy_for(slice.first_value(0))] * slice.unit();
      MLA_UNROLL
      for (int row = 0; row < 2 * Bands; ++row)
        scores[row / 2][i / 2][lane_place::index(i % 2, row % 2)] *= scale;
    }
  }
};

/// The scales of a warp's `Spans` spans, each of which has one. Lane l holds those of the half's token l.
///
/// One multiplication by the scale times 2^Bias is exact as long as that factor fits in bf16. Larger scales,
/// which no model has, take a second.
template <int Spans, int Bias>
class span_scales {
  static constexpr int largest_code = 254 - Bias;

 public:
  MLA_DEVICE void set(int span, e8m0 scale) {
    codes_[span] = scale.bits;
    largest_ = max(largest_, int{scale.bits});
  }

  [[nodiscard]] MLA_DEVICE bool any_is_large() const { return arch::any(largest_ > largest_code); }

  template <bool MayBeLarge>
  MLA_DEVICE void apply(int span, int token, vec<std::uint32_t, 4>& pairs) const {
    const int code = MayBeLarge ? min(codes_[span], largest_code) : codes_[span];
    multiply(pairs, code + Bias, token);
    if constexpr (MayBeLarge) multiply(pairs, codes_[span] - code + 127, token);
  }

 private:
  MLA_DEVICE static void multiply(vec<std::uint32_t, 4>& pairs, int exponent_bits, int token) {
    const auto factors = static_cast<std::uint32_t>(arch::from_lane(exponent_bits * 0x800080, token));
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = arch::multiply_bf16(pairs[i], factors);
  }

  int codes_[Spans];
  int largest_ = 0;
};

/// The scales go into the widened keys, and again into the widened values. Passing those on, as MXFP4 does,
/// would leave rows of 8 bits no room for two stages.
template <class Config>
  requires(is_scaled_value_row<Config>())
struct block_scales<Config, scale_kind::exact> : unscaled_weights<Config> {
  using ops = operands<Config>;
  using value_source = factored_values<Config>;
  template <class T>
  static constexpr int cache_exponent = factored_exponent;
  static constexpr bool plain_scores = false;

  template <class Slice, int Bands>
  MLA_DEVICE static void score(const Slice& slice, half_scores<Bands>& scores, const cache_tile<Config>& tile,
                               const stage_header<Config>& header, value_source& /*source*/) {
    constexpr int blocks = Slice::spans * Slice::span_stride / ops::scale_block;
    const lane_place& place = slice.place();
    key_factors<Config, blocks> factors(
        header.scales(slice.first_token() + place.lane) + (slice.first_value(0) / ops::scale_block), place);
    slice.add_latent(scores, tile, [&](int span, int column, auto& pairs) {
      const int block = span * Slice::span_stride / ops::scale_block;
      if (span * Slice::span_stride % (2 * ops::scale_block) == 0) factors.fetch(block, column);
      // Where a span is two blocks, a lane's values are the t-th quarter of it.
      const int odd = Slice::span_values > ops::scale_block ? place.t() / 2 : block % 2;
      multiply(pairs, factors.of(odd, column));
    });
    if constexpr (ops::has_tail) {
      slice.add_rope(scores, tile, [](int /*span*/, int /*column*/, auto& pairs) {
        multiply(pairs, bf16_powers(factored_exponent));
      });
    }
  }

 private:
  template <int Count>
  MLA_DEVICE static void multiply(vec<std::uint32_t, Count>& pairs, std::uint32_t factors) {
    MLA_UNROLL
    for (int i = 0; i < Count; ++i) pairs[i] = arch::multiply_bf16(pairs[i], factors);
  }
};

/// MXFP4's scales go into the widened values. Those are then too slow to widen twice, so the scorers pass
/// them on.
template <class Config>
  requires(!is_scaled_value_row<Config>())
struct block_scales<Config, scale_kind::exact> : unscaled_weights<Config> {
  using ops = operands<Config>;
  using value_source = widened_values<Config>;
  template <class T>
  static constexpr int cache_exponent = -24;
  static constexpr bool plain_scores = false;

  /// A span is one block.
  template <class Slice, int Bands>
  MLA_DEVICE static void score(const Slice& slice, half_scores<Bands>& scores, const cache_tile<Config>& tile,
                               const stage_header<Config>& header, value_source& source) {
    using element_type = typename ops::latent_type;
    span_scales<Slice::spans + 1, cache_exponent<element_type> - element<element_type>::widened_exponent>
        scales;
    const auto* stored = header.scales(slice.first_token() + slice.place().lane);
    MLA_UNROLL
    for (int i = 0; i <= Slice::spans; ++i) {
      const int first = i == Slice::spans && slice.has_rope() ? slice.first_rope_value()
                                                              : slice.first_value(i % Slice::spans);
      scales.set(i, stored[first / ops::scale_block]);
    }
    if (scales.any_is_large()) {
      add_scaled<true>(slice, scores, tile, header, scales, source);
    } else {
      add_scaled<false>(slice, scores, tile, header, scales, source);
    }
  }

 private:
  template <bool MayBeLarge, class Slice, int Bands, class Scales>
  MLA_DEVICE static void add_scaled(const Slice& slice, half_scores<Bands>& scores,
                                    const cache_tile<Config>& tile, const stage_header<Config>& header,
                                    const Scales& scales, value_source& source) {
    const int token = slice.first_token();
    const lane_place& place = slice.place();
    source.masks[token + place.lane] = header.mask[token + place.lane];
    const arch::shared_address own =
        source.values(tile) +
        cache_tile<Config>::latent_offset(token + (place.lane % 8),
                                          (slice.slice() * Slice::spans * 4) + (place.lane / 8));
    const auto scale = [&](int span, int column, auto& pairs) {
      scales.template apply<MayBeLarge>(span, (8 * column) + place.g(), pairs);
    };
    slice.add_latent(scores, tile, [&](int span, int column, auto& pairs) {
      scale(span, column, pairs);
      arch::stmatrix(cache_tile<Config>::next_chunk(own, 4 * span) + (8 * column * arch::block_row_bytes),
                     pairs);
    });
    slice.add_rope(scores, tile, scale);
  }
};

/// The powers of two that each operand and sum carries. Where the cache's are near the end of fp32's range, q
/// and the weights are scaled up to meet them.
template <class Config>
struct exponents {
  using ops = operands<Config>;
  using scales = block_scales<Config>;
  using latent_type = typename ops::latent_type;

  /// Of the part of q that meets elements of type T.
  template <class T>
  static constexpr int query =
      (scales::template cache_exponent<T>) < -64 && !ops::template converts_keys<T> ? 64 : 0;
  static constexpr int value = scales::template cache_exponent<latent_type>;
  /// Of the products with the latent part, and of what the softmax gets.
  static constexpr int product = ops::template converts_keys<latent_type> ? 0 : value + query<latent_type>;
  static constexpr int score = scales::plain_scores ? 0 : product;
  static constexpr int weight = value >= -64 ? ops::weight_exponent : 112 - scales::weight_range;
  static constexpr int output = value + weight;
};

}  // namespace mla::detail::sm90::mma
