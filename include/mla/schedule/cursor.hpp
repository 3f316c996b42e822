// Goes through the pieces of a work range.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/schedule/line.hpp"
#include "mla/schedule/trim.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail {

MLA_DEVICE void set_tokens(const schedule_plan& plan, int first_granule, int end_granule, piece& result) {
  result.begin = first_granule << plan.granule_log2;
  result.end = min(end_granule << plan.granule_log2, result.request.tokens.length);
}

/// Gives a piece the tokens in [from, to) of a cell, and returns whether there are any.
///
/// Every range that overlaps a cell's tokens gets a part. Under stream-K team t has two partial tiles: 2t for
/// a cell that an earlier team began, and 2t + 1 for one that it begins. Aligned, it needs only tile t.
MLA_DEVICE bool take_overlap(const schedule_plan& plan, const line_layout& layout, int granules, int from,
                             int to, piece& result) {
  const int first = max(from - layout.piece_cost, 0);
  const int end = min(to - layout.piece_cost, granules);
  result.part = quick_ceil_div(first, layout.range_length);
  result.parts = result.part + 1 + quick_ceil_div(granules - end, layout.range_length);
  set_tokens(plan, first, end, result);

  const int team_rows = layout.team_rows();
  result.partials.stride = layout.aligned_cell != 0 ? team_rows : 2 * team_rows;
  result.partials.second =
      ((layout.team - result.part + 1) * result.partials.stride) + (layout.member * layout.tile_rows);
  result.partials.first = result.partials.second - team_rows;
  return first < end;
}

/// Whole waves call it, and need not keep in step.
template <class Config>
class piece_cursor {
 public:
  MLA_DEVICE piece_cursor(const decode_args<Config>& args, const schedule_plan& plan,
                          const line_layout& layout)
      : args_(args), plan_(plan), layout_(layout) {}

  /// Takes the next piece off `range`. Returns false when there are no more.
  MLA_DEVICE bool next(work_range& range, piece& result) const {
    MLA_NO_UNROLL
    while (range.length > 0 && range.request < args_.batch) {
      result.request = describe_request(args_, range.request);
      if (!is_on_line(plan_, result.request)) [[unlikely]] {
        range.request = next_on_line(range.request + 1);
      } else if (take_cell(range, result)) {
        trim(args_, result);
        return true;
      }
    }
    return false;
  }

 private:
  /// Or the first request that the wave has not looked at.
  [[nodiscard]] MLA_DEVICE int next_on_line(int first) const {
    const int lane = arch::fresh_lane();
    const bool found = is_on_line(plan_, describe_request(args_, min(first + lane, args_.batch - 1)));
    return first + arch::wave_size - arch::wave_max(found ? arch::wave_size - lane : 0);
  }

  /// Moves `range` past what it holds of one cell. Returns whether this workgroup has a piece there.
  MLA_DEVICE bool take_cell(work_range& range, piece& result) const {
    const request_cells cells = cells_of(plan_, layout_.team_rows(), layout_.folds != 0, result.request);
    const int length = layout_.cell_length(cells);
    int cell = 0;
    if (range.offset >= length) [[unlikely]]
      cell = wide_quotient(range.offset, length);
    const int from = static_cast<int>(range.offset - (std::int64_t{cell} * length));
    const int to = from + static_cast<int>(min<std::int64_t>(range.length, length - from));

    const bool is_last = cell + 1 >= cells.count();
    range.length -= to - from;
    range.offset = is_last ? 0 : range.offset + (to - from);
    range.request += is_last ? 1 : 0;

    if (plan_.max_parts == 0) [[likely]] {
      return take_rows(cells, cell, result) && take_overlap(plan_, layout_, cells.granules, from, to, result);
    }
    const int pass = quotient(cell, cells.parts);
    if (from != 0 || !take_rows(cells, pass, result)) return false;
    take_part(cells, cell - (pass * cells.parts), result);
    return true;
  }

  /// Under a causal mask later rows see more, so the passes come from either end in turn.
  MLA_DEVICE bool take_rows(const request_cells& cells, int turn, piece& result) const {
    const int pass = (turn & 1) == 0 ? turn >> 1 : cells.passes - 1 - (turn >> 1);
    result.first_row = ((pass * layout_.team_size) + layout_.member) * layout_.tile_rows;
    result.rows = min(result.request.rows - result.first_row, layout_.tile_rows);
    return result.rows > 0;
  }

  /// The partials are [part, token, head].
  MLA_DEVICE void take_part(const request_cells& cells, int part, piece& result) const {
    result.part = part;
    result.parts = cells.parts;
    const own_parts parts(plan_, result.request.tokens.length, cells.granules, layout_.folds != 0);
    const auto [first, end] = parts.of_cell(part);
    set_tokens(plan_, first, end, result);
    result.fold_tokens = parts.fold_granules() << plan_.granule_log2;

    result.partials.stride = args_.tokens * heads_of(args_);
    result.partials.first = (result.request.first_query * heads_of(args_)) + result.first_row;
    result.partials.second = result.partials.first + result.partials.stride;
  }

  const decode_args<Config>& args_;
  const schedule_plan& plan_;
  const line_layout& layout_;
};

}  // namespace mla::detail
