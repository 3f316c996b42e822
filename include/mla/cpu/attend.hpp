// The CPU's main loop: one tile of query rows against a range of cached tokens.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>

#include "mla/cpu/operands.hpp"
#include "mla/cpu/steps.hpp"
#include "mla/mask/mask.hpp"

namespace mla::detail::host {

/// Normalised and scaled. A row that saw no token has zeros and -inf; a corrupt one has NaN in both.
template <class Config>
struct row_result {
  std::array<float, row_layout<Config>::value_width> values;
  float lse;  // in base 2
};

/// Lives on the stack, and takes up to 110 KiB of it.
template <class Config, class Operands>
class attention {
 public:
  attention(const decode_args<Config>& args, const piece& piece, instructions set)
      : operands_(set), args_(args), set_(set) {
    next_.corrupt = piece.request.tokens.corrupt != 0;
    next_.locate(reader_of(args), piece, piece.begin);
    prefetcher(args, next_.rows.data(), next_.count).finish();
    load_queries(piece);
    softmax_.largest.fill(lowest_logit);
    while (next_.count > 0 && !next_.corrupt) {
      now_ = next_;
      next_.locate(reader_of(args), piece, now_.end);
      prefetcher ahead(args, next_.rows.data(), next_.count);
      operands_.set_tokens(reader_of(args), now_.rows.data(), now_.count);
      operands_.score(weights_.data(), now_.count, ahead);
      mask();
      weigh();
      operands_.accumulate(weights_.data(), softmax_.keep, now_.count, ahead);
    }
  }

  /// `index` counts from the piece's first row.
  [[nodiscard]] row_result<Config> result(int index) const {
    const auto row = static_cast<std::size_t>(index);
    const double sum = next_.corrupt ? not_a_number : sum_[row];
    const double factor = sum == 0 ? 0 : reader_of(args_).scale() / sum;
    row_result<Config> result;
    operands_.read_output(row, result.values.data());
    run_kernel<scale_values<float, value_width>>(set_, result.values.data(), factor, result.values.data());
    result.lse = static_cast<float>(softmax_.largest[row] + std::log2(sum));
    return result;
  }

 private:
  static constexpr std::size_t value_width = row_layout<Config>::value_width;
  static constexpr std::size_t step_tokens = Operands::step_tokens;
  static constexpr float lowest_logit = -3.0e38F;  // finite, so that masked tokens never compute -inf - -inf

  void load_queries(const piece& piece) {
    for (int index = 0; index < tile_rows; ++index) {
      const auto row = static_cast<std::size_t>(index);
      visible_[row] = visible_to_row(args_, piece, index);
      if (index >= piece.rows) continue;
      const query_row place = query_row_of(args_, piece, index);
      const auto* rope = Config::rope > 0 ? args_.q.rope.row(place.token, place.head) : nullptr;
      operands_.set_query(row, args_.q.latent.row(place.token, place.head), rope);
    }
  }

  /// Turns the scores into masked logits, in base 2.
  void mask() {
    const float factor = args_.sm_scale * scale_or_one(args_.q.scale) * reader_of(args_).scale();
    const token_window<Config> window(args_);
    run_kernel<scale_logits<Config::logit_cap>>(set_, weights_.data(), now_.count, factor, args_.logit_cap);
    // The first row is the first to be blind to a new token, and the last to an old one.
    const auto all_see = [&](int token) {
      return visible_.front().sees(token) && !window.has_passed(visible_.back(), token);
    };
    if (all_see(now_.tokens.front()) && all_see(now_.tokens[now_.count - 1])) return;
    for (std::size_t t = 0; t < now_.count; ++t) {
      const int token = now_.tokens[t];
      if (all_see(token)) continue;
      for (std::size_t row = 0; row < tile_rows; ++row) {
        if (!visible_[row].sees(token) || window.has_passed(visible_[row], token))
          weights_[t][row] = -infinity;
      }
    }
  }

  void weigh() {
    run_kernel<softmax_rows>(set_, &softmax_, weights_.data(), now_.count);
    for (std::size_t row = 0; row < tile_rows; ++row) {
      sum_[row] = (sum_[row] * softmax_.keep[row]) + softmax_.sum[row];
    }
  }

  Operands operands_;
  std::array<lanes, step_tokens> weights_;  // first the scores, then the logits
  softmax_rows softmax_;
  std::array<double, tile_rows> sum_{};
  std::array<visible_tokens, tile_rows> visible_;
  step<step_tokens> now_;
  step<step_tokens> next_;

  const decode_args<Config>& args_;
  instructions set_;
};

}  // namespace mla::detail::host
