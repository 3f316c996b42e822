// Where a main loop gets its pieces from.
#pragma once

#include "mla/schedule/call_copy.hpp"
#include "mla/schedule/call_view.hpp"
#include "mla/schedule/cursor.hpp"
#include "mla/schedule/workspace.hpp"

namespace mla::detail {

/// A workgroup's pieces. For those after the first, either one wave goes through `assigned.range` and tells
/// the others, or each has a copy of its own.
template <class Config>
struct piece_source {
  call_view<Config> call;
  assignment& assigned;  // in shared memory; its first piece has rows
  call_copy<Config>& copy;

  /// Takes the next piece off `rest`, or returns false and a piece of no rows. A whole wave calls it. Threads
  /// for which `lists` holds list the piece for the merge; at least one in the workgroup must.
  MLA_DEVICE bool next(work_range& rest, piece& result, bool lists) const {
    const decode_args<Config>& args = call.args();
    const schedule_plan& plan = call.plan();
    const bool found = piece_cursor(args, plan, assigned.layout).next(rest, result);
    if (!found) result.rows = 0;
    if (lists) list_piece(args, plan, result, rest.length <= 0, rest.listed);
    rest.listed = after_listing(plan, result, rest.listed);
    return found;
  }
};

}  // namespace mla::detail
