// Joins the parts of the requests that were cut: each workgroup goes through one list of pieces.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/block/merge_slice.hpp"
#include "mla/launch/policy.hpp"
#include "mla/schedule/workspace.hpp"

namespace mla::detail {

/// More than any target has CUs.
inline constexpr int most_merged_parts = 8 * arch::wave_size;

/// Where launches overlap, workgroups of the reduce kernel crowd onto the CUs that are free first, and then
/// queue for their loads. Large ones cannot.
inline constexpr int merge_threads = chosen_launch::overlaps ? 512 : 256;

/// Of the reduce kernel: one for every 16 rows of a tile, as far as a CU holds them at once.
constexpr int workgroups_to_a_list(int tile_rows) {
  return min(ceil_div(tile_rows, 16), 1024 / merge_threads);
}

/// Whether a slot holds the list's `number`-th piece, inside the workspace and the output. It may hold
/// anything before the decode kernel has written it.
template <class Config>
MLA_DEVICE bool is_listed(const decode_args<Config>& args, const schedule_plan& plan, const cut_piece& piece,
                          int number) {
  const auto inside = [&](std::int64_t first, std::int64_t rows) {
    return first >= 0 && first + piece.rows <= rows;
  };
  const partial_places& rows = piece.partials;
  return piece.number == number && piece.rows > 0 && piece.parts > 1 && piece.parts <= most_merged_parts &&
         piece.part >= 0 && piece.part < piece.parts &&
         inside(piece.first_output, std::int64_t{args.tokens} * heads_of(args)) &&
         inside(rows.first, plan.partial_rows) && inside(rows.second, plan.partial_rows) &&
         inside(rows.second + (std::int64_t{piece.parts - 2} * rows.stride), plan.partial_rows);
}

/// Merges this workgroup's part of one list, two pieces at a time with half of the waves on each: that is
/// all that automatic splits leave. Their slots are read, and all that follows from them worked out, while
/// the decode kernel still runs; by then they have usually been written.
template <int Threads, class Config, class Visit>
MLA_DEVICE void merge_list(const decode_args<Config>& args, const schedule_plan& plan, Visit visit) {
  constexpr int waves = Threads / arch::wave_size;
  const int workgroups = plan.workgroups;
  const int member = quotient(arch::workgroup_index(), workgroups);
  const int members = quotient(arch::workgroup_count(), workgroups);
  const int wave = arch::wave_index();
  if (plan.lists == 0) return chosen_launch::wait_for_previous();
  const workspace<Config> space(args, plan);
  list_end place{.slot = arch::workgroup_index() - (member * workgroups)};
  MLA_NO_UNROLL
  for (;;) {
    slot_guess guess(space.slot(place.slot));
    const cut_piece first = guess.piece(0);
    if (!is_listed(args, plan, first, place.number)) {
      if (guess.holds(guess.wait_and_read())) return;
      continue;
    }
    if (first.is_last == 0) guess.add(space.slot(space.slot_after(first)));
    const bool two = first.is_last == 0 && is_listed(args, plan, guess.piece(1), place.number + 1);

    const int own_waves = two ? waves / 2 : waves;
    const merge_team team{member, members, wave & (own_waves - 1), own_waves};
    if (!merge_slice(space, guess.piece(wave < own_waves ? 0 : 1), plan.batch_invariant, team, guess, visit))
      continue;
    if (!two) return;
    const cut_piece second = guess.piece(1);
    if (second.is_last != 0) return;
    place = {space.slot_after(second), second.number + 1};
  }
}

}  // namespace mla::detail
