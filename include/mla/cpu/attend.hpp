// The CPU's main loop: one tile of query rows against a range of cached tokens.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include "mla/cpu/operands.hpp"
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
      : operands_(set), args_(args), set_(set), corrupt_(piece.request.tokens.corrupt != 0) {
    load_queries(piece);
    softmax_.largest.fill(lowest_logit);
    for (int token = locate_next(piece, piece.begin); next_.count > 0 && !corrupt_;) {
      load_next();
      token = locate_next(piece, token);
      score();
      mask();
      weigh();
      accumulate();
    }
  }

  /// `index` counts from the piece's first row.
  [[nodiscard]] row_result<Config> result(int index) const {
    const auto row = static_cast<std::size_t>(index);
    const double sum = corrupt_ ? not_a_number : sum_[row];
    const double factor = sum == 0 ? 0 : reader_of(args_).scale() / sum;
    row_result<Config> result;
    for (std::size_t i = 0; i < value_width; ++i)
      result.values[i] = static_cast<float>(out_[Operands::place_of(i)][row] * factor);
    result.lse = static_cast<float>(softmax_.largest[row] + std::log2(sum));
    return result;
  }

 private:
  using layout = row_layout<Config>;
  static constexpr std::size_t width = layout::key_width;
  static constexpr std::size_t value_width = layout::value_width;
  static constexpr std::size_t step_tokens = Operands::step_tokens;
  static constexpr float lowest_logit = -3.0e38F;  // finite, so that masked tokens never compute -inf - -inf

  /// The tokens of one step, without those that the table leaves out.
  struct step {
    std::array<int, step_tokens> tokens;
    std::array<row_location, step_tokens> rows;
    std::size_t count;
  };

  void load_queries(const piece& piece) {
    for (int index = 0; index < tile_rows; ++index) {
      const auto row = static_cast<std::size_t>(index);
      visible_[row] = visible_to_row(args_, piece, index);
      if (index >= piece.rows) continue;
      const query_row place = query_row_of(args_, piece, index);
      std::array<float, width> values;
      read_values<Config::latent>(args_.q.latent.row(place.token, place.head), values.data());
      if constexpr (Config::rope > 0) {
        read_values<Config::rope>(args_.q.rope.row(place.token, place.head), &values[Config::latent]);
      }
      operands_.set_query(row, values.data());
    }
  }

  /// Finds the rows of the step that starts at `token`, and returns where it ends.
  int locate_next(const piece& piece, int token) {
    const auto reader = reader_of(args_);
    for (next_.count = 0; next_.count < step_tokens && token < piece.end && !corrupt_; ++token) {
      const row_location row = reader.locate(
          piece.request.tokens, reader.entry(piece.request.tokens, token, piece.end), token, piece.end);
      corrupt_ = row.state == row_state::corrupt;
      if (row.state != row_state::present) continue;
      next_.tokens[next_.count] = token;
      next_.rows[next_.count++] = row;
    }
    return token;
  }

  void load_next() {
    now_ = next_;
    for (std::size_t t = 0; t < now_.count; ++t) operands_.set_token(t, reader_of(args_), now_.rows[t]);
  }

  /// Each block of the two products starts on its share of the next step's rows. Asked for all at once, they
  /// would fill the core's queue of misses, and it would wait for them.
  [[gnu::always_inline]] void prefetch_next(std::size_t column) const {
    const auto first_of = [](std::size_t at) { return at * step_tokens / (width + value_width); };
    for (std::size_t t = first_of(column); t < std::min(first_of(column + block_columns), next_.count); ++t) {
      const row_source row = reader_of(args_).source(next_.rows[t]);
      if (has_extra<Config> && next_.rows[t].extra) {
        prefetch_row<extra_config<Config>>(row);
      } else {
        prefetch_row<Config>(row);
      }
    }
  }

  void score() {
    weights_ = {};
    for (std::size_t column = 0; column < width; column += block_columns) {
      prefetch_next(column);
      operands_.score(weights_.data(), column);
    }
  }

  /// Turns the scores into masked logits, in base 2.
  void mask() {
    const float factor = args_.sm_scale * scale_or_one(args_.q.scale) * reader_of(args_).scale();
    const token_window<Config> window(args_);
    for (std::size_t t = 0; t < now_.count; ++t) {
      for (float& logit : weights_[t]) {
        logit *= factor;
        if constexpr (Config::logit_cap) logit = args_.logit_cap * std::tanh(logit / args_.logit_cap);
        logit *= log2_e;
      }
      // The first row is the first to be blind to a new token, and the last to an old one.
      const int token = now_.tokens[t];
      if (visible_.front().sees(token) && !window.has_passed(visible_.back(), token)) continue;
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
    operands_.set_weights(weights_.data(), now_.count);
  }

  void accumulate() {
    for (std::size_t column = 0; column < value_width; column += block_columns) {
      prefetch_next(width + column);
      operands_.accumulate(out_.data(), softmax_.keep, column, now_.count);
    }
  }

  Operands operands_;
  std::array<lanes, value_width> out_{};
  std::array<lanes, step_tokens> weights_;  // first the scores, then the logits
  softmax_rows softmax_;
  std::array<double, tile_rows> sum_{};
  std::array<visible_tokens, tile_rows> visible_;
  step now_;
  step next_{};

  const decode_args<Config>& args_;
  instructions set_;
  bool corrupt_;
};

}  // namespace mla::detail::host
