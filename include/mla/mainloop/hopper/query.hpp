// Puts q into shared memory as an operand of the score product.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

inline constexpr int block_values = 64;  // 16-bit values in a row of a block

/// q as blocks of [Rows, 64].
template <class Config, int Rows>
struct alignas(1024) query_operand {
  static constexpr int block_bytes = Rows * arch::block_row_bytes;
  static constexpr int term_blocks = ceil_div(Config::latent + Config::rope, block_values);
  unsigned char blocks[operands<Config>::query_terms][term_blocks][block_bytes];
};

/// One of `Lanes` threads' share of the latent or rope part of a q row, which will meet cache elements of
/// type T.
///
/// A 16-byte chunk of the cache holds 8E values, E = PerUnit to each 16-bit unit, and widening hands the
/// product value i of every unit first. q is put in the same order: of each run of 8E values, chunk i holds
/// i, i + E, i + 2E...
template <class Config, class T, int Width, int Lanes, int PerUnit>
class query_part {
  using ops = operands<Config>;
  using query = typename Config::query;
  static constexpr int per_unit = PerUnit;
  static constexpr int run_values = 8 * per_unit;
  static constexpr int runs = Width / run_values;
  static constexpr int own_runs = ceil_div(runs, Lanes);
  using run_words = vec<std::uint32_t, run_values * sizeof(query) / 4>;
  using chunk = vec<std::uint32_t, 4>;

 public:
  /// `row` may be null, for zeros.
  MLA_DEVICE void load(const query* row, int lane) {
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      const int run = (Lanes * i) + lane;
      words_[i] = row != nullptr && run < runs ? reinterpret_cast<const run_words*>(row)[run] : run_words{};
    }
  }

  /// `blocks` is [terms, blocks, bytes], and the part starts at `first_block`.
  template <class Blocks>
  MLA_DEVICE void store(Blocks& blocks, int first_block, int row, int lane) const {
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      const int run = (Lanes * i) + lane;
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

/// `Lanes` neighbouring threads stage one row of a piece. A row that the piece lacks becomes zeros. The order
/// of its values is for a cache that is widened in registers or, with `InOrder`, the usual one.
template <bool InOrder, int Lanes, class Config, int Rows>
MLA_DEVICE void stage_query_row(query_operand<Config, Rows>& operand, const decode_args<Config>& args,
                                const piece& piece, int row) {
  using latent_type = typename operands<Config>::latent_type;
  using rope_type = typename operands<Config>::rope_type;
  const int lane = arch::thread_index() % Lanes;
  const query_row place = query_row_of(args, piece, row);

  query_part<Config, latent_type, Config::latent, Lanes, InOrder ? 1 : 16 / element<latent_type>::bits>
      latent;
  query_part<Config, rope_type, Config::rope, Lanes, InOrder ? 1 : 16 / element<rope_type>::bits> rope;
  latent.load(row < piece.rows ? args.q.latent.row(place.token, place.head) : nullptr, lane);
  rope.load(row < piece.rows ? args.q.rope.row(place.token, place.head) : nullptr, lane);
  latent.store(operand.blocks, 0, row, lane);
  rope.store(operand.blocks, Config::latent / block_values, row, lane);
}

}  // namespace mla::detail::hopper
