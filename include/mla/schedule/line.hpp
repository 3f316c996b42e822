// How a batch is laid on a line, of which every team takes an equal stretch: its work range.
//
// A request is a run of cells, each as long as its cost. With automatic splits a cell is one pass over the
// request, and ranges cut it wherever they end. With fixed splits or batch invariance the request is cut by
// its own length, a cell is a part or a run of them in one pass (schedule/parts.hpp), and it goes to the
// range where it starts.
//
//   stream-K   A cell is a piece's fixed cost and then its tokens. This balances any batch.
//   aligned    All cells are as long as the longest, and ranges divide them evenly. Where lengths are alike
//              this is as balanced, with fewer pieces.
//
// Requests with no query token or no cached token take no room. Lengths on the line are in granules.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/schedule/parts.hpp"
#include "mla/schedule/plan.hpp"
#include "mla/schedule/quick_math.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail {

/// Whether a request has rows but no tokens, and is too small to be worth dealing out.
MLA_DEVICE bool is_blank(const request& request) {
  return request.tokens.length == 0 && request.rows > 0 && request.rows <= most_blank_rows;
}

MLA_DEVICE bool is_on_line(const schedule_plan& plan, const request& request) {
  return plan.served.holds(request.rows) && !is_blank(request);
}

struct request_cells {
  int granules = 0;  // of the request; at least 1
  int passes = 0;
  int parts = 1;  // cells of a pass
  int work = 0;   // the most granules in a cell

  [[nodiscard]] MLA_DEVICE int count() const { return passes * parts; }
};

MLA_DEVICE int granules_of(const schedule_plan& plan, const request& request) {
  return (max(request.tokens.length - 1, 0) >> plan.granule_log2) + 1;
}

/// `team_rows` are those of one pass.
MLA_DEVICE request_cells cells_of(const schedule_plan& plan, int team_rows, bool folds,
                                  const request& request) {
  const int granules = granules_of(plan, request);
  request_cells cells{.granules = granules, .passes = is_on_line(plan, request) ? 1 : 0, .work = granules};
  if (cells.passes != 0 && request.rows > team_rows) [[unlikely]]
    cells.passes = ceil_div(request.rows, team_rows);
  if (plan.max_parts != 0) [[unlikely]] {
    const own_parts parts(plan, request.tokens.length, granules, folds);
    cells.parts = parts.cells();
    cells.work = parts.longest();
  }
  return cells;
}

/// What a workgroup needs to find its pieces. It is the same for all, but for `team` and `member`.
struct alignas(16) line_layout {
  int tile_rows;
  int team_size;
  int team;
  int member;
  int piece_cost;    // before a cell's tokens; 0 if aligned
  int aligned_cell;  // the length of every cell; 0 unless aligned
  int range_length;  // or less, if that is beyond any cell's
  int folds;         // as in `tiling`

  [[nodiscard]] MLA_DEVICE int team_rows() const { return team_size * tile_rows; }
  [[nodiscard]] MLA_DEVICE int cell_length(const request_cells& cells) const {
    return max(piece_cost + cells.work, aligned_cell);
  }
};

/// Where a workgroup's next cut piece is listed; see schedule/workspace.hpp.
struct list_end {
  int slot = 0;
  int number = 0;
};

/// What is left of a workgroup's stretch of the line.
struct alignas(16) work_range {
  std::int64_t offset;  // from the start of `request`
  std::int64_t length;
  int request;
  list_end listed;
  int spare;  // in place of padding, which nvcc would carry along in registers of its own
};

/// What the scheduler leaves in shared memory.
struct assignment {
  line_layout layout;
  work_range range;  // after the first piece
  piece first;       // if it has no rows, the workgroup has no piece at all
  int has_blanks;
  int first_is_last;  // as far as is known
};

}  // namespace mla::detail
