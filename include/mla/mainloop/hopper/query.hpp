// Puts q into shared memory as an operand of the score product.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

inline constexpr int block_values = 64;  // 16-bit values in a row of a block

/// The B operands of one math warpgroup with `Rows` query rows. Each is [Rows, 64] blocks.
template <class Config, int Rows>
struct alignas(1024) group_operands {
  using ops = operands<Config>;
  static constexpr int block_bytes = Rows * arch::block_row_bytes;
  static constexpr int query_blocks = ceil_div(Config::latent + Config::rope, block_values);
  union {
    unsigned char query[ops::query_terms][query_blocks][block_bytes];
    float staged_output[Rows / 2][Config::latent];  // once q is done with
  };
  unsigned char weights[ops::scales_sums ? ops::scale_count : 1][block_bytes];
};

/// One thread's eighth of the latent or rope part of a q row, which will meet cache elements of type T.
///
/// A 16-byte chunk of the cache holds 8E values, E to each 16-bit unit, and widening hands the product value
/// i of every unit first. q is put in the same order: of each run of 8E values, chunk i holds i, i + E, i +
/// 2E...
template <class Config, class T, int Width>
class query_part {
  using ops = operands<Config>;
  using query = typename Config::query;
  static constexpr int per_unit = 16 / element<T>::bits;
  static constexpr int run_values = 8 * per_unit;
  static constexpr int runs = Width / run_values;
  static constexpr int own_runs = ceil_div(runs, 8);
  using run_words = vec<std::uint32_t, run_values * sizeof(query) / 4>;
  using chunk = vec<std::uint32_t, 4>;

 public:
  /// `row` may be null, for zeros.
  MLA_DEVICE void load(const query* row, int eighth) {
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      const int run = (8 * i) + eighth;
      words_[i] = row != nullptr && run < runs ? reinterpret_cast<const run_words*>(row)[run] : run_words{};
    }
  }

  /// `blocks` is [terms, blocks, bytes], and the part starts at `first_block`.
  template <class Blocks>
  MLA_DEVICE void store(Blocks& blocks, int first_block, int row, int eighth) const {
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      const int run = (8 * i) + eighth;
      if (run >= runs) break;
      MLA_UNROLL
      for (int c = 0; c < per_unit; ++c) {
        const int index = (run * per_unit) + c;
        MLA_UNROLL
        for (int term = 0; term < ops::query_terms; ++term) {
          unsigned char* block = blocks[term][first_block + (index / arch::block_chunks)];
          *reinterpret_cast<chunk*>(block + arch::swizzled(row, index % arch::block_chunks)) =
              convert(words_[i], c, term);
        }
      }
    }
  }

 private:
  MLA_DEVICE static chunk convert(const run_words& words, int c, int term) {
    chunk result;
    MLA_UNROLL
    for (int j = 0; j < 4; ++j) {
      result[j] =
          ops::template query_pair<T>(words, (2 * j * per_unit) + c, (((2 * j) + 1) * per_unit) + c, term);
    }
    return result;
  }

  run_words words_[max(own_runs, 1)];
};

/// One warpgroup stages `Rows` rows of a piece, from `first_row` on. Rows that the piece lacks become zeros.
template <int Rows, class Config, class Blocks>
MLA_DEVICE void stage_query(Blocks& blocks, const decode_args<Config>& args, const piece& piece,
                            int first_row) {
  using ops = operands<Config>;
  constexpr int rows_at_once = arch::warpgroup_size / 8;
  constexpr int rounds = Rows / rows_at_once;
  const int own_row = arch::thread_index() % arch::warpgroup_size / 8;
  const int eighth = arch::thread_index() % 8;

  query_part<Config, typename ops::latent_type, Config::latent> latent[rounds];
  query_part<Config, typename ops::rope_type, Config::rope> rope[rounds];
  MLA_UNROLL
  for (int i = 0; i < rounds; ++i) {
    const int row = first_row + (i * rows_at_once) + own_row;
    const query_row place = query_row_of(args, piece, row);
    latent[i].load(row < piece.rows ? args.q.latent.row(place.token, place.head) : nullptr, eighth);
    rope[i].load(row < piece.rows ? args.q.rope.row(place.token, place.head) : nullptr, eighth);
  }
  MLA_UNROLL
  for (int i = 0; i < rounds; ++i) {
    latent[i].store(blocks, 0, (i * rows_at_once) + own_row, eighth);
    rope[i].store(blocks, Config::latent / block_values, (i * rows_at_once) + own_row, eighth);
  }
}

}  // namespace mla::detail::hopper
