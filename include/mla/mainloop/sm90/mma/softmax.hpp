// The mma loop's softmax, which eight warps divide by query rows.
#pragma once

#include <cstdint>

#include "mla/arch/nvidia/vote.hpp"
#include "mla/mainloop/sm90/mma/storage.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::mma {

/// Warp w has every eighth row from row w on, and lane l has tokens 2l and 2l + 1 of those.
template <class Config, int Rows>
class softmax {
  using ops = operands<Config>;
  using exchange = score_exchange<Config, Rows>;
  using scales = block_scales<Config>;
  static constexpr int own_rows = Rows / role_waves;

 public:
  MLA_DEVICE void start(const decode_args<Config>& args, const piece& piece) {
    place_.lane = arch::fresh_lane();
    MLA_UNROLL
    for (visible_tokens& visible : visible_) visible = {};
    if constexpr (Config::sliding_window) window_ = token_window<Config>(args);
    if (arch::uniform(static_cast<int>(mask_of<Config>::hides_any(args, piece.request))) == 0) [[likely]]
      return;
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r)
      visible_[r] = {arch::uniform(visible_to_row(args, piece, (8 * r) + place_.wave).end)};
  }

  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (softmax_row& row : rows_) row = {};
  }

  /// From shared.slice_scores to shared.weights and shared.factors, for the tile that starts at token
  /// `first`.
  MLA_DEVICE void weigh(exchange& shared, const stage_header<Config>& header,
                        const logit_scale<Config>& to_logit, int first) {
    const auto masks = reinterpret_cast<const vec<float, 2>*>(shared.source.mask(header))[place_.lane];
    if constexpr (scales::value_source::factored) shared.source.note_scales(header, place_);
    MLA_UNROLL
    for (int band = 0; band < exchange::bands; ++band) {
      arch::mma_accumulator weights = add_slices(shared, band);
      vec<float, 2> factors;
      MLA_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        const int r = (2 * band) + lower;
        float logits[2];
        MLA_UNROLL
        for (int i = 0; i < 2; ++i) {
          logits[i] = to_logit(weights[lane_place::index(i, lower)],
                               masks[i] + window_.bias(visible_[r].from(first), (2 * place_.lane) + i));
        }
        const auto ceiling = [&](int i) { return scales::ceiling(header, (2 * place_.lane) + i, logits[i]); };
        factors[lower] =
            rows_[r].raise(arch::wave_max(arch::fmax(rows_[r].max, arch::fmax(ceiling(0), ceiling(1)))));
        MLA_UNROLL
        for (int i = 0; i < 2; ++i) weights[lane_place::index(i, lower)] = rows_[r].add(logits[i]);
      }
      store_weights(shared, header, band, weights);
      shared.factors[band][place_.wave] = factors;
    }
  }

  MLA_DEVICE void finish(row_totals<Rows>& shared, float output_scale) {
    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      MLA_UNROLL
      for (int mask = 1; mask < arch::wave_size; mask *= 2)
        rows_[r].sum += arch::shuffle_xor(rows_[r].sum, mask);
    }

    MLA_UNROLL
    for (int r = 0; r < own_rows; ++r) {
      shared.normalisers[r / 2][place_.wave][r % 2] = rows_[r].normaliser() * output_scale;
      shared.lse[r / 2][place_.wave][r % 2] = rows_[r].lse();
    }
  }

 private:
  /// The lane that has this one's rows and tokens in a product; its column is g().
  [[nodiscard]] MLA_DEVICE int product_lane() const { return (4 * place_.wave) + place_.t(); }

  [[nodiscard]] MLA_DEVICE arch::mma_accumulator add_slices(const exchange& shared, int band) const {
    arch::mma_accumulator parts[slices];
    MLA_UNROLL
    for (int slice = 0; slice < slices; ++slice)
      parts[slice] = shared.slice_scores[slice][band][fragment_index(place_.g(), product_lane())];
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) parts[0][i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
    return parts[0];
  }

  /// Two columns make a step of the second product, and each is half of its A operand.
  MLA_DEVICE void store_weights(exchange& shared, const stage_header<Config>& header, int band,
                                const arch::mma_accumulator& weights) const {
    MLA_UNROLL
    for (int copy = 0; copy < scales::weight_copies; ++copy) {
      float factors[2];
      MLA_UNROLL
      for (int i = 0; i < 2; ++i)
        factors[i] = power_of_two(exponents<Config>::weight) *
                     scales::weight_scale(header, (2 * place_.lane) + i, copy);
      arch::mma_a& operand = shared.weights[copy][band][fragment_index(place_.g() / 2, product_lane())];
      reinterpret_cast<vec<std::uint32_t, 2>*>(&operand)[place_.g() % 2] = {
          arch::pack<typename ops::type>(weights[0] * factors[0], weights[1] * factors[1]),
          arch::pack<typename ops::type>(weights[2] * factors[0], weights[3] * factors[1])};
    }
  }

  lane_place place_;
  softmax_row rows_[own_rows];
  visible_tokens visible_[own_rows];
  [[no_unique_address]] token_window<Config> window_;
};

}  // namespace mla::detail::sm90::mma
