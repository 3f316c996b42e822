// The forms in which the CPU's main loop holds its queries, a step's tokens and its sums, and their products.
// tile_operands.hpp has a third. A step of n tokens calls these in order:
//
//   set_tokens(reader, rows, n)
//   score(logits, n, ahead)               logits[t] = token t . query
//   accumulate(weights, keep, n, ahead)   output = keep * output + the sum of weights[t] * token t
//
// The products call ahead.advance(count) after each small block, with the number of cached values that it
// covered.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "mla/cpu/rows.hpp"
#include "mla/cpu/simd.hpp"

namespace mla::detail::host {

/// Short sums keep the rounding of large logits within the contract.
inline constexpr std::size_t block_columns = 32;

/// A token of either cache, as floats.
template <class Config>
void read_token(instructions set, const cache_reader auto& reader, row_location row, float* values) {
  if constexpr (has_extra<Config>) {
    if (row.extra)
      return run_kernel<row_reader<extra_config<Config>>>(set, &reader.extra_planes(), row, values);
  }
  run_kernel<row_reader<Config>>(set, &reader.planes(), row, values);
}

/// Any format, as floats.
template <class Config>
class float_operands {
 public:
  static constexpr std::size_t step_tokens = 16;

  explicit float_operands(instructions set) : set_(set) {}

  void set_query(std::size_t row, const Config::query* latent, const Config::query* rope) {
    std::array<float, row_layout<Config>::key_width> values;
    read_values<Config::latent>(latent, values.data());
    if constexpr (Config::rope > 0) read_values<Config::rope>(rope, &values[Config::latent]);
    for (std::size_t i = 0; i < queries_.size(); ++i) queries_[i][row] = values[i];
  }

  void set_tokens(const cache_reader auto& reader, const row_location* rows, std::size_t tokens) {
    for (std::size_t t = 0; t < tokens; ++t) read_token<Config>(set_, reader, rows[t], &tokens_[t * stride]);
  }

  void score(lanes* logits, std::size_t /*tokens*/, auto& ahead) const {
    std::fill_n(logits, step_tokens, lanes{});
    for (std::size_t column = 0; column < queries_.size(); column += block_columns) {
      run_kernel<product<stride, 1>>(set_, logits, &keep_all, &tokens_[column], &queries_[column],
                                     step_tokens, block_columns);
      ahead.advance(step_tokens * block_columns);
    }
  }

  void accumulate(const lanes* weights, const lanes& keep, std::size_t tokens, auto& ahead) {
    for (std::size_t column = 0; column < out_.size(); column += block_columns) {
      run_kernel<product<1, stride>>(set_, &out_[column], &keep, &tokens_[column], weights, block_columns,
                                     tokens);
      ahead.advance(step_tokens * block_columns);
    }
  }

  void read_output(std::size_t row, float* values) const {
    for (std::size_t i = 0; i < out_.size(); ++i) values[i] = out_[i][row];
  }

 private:
  /// The widest row and a line more: an odd number of lines spreads the tokens over the sets of the L1 cache.
  static constexpr std::size_t stride = 592;
  static_assert(row_layout<Config>::key_width <= stride);

  std::array<lanes, row_layout<Config>::key_width> queries_{};
  alignas(64) std::array<float, step_tokens * stride> tokens_{};
  std::array<lanes, row_layout<Config>::value_width> out_{};
  instructions set_;
};

template <class Config>
concept stored_as_pairs = !has_extra<Config> && std::is_same_v<typename Config::query, bf16> &&
                          std::is_same_v<typename Config::cache, bf16>;

/// The queries of such a config: [pair of columns, row].
template <class Config>
struct query_pairs : std::array<lanes_of<bf16_pair>, row_layout<Config>::key_width / 2> {
  void set(std::size_t row, const bf16* latent, const bf16* rope) {
    for (std::size_t i = 0; i < Config::latent; i += 2)
      std::memcpy(&(*this)[i / 2][row], latent + i, sizeof(bf16_pair));
    for (std::size_t i = Config::latent; i < 2 * this->size(); i += 2)
      std::memcpy(&(*this)[i / 2][row], rope + (i - Config::latent), sizeof(bf16_pair));
  }
};

/// A bf16 query and cache as they are, for instructions::avx512_bf16. Weights are rounded to bf16, as on a
/// GPU.
template <class Config>
class pair_operands {
 public:
  static constexpr std::size_t step_tokens = 32;

  explicit pair_operands(instructions /*set*/) {}

  void set_query(std::size_t row, const bf16* latent, const bf16* rope) { queries_.set(row, latent, rope); }

  void set_tokens(const cache_reader auto& reader, const row_location* rows, std::size_t tokens) {
    const cache_view<bf16>& cache = reader.planes();
    for (bf16_pair* key = keys_.data(); tokens > 0; --tokens, ++rows, key += stride) {
      std::memcpy(key, cache.latent.row(rows->page, rows->offset), Config::latent * sizeof(bf16));
      if constexpr (Config::rope > 0) {
        std::memcpy(key + (Config::latent / 2), cache.rope.row(rows->page, rows->offset),
                    Config::rope * sizeof(bf16));
      }
    }
  }

  void score(lanes* logits, std::size_t /*tokens*/, auto& ahead) const {
    std::fill_n(logits, step_tokens, lanes{});
    for (std::size_t pair = 0; pair < queries_.size(); pair += block_columns / 2) {
      with_avx512<product<stride, 1>>(logits, &keep_all, &keys_[pair], &queries_[pair], step_tokens,
                                      block_columns / 2);
      ahead.advance(step_tokens * block_columns);
    }
  }

  void accumulate(lanes* weights, const lanes& keep, std::size_t tokens, auto& ahead) {
    if (tokens % 2 == 1) {
      weights[tokens] = {};
      std::fill_n(&keys_[tokens * stride], stride, 0);
    }
    const std::size_t pairs = (tokens + 1) / 2;
    std::array<lanes_of<bf16_pair>, step_tokens / 2> paired;
    with_avx512<pair_weights>(weights, paired.data(), pairs);
    for (std::size_t column = 0; column < out_.size(); column += block_columns) {
      alignas(64) std::array<bf16_pair, step_tokens / 2 * block_columns> values;
      with_avx512<pair_values>(&keys_[column / 2], values.data(), pairs);
      with_avx512<product<1, block_columns>>(&out_[column], &keep, values.data(), paired.data(),
                                             block_columns, pairs);
      ahead.advance(step_tokens * block_columns);
    }
  }

  void read_output(std::size_t row, float* values) const {
    for (std::size_t i = 0; i < out_.size(); ++i) {
      const std::size_t in_block = i % block_columns;
      values[i] = out_[i - in_block + (in_block % 2 * block_columns / 2) + (in_block / 2)][row];
    }
  }

 private:
  static constexpr std::size_t stride = 304;  // an odd number of lines, as above
  static_assert(row_layout<Config>::key_width <= 2 * stride);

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
      for (; pairs > 0; --pairs, paired += block_columns, keys += 2 * stride) {
        typename Simd::words first;
        typename Simd::words second;
        copy_vector(first, keys[0]);
        copy_vector(second, keys[stride]);
        const typename Simd::words even = (first & 0xFFFFU) | second << 16;
        const typename Simd::words odd = first >> 16 | (second & 0xFFFF0000U);
        copy_vector(paired[0], even);
        copy_vector(paired[block_columns / 2], odd);
      }
    }
  };

  query_pairs<Config> queries_{};
  std::array<lanes, row_layout<Config>::value_width> out_{};
  alignas(64) std::array<bf16_pair, step_tokens * stride> keys_{};
};

}  // namespace mla::detail::host
