// The columns that one warp of the narrow loop owns, and how they lie in its registers.
//
// A row is divided into strips. Of each strip, the four lanes that share a token or a query row hold a run of
// neighbouring columns each: 4 values, or the 8 that a word of fp4 holds. A warp owns a quarter of the latent
// part's strips and at most one of the rope part's. The same lane holds the same columns of q, of the keys
// and of the output, so the order inside a run is free: it is the one that widening gives.
#pragma once

#include <cstdint>

#include "mla/mainloop/hopper/operands.hpp"
#include "mla/mainloop/hopper/ring.hpp"

namespace mla::detail::hopper {

/// The strips of cache elements of type T.
template <class T>
struct strip_shape {
  static constexpr int bits = element<T>::bits;
  static constexpr int run = max(32 / bits, 4);
  static constexpr int pairs = run / 2;
  static constexpr int values = 4 * run;
  static constexpr int bytes = values * bits / 8;

  /// The value of a run that is the low or the high half of its j-th pair.
  MLA_DEVICE static constexpr int value(int j, int high) {
    return bits == 16 ? (2 * j) + high : j + (high * pairs);
  }
};

/// Which token of eight a group of four lanes reads. In this order 8-byte reads meet no bank twice.
MLA_DEVICE int token_of_group(int group) { return (2 * (group % 4)) + (group / 4); }

/// `Count` strips of 16 query rows, as A operands.
template <class Config, class T, int Count>
struct query_strips {
  using ops = operands<Config>;
  using shape = strip_shape<T>;
  using run_words = typename ops::template query_words<shape::run>;
  vec<std::uint32_t, 4> operand[ops::query_terms][Count][shape::pairs / 2];

  struct loaded {
    run_words runs[Count][2];
  };

  /// `rows` are the lane's upper and lower row, from the first strip on; null for zeros.
  MLA_DEVICE static loaded load(const typename Config::query* const (&rows)[2]) {
    loaded result{};
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      if (rows[lower] == nullptr) continue;
      const auto* runs = reinterpret_cast<const run_words*>(rows[lower]) + (arch::thread_index() % 4);
      MLA_UNROLL
      for (int strip = 0; strip < Count; ++strip) result.runs[strip][lower] = runs[4 * strip];
    }
    return result;
  }

  MLA_DEVICE void convert(const loaded& from) {
    MLA_UNROLL
    for (int term = 0; term < ops::query_terms; ++term) {
      MLA_UNROLL
      for (int strip = 0; strip < Count; ++strip) {
        MLA_UNROLL
        for (int i = 0; i < 2 * shape::pairs; ++i) {
          operand[term][strip][i / 4][i % 4] = ops::template query_pair<T>(
              from.runs[strip][i % 2], shape::value(i / 2, 0), shape::value(i / 2, 1), term);
        }
      }
    }
  }
};

/// `Count` strips of a slice's two halves of eight tokens, as B operands.
template <class Config, class T, int Count>
struct key_strips {
  using ops = operands<Config>;
  using shape = strip_shape<T>;
  std::uint32_t pair[2][Count][shape::pairs];

  /// Where in a slice this lane reads, if the first strip starts at `byte` of the row.
  MLA_DEVICE static int own_offset(int byte) {
    const int lane = arch::thread_index() % arch::wave_size;
    if constexpr (by_matrices) {
      return cache_tile<Config>::offset((lane & 8) + token_of_group(lane % 8),
                                        byte + (lane / 16 * shape::bytes));
    } else {
      return cache_tile<Config>::offset(token_of_group(lane / 4), byte + (lane % 4 * shape::bytes / 4));
    }
  }

  /// `own` is own_offset() into a slice of a tile. The strips are aligned to their total size.
  MLA_DEVICE void load(arch::shared_address own) {
    const auto strip_at = [own](int strip) {
      const int byte = strip * shape::bytes;
      return (own ^ (byte % arch::block_row_bytes)) + (byte / arch::block_row_bytes * cache_block_bytes);
    };
    MLA_UNROLL
    for (int strip = 0; strip < Count; strip += by_matrices ? 2 : 1) {
      if constexpr (by_matrices) {
        const vec<std::uint32_t, 4> words = arch::load_matrices(strip_at(strip));
        MLA_UNROLL
        for (int i = 0; i < 4; ++i) unpack(i % 2, strip + (i / 2), {words[i]});
      } else {
        MLA_UNROLL
        for (int half = 0; half < 2; ++half) {
          unpack(half, strip,
                 arch::shared_at<run_words>(strip_at(strip) + (half * 8 * arch::block_row_bytes)));
        }
      }
    }
  }

  /// `scales` are those of the lane's token in each half, from the first strip's on.
  MLA_DEVICE void apply_scales(const typename ops::scale_type* const (&scales)[2]) {
    static_assert(ops::scale_block == shape::values, "A strip must be what one scale covers.");
    MLA_UNROLL
    for (int i = 0; i < 2 * Count; ++i) {
      const std::uint32_t scale = to_bf16(scales[i % 2][i / 2]).bits;
      MLA_UNROLL
      for (std::uint32_t& word : pair[i % 2][i / 2])
        word = ops::template rescale<T>(word, arch::select_halves(scale, 0, scale, 0));
    }
  }

  /// scores[half] += q keys^T.
  MLA_DEVICE void score(const query_strips<Config, T, Count>& query, vec<float, 4> (&scores)[2]) const {
    MLA_UNROLL
    for (int first = 0; first < Count * shape::pairs; first += 2) {
      const int strip = first / shape::pairs;
      const int j = first % shape::pairs;
      MLA_UNROLL
      for (int i = 0; i < 2 * ops::query_terms; ++i) {
        const std::uint32_t* keys = pair[i % 2][strip];
        arch::warp_product<typename ops::type>(scores[i % 2], query.operand[i / 2][strip][j / 2], keys[j],
                                               keys[j + 1]);
      }
    }
  }

  /// Turns the keys into the values: the sum of the next product runs over tokens.
  MLA_DEVICE void transpose() {
    MLA_UNROLL
    for (int i = 0; i < 2 * Count * shape::pairs; ++i) {
      std::uint32_t& word = pair[i % 2][i / 2 / shape::pairs][i / 2 % shape::pairs];
      word = arch::transpose_matrix(word);
    }
  }

 private:
  static constexpr bool by_matrices = shape::bits < 16 && Count % 2 == 0;
  using run_words = vec<std::uint32_t, shape::bytes / 16>;

  MLA_DEVICE void unpack(int half, int strip, const run_words& run) {
    MLA_UNROLL
    for (int j = 0; j < shape::pairs; ++j) {
      if constexpr (shape::bits == 16) {
        pair[half][strip][j] = run[j];
      } else {
        pair[half][strip][j] = ops::template widen<T>(run[0], j);
      }
    }
  }
};

}  // namespace mla::detail::hopper
