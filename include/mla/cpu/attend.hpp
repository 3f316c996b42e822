// The CPU's main loop: one tile of query rows against a range of cached tokens, in fp32.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include "mla/cpu/rows.hpp"
#include "mla/cpu/simd.hpp"
#include "mla/mask/mask.hpp"

namespace mla::detail::host {

/// Normalised and scaled. A row that saw no token has zeros and -inf; a corrupt one has NaN in both.
template <class Config>
struct row_result {
  std::array<float, row_layout<Config>::value_width> values;
  float lse;  // in base 2
};

/// Lives on the stack, and takes about 110 KiB of it.
template <class Config>
class attention {
 public:
  attention(const decode_args<Config>& args, const piece& piece) : args_(args) {
    visible_.fill({0});  // for the rows that the piece leaves unused
    load_queries(piece);
    max_.fill(lowest_logit);
    corrupt_ = piece.request.tokens.corrupt != 0;
    for (int token = piece.begin; token < piece.end && !corrupt_;) {
      token = load_tokens(piece, token);
      score();
      weigh();
      multiply_add(out_.data(), {cached_.data(), 1, width}, weights_.data(), value_width, loaded_);
    }
  }

  /// `index` counts from the piece's first row.
  [[nodiscard]] row_result<Config> result(int index) const {
    const auto row = static_cast<std::size_t>(index);
    const double sum = corrupt_ ? not_a_number : sum_[row];
    const auto factor = static_cast<float>(sum == 0 ? 0 : reader_of(args_).scale() / sum);
    row_result<Config> result;
    for (std::size_t i = 0; i < result.values.size(); ++i) result.values[i] = out_[i][row] * factor;
    result.lse = static_cast<float>(max_[row] + std::log2(sum));
    return result;
  }

 private:
  static constexpr std::size_t width = row_layout<Config>::key_width;
  static constexpr std::size_t value_width = row_layout<Config>::value_width;
  static constexpr std::size_t step_tokens = 16;
  static constexpr float lowest_logit = -3.0e38F;  // finite, so that masked tokens never compute -inf - -inf

  void load_queries(const piece& piece) {
    for (int index = 0; index < piece.rows; ++index) {
      const auto row = static_cast<std::size_t>(index);
      const query_row place = query_row_of(args_, piece, index);
      std::array<float, width> values;
      read_values<Config::latent>(args_.q.latent.row(place.token, place.head), values.data());
      if constexpr (Config::rope > 0) {
        read_values<Config::rope>(args_.q.rope.row(place.token, place.head), &values[Config::latent]);
      }
      for (std::size_t i = 0; i < width; ++i) queries_[i][row] = values[i];
      visible_[row] = visible_to_row(args_, piece, index);
    }
  }

  /// Reads rows from `token` on, passing over those that the table leaves out. Returns where it stopped.
  int load_tokens(const piece& piece, int token) {
    const auto reader = reader_of(args_);
    for (loaded_ = 0; loaded_ < step_tokens && token < piece.end; ++token) {
      const row_location row = reader.locate(
          piece.request.tokens, reader.entry(piece.request.tokens, token, piece.end), token, piece.end);
      if (row.state == row_state::corrupt) corrupt_ = true;
      if (row.state != row_state::present) continue;
      read_located_row<Config>(reader, row, &cached_[loaded_ * width]);
      tokens_[loaded_++] = token;
    }
    return token;
  }

  /// Leaves the masked logits, in base 2, in weights_.
  void score() {
    constexpr std::size_t block = 32;  // short sums keep the rounding of large logits within the contract
    weights_ = {};
    for (std::size_t i = 0; i < width; i += block) {
      multiply_add(weights_.data(), {&cached_[i], width, 1}, &queries_[i], loaded_, block);
    }
    const float factor = args_.sm_scale * scale_or_one(args_.q.scale) * reader_of(args_).scale();
    const token_window<Config> window(args_);
    for (std::size_t t = 0; t < loaded_; ++t) {
      for (std::size_t row = 0; row < tile_rows; ++row) {
        float logit = weights_[t][row] * factor;
        if constexpr (Config::logit_cap) logit = args_.logit_cap * std::tanh(logit / args_.logit_cap);
        const bool seen = visible_[row].sees(tokens_[t]) && !window.has_passed(visible_[row], tokens_[t]);
        weights_[t][row] = seen ? logit * log2_e : -infinity;
      }
    }
  }

  /// Turns the logits into weights under the running maximum.
  void weigh() {
    for (std::size_t row = 0; row < tile_rows; ++row) {
      float largest = max_[row];
      for (std::size_t t = 0; t < loaded_; ++t) largest = std::max(largest, weights_[t][row]);
      if (largest > max_[row] && sum_[row] != 0) rescale(row, std::exp2(max_[row] - largest));
      max_[row] = largest;
      for (std::size_t t = 0; t < loaded_; ++t) {
        weights_[t][row] = std::exp2(weights_[t][row] - largest);
        sum_[row] += weights_[t][row];
      }
    }
  }

  void rescale(std::size_t row, float factor) {
    sum_[row] *= factor;
    for (lanes& column : out_) column[row] *= factor;
  }

  std::array<lanes, width> queries_{};
  std::array<lanes, value_width> out_{};
  std::array<lanes, step_tokens> weights_{};
  lanes max_{};
  std::array<double, tile_rows> sum_{};
  std::array<visible_tokens, tile_rows> visible_;

  std::array<float, step_tokens * width> cached_{};  // [loaded_, width]
  std::array<int, step_tokens> tokens_{};
  std::size_t loaded_ = 0;

  const decode_args<Config>& args_;
  bool corrupt_ = false;
};

}  // namespace mla::detail::host
