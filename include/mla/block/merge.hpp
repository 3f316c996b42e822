// Joins the parts of the requests that were cut.
//
// Of n parts, the list that holds part j has the j-th n-th of the output merged over all n. So as much is
// read for each list as was written, whether there are two parts or hundreds. The order of the additions
// depends on n alone. Waves work on their own, with no barrier.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/block/output.hpp"
#include "mla/block/workspace.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail {

/// The time of a merge is round trips to L2, so a thread starts this many loads before it uses one.
inline constexpr int merge_loads = 8;
/// One wave loads all the parts of a quad at once.
inline constexpr int most_merged_parts = merge_loads * arch::wave_size;

/// A list has a workgroup of the reduce kernel for every so many rows of a tile, which is one round of loads.
inline constexpr int merged_rows = 16;

/// Of the workgroups that go through one list, which divide each piece's slice.
struct merge_team {
  int member;
  int size;
};

/// A wave's reading of a slot, which may be from before the decode kernel wrote it. Each lane holds one word.
class slot_guess {
 public:
  MLA_DEVICE explicit slot_guess(const cut_piece& slot) : slot_(slot), word_(read()) {}

  [[nodiscard]] MLA_DEVICE cut_piece piece() const {
    vec<std::int32_t, words> all;
    MLA_UNROLL
    for (int i = 0; i < words; ++i) all[i] = arch::from_lane(word_, i);
    return bit_cast<cut_piece>(all);
  }

  /// Waits for the decode kernel, and starts to read the slot again.
  [[nodiscard]] MLA_DEVICE std::int32_t wait_and_read() const {
    arch::wait_for_previous_kernel();
    return arch::overlaps_launches ? read() : word_;
  }
  [[nodiscard]] MLA_DEVICE bool holds(std::int32_t now) const {
    return !arch::overlaps_launches || !arch::any(now != word_);
  }

 private:
  static constexpr int words = sizeof(cut_piece) / sizeof(std::int32_t);
  [[nodiscard]] MLA_DEVICE std::int32_t read() const {
    return reinterpret_cast<const std::int32_t*>(&slot_)[arch::thread_index() % words];
  }

  const cut_piece& slot_;
  std::int32_t word_;
};

/// Merges a slice in units that take `merge_loads` loads a thread, `Parts` parts of each quad. With few
/// parts, a unit is several quads of one row; with many, one quad, whose parts a wave's lanes share.
template <class Config, int Threads, int Parts>
class slice_merge {
  static constexpr int unit_quads = merge_loads / Parts;
  static constexpr unsigned row_quads = workspace<Config>::row_quads;
  static constexpr unsigned row_units = row_quads / unit_quads;  // and the distance between a unit's quads

 public:
  MLA_DEVICE slice_merge(const workspace<Config>& space, const cut_piece& piece)
      : space_(space), piece_(piece) {
    if constexpr (Parts == merge_loads) {
      while (merge_loads << ways_log2_ < piece.parts) ++ways_log2_;
    }
  }

  /// Calls visit(token * heads + head, lse in base 2)(column, values), unless the guess turns out wrong.
  /// Returns whether it held.
  template <class Visit>
  MLA_DEVICE bool run(merge_team team, const slot_guess& guess, Visit& visit) const {
    const int units = piece_.rows * static_cast<int>(row_units);
    const int slice = round_up(ceil_div(units, piece_.parts * team.size), 2);
    const int begin = ((piece_.part * team.size) + team.member) * slice;
    const int end = min(begin + slice, units);
    int first = begin + (arch::wave_index() * wave_units());
    if (first >= end) return guess.holds(guess.wait_and_read());
    MLA_NO_UNROLL
    for (; first < end; first += Threads >> ways_log2_) {
      const int lane = arch::fresh_lane();
      const int way = (lane << ways_log2_) / arch::wave_size;
      const int own = first + (lane & (wave_units() - 1));
      const unsigned row = static_cast<unsigned>(min(own, end - 1)) / row_units;
      const unsigned quad = static_cast<unsigned>(min(own, end - 1)) % row_units;

      const std::int32_t now = guess.wait_and_read();
      unit parts = load((row * row_quads) + quad, way);
      if (piece_.is_last == 0) arch::touch(&space_.slot(space_.slot_after(piece_)).first_output);
      const softmax_row total = join(parts);
      if (!guess.holds(now)) return false;
      if (way == 0 && own < end) {
        const auto visit_quad = visit(piece_.first_output + static_cast<int>(row), total.lse());
        MLA_UNROLL
        for (int j = 0; j < unit_quads; ++j)
          visit_quad(static_cast<int>((quad + (j * row_units)) * 4),
                     scaled(parts.values[0][j], total.normaliser()));
      }
      if (space_.is_large()) discard(first, end);
    }
    return true;
  }

 private:
  struct unit {
    vec<float, 4> values[Parts][unit_quads];
    float lse[Parts];
  };

  [[nodiscard]] MLA_DEVICE int wave_units() const { return arch::wave_size >> ways_log2_; }

  /// `quad` is the unit's first, counted from the piece's first row. The lanes that share it take the parts
  /// in turn.
  [[nodiscard]] MLA_DEVICE unit load(unsigned quad, int way) const {
    const partial_places& places = piece_.partials;
    unit result{};
    MLA_UNROLL
    for (int i = 0; i < Parts; ++i) {
      const int part = (i << ways_log2_) + way;
      const int row = i == 0 ? places.first_row(part) : places.second + ((part - 1) * places.stride);
      const std::uint32_t place = (static_cast<unsigned>(row) * row_quads) + quad;
      result.lse[i] = -infinity;
      if (i >= Parts / 2 && Parts > 2 && part >= piece_.parts) continue;
      result.lse[i] = space_.lse(place / row_quads);
      MLA_UNROLL
      for (int j = 0; j < unit_quads; ++j) result.values[i][j] = space_.quads(place)[j * row_units];
    }
    return result;
  }

  /// Keeps L2 from writing the partials that the wave has just merged, from unit `first` on, back to memory.
  /// Eight neighbouring lanes have read eight whole lines, unless a line is shared with another wave.
  MLA_DEVICE void discard(int first, int end) const {
    static_assert(merge_loads == 8);
    if ((first | end | wave_units()) % 8 != 0) return;
    const int lane = arch::fresh_lane();
    const int part = ((lane % 8 / unit_quads) << ways_log2_) + ((lane << ways_log2_) / arch::wave_size);
    const unsigned own = first + ((lane & (wave_units() - 1)) / 8 * 8);
    const unsigned row = piece_.partials.first_row(part) + (own / row_units);
    if (part < piece_.parts && static_cast<int>(own) < end)
      arch::discard_line(
          space_.quads((row * row_quads) + (own % row_units) + (lane % unit_quads * row_units)));
  }

  /// A softmax whose logits are the parts' LSE. Leaves the sums in the first part.
  MLA_DEVICE softmax_row join(unit& parts) const {
    softmax_row total;
    MLA_UNROLL
    for (const float lse : parts.lse) total.max = arch::fmax(total.max, lse);
    MLA_NO_UNROLL
    for (int mask = wave_units(); mask < arch::wave_size; mask *= 2)
      total.max = arch::fmax(total.max, arch::shuffle_xor(total.max, mask));
    vec<float, 4>(&sums)[unit_quads] = parts.values[0];
    MLA_UNROLL
    for (int i = 0; i < Parts; ++i) {
      const float weight = total.add(parts.lse[i]);
      MLA_UNROLL
      for (int c = 0; c < 4 * unit_quads; ++c)
        sums[c / 4][c % 4] = (weight * parts.values[i][c / 4][c % 4]) + (i == 0 ? 0.0F : sums[c / 4][c % 4]);
    }
    MLA_NO_UNROLL
    for (int mask = wave_units(); mask < arch::wave_size; mask *= 2) {
      total.sum += arch::shuffle_xor(total.sum, mask);
      MLA_UNROLL
      for (int c = 0; c < 4; ++c) sums[0][c] += arch::shuffle_xor(sums[0][c], mask);
    }
    return total;
  }

  const workspace<Config>& space_;
  const cut_piece& piece_;
  int ways_log2_ = 0;  // lanes that share a unit. More than half of their loads have a part.
};

/// Whether a slot holds the list's `number`-th piece, inside the workspace and the output. It may hold
/// anything before the decode kernel has written it.
template <class Config>
MLA_DEVICE bool is_listed(const decode_args<Config>& args, const schedule_plan& plan, const cut_piece& piece,
                          int number) {
  const auto inside = [&](std::int64_t first, std::int64_t rows) {
    return first >= 0 && first + piece.rows <= rows;
  };
  const partial_places& rows = piece.partials;
  return piece.number == number && piece.rows > 0 && piece.rows <= plan.tile_rows && piece.parts > 1 &&
         piece.parts <= most_merged_parts && piece.part >= 0 && piece.part < piece.parts &&
         inside(piece.first_output, std::int64_t{args.tokens} * heads_of(args)) &&
         inside(rows.first, plan.partial_rows) && inside(rows.second, plan.partial_rows) &&
         inside(rows.second + (std::int64_t{piece.parts - 2} * rows.stride), plan.partial_rows);
}

/// Merges this workgroup's share of one list. The first slot is read, and all that follows from it worked
/// out, while the decode kernel still runs; by then it has usually been written.
template <int Threads, class Config, class Visit>
MLA_DEVICE void merge_list(const decode_args<Config>& args, const schedule_plan& plan, Visit visit) {
  const int workgroups = plan.teams * plan.team_size;
  const merge_team team{quotient(arch::workgroup_index(), workgroups),
                        quotient(arch::workgroup_count(), workgroups)};
  if (plan.lists == 0) return arch::wait_for_previous_kernel();
  const workspace<Config> space(args, plan);
  list_end place{.slot = arch::workgroup_index() - (team.member * workgroups)};
  MLA_NO_UNROLL
  for (;;) {
    const slot_guess guess(space.slot(place.slot));
    const cut_piece piece = guess.piece();
    if (!is_listed(args, plan, piece, place.number)) {
      if (guess.holds(guess.wait_and_read())) return;
      continue;
    }
    const list_end next{space.slot_after(piece), place.number + 1};
    bool held = false;
    if (piece.parts == 2) {
      held = slice_merge<Config, Threads, 2>(space, piece).run(team, guess, visit);
    } else if (piece.parts <= 4) {
      held = slice_merge<Config, Threads, 4>(space, piece).run(team, guess, visit);
    } else {
      held = slice_merge<Config, Threads, merge_loads>(space, piece).run(team, guess, visit);
    }
    if (held && piece.is_last != 0) return;
    if (held) place = next;
  }
}

}  // namespace mla::detail
