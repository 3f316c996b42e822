// The two forms in which the CPU's main loop holds its queries and a step's tokens, and their two products:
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

template <class Config>
concept multiplies_as_pairs =
    MLA_X86 != 0 && !has_extra<Config> && std::is_same_v<typename Config::query, bf16> &&
    std::is_same_v<typename Config::cache, bf16>;

/// A bf16 query and cache as they are, for instructions::avx512_bf16. Weights are rounded to bf16, as on a
/// GPU.
template <class Config>
class pair_operands {
 public:
  static constexpr std::size_t step_tokens = 32;

  explicit pair_operands(instructions /*set*/) {}

  static constexpr std::size_t place_of(std::size_t i) {
    const std::size_t in_block = i % block_columns;
    return i - in_block + (in_block % 2 * block_columns / 2) + (in_block / 2);
  }

  void set_query(std::size_t row, const float* values) {
    for (std::size_t i = 0; i < queries_.size(); ++i) {
      queries_[i][row] =
          detail::bit_cast<bf16_pair>(values[2 * i]) >> 16 | detail::bit_cast<bf16_pair>(values[(2 * i) + 1]);
    }
  }

  void set_token(std::size_t t, const cache_reader auto& reader, row_location row) {
    const cache_view<bf16>& cache = reader.planes();
    bf16_pair* key = &keys_[t * key_stride];
    std::memcpy(key, cache.latent.row(row.page, row.offset), Config::latent * sizeof(bf16));
    if constexpr (Config::rope > 0) {
      std::memcpy(key + (Config::latent / 2), cache.rope.row(row.page, row.offset),
                  Config::rope * sizeof(bf16));
    }
  }

  void set_weights(lanes* weights, std::size_t tokens) {
    if (tokens % 2 == 1) {
      weights[tokens] = {};
      std::memset(&keys_[tokens * key_stride], 0, key_stride * sizeof(bf16_pair));
    }
    with_avx512<pair_weights>(weights, weights_.data(), (tokens + 1) / 2);
  }

  void score(lanes* logits, std::size_t column) const {
    with_avx512<product<key_stride, 1>>(logits, &keep_all, &keys_[column / 2], &queries_[column / 2],
                                        step_tokens, block_columns / 2);
  }

  void accumulate(lanes* out, const lanes& keep, std::size_t column, std::size_t tokens) const {
    const std::size_t pairs = (tokens + 1) / 2;
    alignas(64) std::array<bf16_pair, step_tokens / 2 * block_columns> values;
    with_avx512<pair_values>(&keys_[column / 2], values.data(), pairs);
    with_avx512<product<1, block_columns>>(out + column, &keep, values.data(), weights_.data(), block_columns,
                                           pairs);
  }

 private:
  static constexpr std::size_t key_stride = 304;  // an odd number of lines, as above
  static_assert(row_layout<Config>::key_width <= 2 * key_stride);

  // The second product's depth is along the tokens, so these two kernels pair each even token with the next.
  struct pair_weights {
    template <class Simd>
    [[gnu::always_inline]] static void run(const lanes* weights, lanes_of<bf16_pair>* paired,
                                           std::size_t pairs) {
      for (; pairs > 0; --pairs, ++paired, weights += 2) {
        for (std::size_t row = 0; row < tile_rows; ++row) {
          (*paired)[row] = bf16_pair{from_float<bf16>(weights[0][row]).bits} |
                           bf16_pair{from_float<bf16>(weights[1][row]).bits} << 16;
        }
      }
    }
  };

  /// Leaves a block's even columns before its odd ones, which needs no shuffle.
  struct pair_values {
    template <class Simd>
    [[gnu::always_inline]] static void run(const bf16_pair* keys, bf16_pair* paired, std::size_t pairs) {
      static_assert(block_columns == 2 * simd_width<Simd>);
      for (; pairs > 0; --pairs, paired += block_columns, keys += 2 * key_stride) {
        typename Simd::words first;
        typename Simd::words second;
        copy_vector(first, keys[0]);
        copy_vector(second, keys[key_stride]);
        const typename Simd::words even = (first & 0xFFFFU) | second << 16;
        const typename Simd::words odd = first >> 16 | (second & 0xFFFF0000U);
        copy_vector(paired[0], even);
        copy_vector(paired[block_columns / 2], odd);
      }
    }
  };

  std::array<lanes_of<bf16_pair>, row_layout<Config>::key_width / 2> queries_{};
  std::array<lanes_of<bf16_pair>, step_tokens / 2> weights_;
  alignas(64) std::array<bf16_pair, step_tokens * key_stride> keys_{};
};

}  // namespace mla::detail::host
