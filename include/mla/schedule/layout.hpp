// Chooses between the layouts of schedule/line.hpp. Every workgroup comes to the same decision.
#pragma once

#include <cmath>
#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/schedule/line.hpp"

namespace mla::detail {

/// Of a whole batch. `Length` is int or std::int64_t.
template <class Length>
struct line_totals {
  Length work;  // in granules, over all cells
  int cells;
  int longest;  // the most work in a cell
};

/// Whether a batch is so small that the small tile would finish first. It starts sooner, spreads the rows
/// over more workgroups, and leaves smaller partials.
template <class Length>
MLA_DEVICE bool suits_small_tile(const schedule_plan& plan, const line_totals<Length>& total) {
  return total.work + (Length{total.cells} * plan.small.piece_cost) < plan.small_length;
}

/// How many teams would divide a cell of the aligned layout.
MLA_DEVICE int aligned_parts(const tiling& tiles, int cells, int longest) {
  const int parts = quick_ceil_div(tiles.teams + 1, cells) - 1;
  return parts > 1 && longest > tiles.least_range + tiles.cut_cost ? quickest_parts(parts) : 1;
}

/// Whether dealing out runs would finish before dealing out their parts. `total` is of `tiles`, which may be
/// either, and the other is estimated from it.
MLA_DEVICE bool suits_folding(const tiling& tiles, const line_totals<std::int64_t>& total) {
  const auto teams = static_cast<float>(tiles.teams);
  const auto time = [&](float cells, float longest, int cost) {
    const float aligned = ::ceilf(cells / teams) * (longest + static_cast<float>(cost));
    // A cell goes whole to the range where it starts.
    return min(aligned,
               ((static_cast<float>(total.work) + (cells * static_cast<float>(cost))) / teams) + longest);
  };
  const float parts_in_cell = tiles.folds ? most_run_parts : 1;
  const float parts = static_cast<float>(total.cells) * parts_in_cell;
  const float part = static_cast<float>(total.longest) / parts_in_cell;
  const int cost = tiles.piece_cost + tiles.cut_cost;
  return time(parts / most_run_parts, part * most_run_parts, cost) < time(parts, part, cost);
}

template <class Length>
struct chosen_layout {
  line_layout layout;
  Length range_length;

  /// Of so many cells, with so much work in them.
  [[nodiscard]] MLA_DEVICE Length length_of(Length work, int cells) const {
    const int fixed = layout.aligned_cell + layout.piece_cost;  // one of them is 0
    return (Length{cells} * fixed) + (layout.aligned_cell != 0 ? 0 : work);
  }
};

/// The aligned layout if it would finish about as soon as stream-K. `may_cut` is false where the cells are
/// parts already.
template <class Length>
MLA_DEVICE chosen_layout<Length> choose_layout(const tiling& tiles, const line_totals<Length>& total,
                                               bool may_cut) {
  const int workgroup = arch::workgroup_in_team_order(tiles.team_size);
  const int team = quick_ceil_div(workgroup + 1, tiles.team_size) - 1;
  const int cells = max(total.cells, 1);
  const int cells_per_team = quick_ceil_div(cells, tiles.teams);
  const int parts = may_cut ? aligned_parts(tiles, cells, total.longest) : 1;
  const int part_length = max(quick_ceil_div(total.longest, parts), parts > 1 ? tiles.least_range : 1);
  const auto streamed = max<Length>(
      quick_ceil_div(total.work + (Length{cells} * tiles.piece_cost), tiles.teams), tiles.least_range);

  // The aligned layout may leave CUs idle, whose bandwidth then goes to the others.
  const Length streamed_time =
      streamed + ((streamed * tiles.headroom) >> 4) + tiles.piece_cost + (parts > 1 ? 0 : tiles.cut_cost);
  const bool aligned = Length{cells_per_team} * (part_length + tiles.piece_cost) <= streamed_time ||
                       (!may_cut && cells_per_team == 1);
  const Length range_length = aligned ? Length{cells_per_team} * part_length : streamed;
  return {{.tile_rows = tiles.tile_rows,
           .team_size = tiles.team_size,
           .team = team,
           .member = workgroup - (team * tiles.team_size),
           .piece_cost = aligned ? 0 : tiles.piece_cost,
           .aligned_cell = aligned ? parts * part_length : 0,
           .range_length = static_cast<int>(min<Length>(range_length, max_int / 2)),
           .folds = tiles.folds ? 1 : 0},
          range_length};
}

}  // namespace mla::detail
