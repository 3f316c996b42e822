// Turns a wave's results round in LDS, so that its stores fill whole lines of memory.
//
// In an accumulator neighbouring lanes have different rows. Stored from there, each instruction would write
// 16 to 64 bytes of many lines.
#pragma once

#include "mla/mainloop/cdna/layout.hpp"

namespace mla::detail::cdna {

/// One wave's strip of Layout::product_side rows. It lies where the tiles do, so a barrier must pass before
/// the next piece writes those.
template <class Layout>
class output_exchange {
  static constexpr int row_quads = Layout::strip_columns / 4;

 public:
  MLA_DEVICE output_exchange(typename Layout::storage& shared, thread_id id)
      : rows_(shared.results[id.wave]), id_(id) {}

  MLA_DEVICE void write(int row, int column, const vec<float, 4>& values) const {
    arch::lds_store(&rows_[row][column / 4], values);
  }
  MLA_DEVICE void write_lse(int row, float lse) const { arch::lds_store(&rows_[row][row_quads], lse); }

  /// Calls visit(first_row + row, lse)(column, values) for what was written, as far as that is below `end`.
  /// A lane group takes 64 neighbouring columns of a row at a time: a line of 16-bit values, or two of float.
  template <class Visit>
  MLA_DEVICE void hand_over(int first_row, int end, Visit& visit) const {
    arch::sync_wave();
    const int last = end - 1 - first_row;
    MLA_NO_UNROLL
    for (int top = 0; top <= min(last, Layout::product_side - 1); top += group_rows) {
      const auto row = [&](int turn) { return top + (4 * turn) + id_.lane_group(); };
      const auto begin_row = [&](int turn) {
        const int own = min(row(turn), last);
        return visit(first_row + own, arch::lds_load<float>(&rows_[own][row_quads]));
      };
      // A visit may load its row's sink, and a load after a store would wait for that.
      const decltype(begin_row(0)) visit_quad[] = {begin_row(0), begin_row(1), begin_row(2), begin_row(3)};
      MLA_UNROLL
      for (int turn = 0; turn < 4; ++turn) {
        if (row(turn) > last) continue;
        MLA_UNROLL
        for (int first = 0; first < row_quads; first += 16) {
          const int quad = first + id_.lane_in_group();
          visit_quad[turn]((id_.wave * Layout::strip_columns) + (4 * quad),
                           arch::lds_load<vec<float, 4>>(&rows_[row(turn)][quad]));
        }
      }
    }
    arch::sync_wave();
  }

 private:
  typename Layout::storage::strip_rows& rows_;
  thread_id id_;
};

}  // namespace mla::detail::cdna
