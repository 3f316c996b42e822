// The form in which the CPU's main loop holds its queries and a step's tokens, and their two products:
//
//   score(logits, column)               logits[t] += token t . query, over `block_columns` from `column` on
//   accumulate(out, keep, column, n)    out[place_of(i)] = keep * that + the sum of weights[t] * value i of
//                                       token t, for the same columns and the first n tokens
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "mla/cpu/rows.hpp"
#include "mla/cpu/simd.hpp"

namespace mla::detail::host {

/// Short sums keep the rounding of large logits within the contract.
inline constexpr std::size_t block_columns = 32;

/// Any format, as floats.
template <class Config>
class float_operands {
 public:
  static constexpr std::size_t step_tokens = 16;

  explicit float_operands(instructions set) : set_(set) {}

  static constexpr std::size_t place_of(std::size_t i) { return i; }

  void set_query(std::size_t row, const float* values) {
    for (std::size_t i = 0; i < queries_.size(); ++i) queries_[i][row] = values[i];
  }

  void set_token(std::size_t t, const cache_reader auto& reader, row_location row) {
    float* values = &tokens_[t * stride];
    if constexpr (has_extra<Config>) {
      if (row.extra)
        return run_kernel<row_reader<extra_config<Config>>>(set_, &reader.extra_planes(), row, values);
    }
    run_kernel<row_reader<Config>>(set_, &reader.planes(), row, values);
  }

  void set_weights(const lanes* weights, std::size_t /*tokens*/) { weights_ = weights; }

  void score(lanes* logits, std::size_t column) const {
    run_kernel<product<stride, 1>>(set_, logits, &keep_all, &tokens_[column], &queries_[column], step_tokens,
                                   block_columns);
  }

  void accumulate(lanes* out, const lanes& keep, std::size_t column, std::size_t tokens) const {
    run_kernel<product<1, stride>>(set_, out + column, &keep, &tokens_[column], weights_, block_columns,
                                   tokens);
  }

 private:
  /// The widest row and a line more: an odd number of lines spreads the tokens over the sets of the L1 cache.
  static constexpr std::size_t stride = 592;
  static_assert(row_layout<Config>::key_width <= stride);

  std::array<lanes, row_layout<Config>::key_width> queries_{};
  alignas(64) std::array<float, step_tokens * stride> tokens_{};
  const lanes* weights_ = nullptr;
  instructions set_;
};

}  // namespace mla::detail::host
