// Reads a wave's strip of a tile for the second product, which sums over tokens and so needs it transposed.
//
// A strip is Layout::strip_products operands of Layout::product_side columns. In each, a lane has one column,
// and Layout::fragments fragments of eight tokens, from 8 * (lane / product_side) on. Both readers have:
//
//   value_strip(tile, id)               reads; from then on the tile may be overwritten
//   operand(product, fragment)          as Layout::weight
//   renew(tile, id, product, fragment)  reads from another tile in place of an operand that has been taken;
//                                       call it for each of a fragment's products in turn
//   quad(sums, index)                   four neighbouring columns of a lane's results, which start at column
//                                       first_column() + index * quad_stride of the strip
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/cdna/layout.hpp"

namespace mla::detail::cdna {

/// A lane's part of one product.
template <class Layout>
using product_sums = vec<float, Layout::product_side * Layout::product_side / arch::wave_size>;

template <class Layout, target Target = Layout::chip>
class value_strip;

/// gfx950 transposes as it reads, so a product has neighbouring columns.
template <class Layout>
class value_strip<Layout, target::gfx950> {
  using held = typename Layout::latent::held;
  static constexpr int size = sizeof(held);
  static constexpr int side = Layout::product_side;
  static constexpr int products = Layout::strip_products;

 public:
  MLA_DEVICE value_strip(const typename Layout::tile_type& tile, thread_id id) {
    MLA_UNROLL
    for (int p = 0; p < products; ++p) {
      MLA_UNROLL
      for (int index = 0; index < Layout::fragments; ++index) renew(tile, id, p, index);
    }
  }

  MLA_DEVICE void renew(const typename Layout::tile_type& tile, thread_id id, int product, int index) {
    // A lane group fetches 16 columns of 8 / size tokens at a time, as 8 bytes to a lane.
    constexpr int token_lanes = 2 * size;
    const int token = (8 * (id.lane() / side)) + (id.lane_in_group() / token_lanes);
    const int column = (id.wave * Layout::strip_columns) + (id.lane() % side / 16 * 16);
    const int byte = (column * size) + (id.lane_in_group() % token_lanes * 8);
    MLA_UNROLL
    for (int half = 0; half < size; ++half) {
      const int offset =
          tile.offset({token, byte}, {(index * Layout::fragment_tokens) + (4 * half), product * side * size});
      const words<2> read = arch::lds_load_transposed<8 * size>(tile.bytes + offset);
      held_[product][index][2 * half] = read[0];
      held_[product][index][(2 * half) + 1] = read[1];
    }
  }

  [[nodiscard]] MLA_DEVICE auto operand(int product, int index) const {
    return widen<typename Layout::weight, held>(held_[product][index]);
  }

  MLA_DEVICE static vec<float, 4> quad(const product_sums<Layout> (&sums)[products], int index) {
    const product_sums<Layout>& own = sums[index * quad_stride / side];
    const int r = index % (side / quad_stride) * 4;
    return {own[r], own[r + 1], own[r + 2], own[r + 3]};
  }
  MLA_DEVICE static int first_column(thread_id id) { return 4 * (id.lane() / side); }
  static constexpr int quad_stride = 4 * arch::wave_size / side;

 private:
  fragment<held> held_[products][Layout::fragments];
};

/// On gfx942 a lane reads neighbouring columns of its eight tokens and transposes them in its own registers.
/// A fragment is a span, and product p has columns p, p + products, p + 2 * products and so on.
template <class Layout>
class value_strip<Layout, target::gfx942> {
  using held = typename Layout::latent::held;
  using weight = typename Layout::weight;
  static constexpr int products = Layout::strip_products;
  static constexpr int lane_bytes = products * int{sizeof(held)};

 public:
  MLA_DEVICE value_strip(const typename Layout::tile_type& tile, thread_id id) {
    MLA_UNROLL
    for (int span = 0; span < Layout::spans; ++span) renew(tile, id, products - 1, span);
  }

  /// The products use the same registers, so this waits for the last.
  MLA_DEVICE void renew(const typename Layout::tile_type& tile, thread_id id, int product, int span) {
    if (product != products - 1) return;
    MLA_UNROLL
    for (int t = 0; t < 8; ++t) {
      const int offset =
          tile.offset({8 * id.lane_group(), ((id.wave * 16) + id.lane_in_group()) * lane_bytes},
                      {(span * span_tokens) + t, 0});
      rows_[span][t] = arch::lds_load<words<lane_bytes / 4>>(tile.bytes + offset);
      if (Layout::specialized && t % 2 == 1) {
        // Two at a time, or the scoring waves' keys would queue behind them all.
        arch::settle(rows_[span][t][0]);
        arch::hold_order();
      }
    }
  }

  /// Neighbouring products repeat some of these instructions, and the compiler keeps one of each.
  [[nodiscard]] MLA_DEVICE fragment<weight> operand(int product, int span) const {
    const auto word = [&](int token) { return rows_[span][token][product * int{sizeof(held)} / 4]; };
    fragment<weight> result;
    MLA_UNROLL
    for (int w = 0; w < 2 * int{sizeof(weight)}; ++w) {
      if constexpr (half_float<held>) {
        result[w] = arch::join_halves(word(2 * w), word((2 * w) + 1), product % 2);
      } else if constexpr (half_float<weight>) {
        result[w] = pack_exact<weight>(native_fp8_to_floats(word(2 * w))[product % 4],
                                       native_fp8_to_floats(word((2 * w) + 1))[product % 4]);
      } else {
        const auto pairs = [&](int token) {
          return arch::interleave_bytes(word(token), word(token + 1), product / 2 % 2);
        };
        result[w] = arch::join_halves(pairs(4 * w), pairs((4 * w) + 2), product % 2);
      }
    }
    return result;
  }

  MLA_DEVICE static vec<float, 4> quad(const accumulator (&sums)[products], int index) {
    const int first = 4 * index % products;
    const int r = 4 * index / products;
    return {sums[first][r], sums[first + 1][r], sums[first + 2][r], sums[first + 3][r]};
  }
  MLA_DEVICE static int first_column(thread_id id) { return 4 * products * id.lane_group(); }
  static constexpr int quad_stride = 4;

 private:
  words<lane_bytes / 4> rows_[Layout::spans][8];
};

}  // namespace mla::detail::cdna
