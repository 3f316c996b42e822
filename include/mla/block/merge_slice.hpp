// Merges one workgroup's slice of a piece that was cut.
//
// Of n parts, the list that holds part j has the j-th slice of the output merged over all n. So about as
// much is read for a list as was written, whether there are two parts or hundreds. The order of the additions
// depends only on n and the piece's rows. Waves work on their own, with no barrier.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/block/slot_guess.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/schedule/workspace.hpp"

namespace mla::detail {

/// The time of a merge is round trips to L2, so a thread starts this many loads before it uses one.
inline constexpr int merge_loads = 8;
/// Neighbouring quads that fill a line of the cache. Reading fewer of a part would take as long.
inline constexpr int line_quads = 8;

/// The parts that a wave loads at once; more take several rounds. A small tile's merge waits for L2's latency
/// and not for its bandwidth, so it makes do with half lines.
MLA_DEVICE int round_parts(const cut_piece& piece) {
  constexpr int of_lines = merge_loads * arch::wave_size / line_quads;
  return piece.rows > small_tile_rows ? of_lines : 2 * of_lines;
}

/// Who merges a piece's slice: the workgroups that go through its list divide it, and in each of those
/// `waves` waves take turns.
struct merge_team {
  int member;
  int size;
  int wave;
  int waves;
};

struct unit_range {
  int begin;
  int end;
};

/// A workgroup's slice of a piece's `units`. Where work ranges cut a request, the lists with its first and
/// last part may hold another piece, so they get half as much as the others.
MLA_DEVICE unit_range own_units(const cut_piece& piece, int units, merge_team team) {
  const bool streamed = piece.partials.are_streamed();
  const int portions = streamed ? 2 * (piece.parts - 1) : piece.parts;
  const int first = streamed ? max((2 * piece.part) - 1, 0) : piece.part;
  const int own = streamed ? min((2 * piece.part) + 1, portions) - first : 1;
  const int portion = round_up(ceil_div(units, portions * team.size), line_quads);
  const int begin = ((first * team.size) + (team.member * own)) * portion;
  return {begin, min(begin + (own * portion), units)};
}

/// Merges a slice in units that take `merge_loads` loads a thread, `Parts` parts of each quad. With few
/// parts, a unit is several quads of one row; with many, one quad, whose parts a wave's lanes share.
/// `InRuns` takes the order of schedule/parts.hpp, with a lane to each run.
template <class Config, int Parts, bool InRuns = false>
class slice_merge {
  static constexpr int unit_quads = merge_loads / Parts;
  static constexpr unsigned row_quads = workspace<Config>::row_quads;
  static constexpr unsigned row_units = row_quads / unit_quads;  // and the distance between a unit's quads

 public:
  MLA_DEVICE slice_merge(const workspace<Config>& space, const cut_piece& piece)
      : space_(space), piece_(piece) {
    if constexpr (InRuns) {
      ways_log2_ = runs_log2(piece.parts);
    } else if constexpr (Parts == merge_loads) {
      while (merge_loads << ways_log2_ < min(piece.parts, round_parts(piece))) ++ways_log2_;
    }
  }

  /// Calls visit(token * heads + head, lse in base 2)(column, values), unless the guess turns out wrong.
  /// Returns whether it held.
  template <class Visit>
  MLA_DEVICE bool run(merge_team team, const slot_guess& guess, Visit& visit) const {
    const auto [begin, end] = own_units(piece_, piece_.rows * static_cast<int>(row_units), team);
    int first = begin + (team.wave * wave_units());
    if (first >= end) return guess.holds(guess.wait_and_read());
    MLA_NO_UNROLL
    for (; first < end; first += team.waves * wave_units()) {
      const int lane = arch::fresh_lane();
      const int way = (lane << ways_log2_) / arch::wave_size;
      const int own = first + (lane & (wave_units() - 1));
      const unsigned row = static_cast<unsigned>(min(own, end - 1)) / row_units;
      const unsigned quad = static_cast<unsigned>(min(own, end - 1)) % row_units;

      const std::int32_t now = guess.wait_and_read();
      unit parts = load((row * row_quads) + quad, way);
      if (piece_.is_last == 0) arch::touch(&space_.slot(space_.slot_after(piece_)).first_output);
      softmax_row total = InRuns ? fold(parts) : join(parts);
      if constexpr (Parts == merge_loads)
        join_later_rounds((row * row_quads) + quad, way, total, parts.values[0][0]);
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

  /// As load(), from `first_part` on. It reads the last part in place of those beyond it, since branches
  /// would spill scalar registers on AMD.
  [[nodiscard]] MLA_DEVICE unit load_later(unsigned quad, int first_part) const {
    unit result;
    MLA_UNROLL
    for (int i = 0; i < Parts; ++i) {
      const int part = (i << ways_log2_) + first_part;
      const int row = piece_.partials.second + ((min(part, piece_.parts - 1) - 1) * piece_.partials.stride);
      const std::uint32_t place = (static_cast<unsigned>(row) * row_quads) + quad;
      const float lse = space_.lse(place / row_quads);
      result.lse[i] = part < piece_.parts ? lse : -infinity;
      result.values[i][0] = *space_.quads(place);
    }
    return result;
  }

  /// Keeps L2 from writing the partials that the wave has just merged, from unit `first` on, back to memory.
  /// Eight neighbouring lanes have read eight whole lines, unless the wave reads half lines.
  /// Only a vote orders those lanes' loads before the discard, which is less than the PTX manual asks for.
  MLA_DEVICE void discard(int first, int end) const {
    static_assert(merge_loads == 8);
    if (wave_units() < line_quads) return;
    const int lane = arch::fresh_lane();
    const unsigned own = first + ((lane & (wave_units() - 1)) / 8 * 8);
    int part = ((lane % 8 / unit_quads) << ways_log2_) + ((lane << ways_log2_) / arch::wave_size);
    MLA_NO_UNROLL
    for (; part < piece_.parts && static_cast<int>(own) < end; part += round_parts(piece_)) {
      const unsigned row = piece_.partials.first_row(part) + (own / row_units);
      arch::discard_line(
          space_.quads((row * row_quads) + (own % row_units) + (lane % unit_quads * row_units)));
      if (Parts < merge_loads) break;
    }
  }

  /// Calls step(mask) for each bit of a lane's number in which those that share a unit differ.
  template <class Step>
  MLA_DEVICE void for_each_way(Step step) const {
    MLA_UNROLL
    for (int mask = line_quads / 2; mask < arch::wave_size; mask *= 2) {
      if (mask >= wave_units()) step(mask);
    }
  }

  /// A softmax whose logits are the parts' LSE. Leaves the sums in the first part.
  MLA_DEVICE softmax_row join(unit& parts) const {
    softmax_row total;
    MLA_UNROLL
    for (const float lse : parts.lse) total.cover(lse);
    for_each_way([&](int mask) { total.cover(arch::shuffle_xor(total.max, mask)); });
    vec<float, 4>(&sums)[unit_quads] = parts.values[0];
    MLA_UNROLL
    for (int i = 0; i < Parts; ++i) {
      const float weight = total.add(parts.lse[i]);
      MLA_UNROLL
      for (int c = 0; c < 4 * unit_quads; ++c)
        sums[c / 4][c % 4] = (weight * parts.values[i][c / 4][c % 4]) + (i == 0 ? 0.0F : sums[c / 4][c % 4]);
    }
    for_each_way([&](int mask) {
      total.sum += arch::shuffle_xor(total.sum, mask);
      MLA_UNROLL
      for (int c = 0; c < 4; ++c) sums[0][c] += arch::shuffle_xor(sums[0][c], mask);
    });
    return total;
  }

  /// Each is joined by itself, and then counts as one part.
  MLA_DEVICE void join_later_rounds(unsigned quad, int way, softmax_row& total, vec<float, 4>& sums) const {
    MLA_NO_UNROLL
    for (int done = round_parts(piece_); done < piece_.parts; done += round_parts(piece_)) [[unlikely]] {
      unit parts = load_later(quad, done + way);
      const softmax_row round = join(parts);
      sums = scaled(sums, total.raise(round.lse()));
      const float weight = total.add(round.lse()) * round.normaliser();
      MLA_UNROLL
      for (int c = 0; c < 4; ++c) sums[c] += weight * parts.values[0][0][c];
    }
  }

  /// As join(), in the order that batch invariance defines. Only the first of the lanes gets the result.
  MLA_DEVICE softmax_row fold(unit& parts) const {
    softmax_row total;
    vec<float, 4>(&sums)[unit_quads] = parts.values[0];
    MLA_UNROLL
    for (int i = 0; i < Parts; ++i) {
      const fold_step step = fold_in(total, parts.lse[i]);
      MLA_UNROLL
      for (int c = 0; c < 4 * unit_quads; ++c) {
        const float sum = step(i == 0 ? 0.0F : sums[c / 4][c % 4], parts.values[i][c / 4][c % 4]);
        sums[c / 4][c % 4] = i == Parts - 1 ? folded(sum) : sum;
      }
    }
    return ways_log2_ == 0 ? total : fold_runs(total, sums);
  }

  MLA_DEVICE softmax_row fold_runs(const softmax_row& own, vec<float, 4> (&sums)[unit_quads]) const {
    vec<float, 4> run[unit_quads];
    MLA_UNROLL
    for (int j = 0; j < unit_quads; ++j) {
      run[j] = scaled(sums[j], own.normaliser());
      sums[j] = {};
    }
    softmax_row total;
    MLA_NO_UNROLL
    for (int other = 0; other < arch::wave_size; other += wave_units()) {
      const fold_step step = fold_in(total, arch::shuffle_xor(own.lse(), other));
      MLA_UNROLL
      for (int c = 0; c < 4 * unit_quads; ++c)
        sums[c / 4][c % 4] = folded(step(sums[c / 4][c % 4], arch::shuffle_xor(run[c / 4][c % 4], other)));
    }
    return total;
  }

  const workspace<Config>& space_;
  const cut_piece& piece_;
  int ways_log2_ = 0;  // lanes that share a unit
};

/// See slice_merge::run.
template <class Config, class Visit>
MLA_DEVICE bool merge_slice(const workspace<Config>& space, const cut_piece& piece, bool is_invariant,
                            merge_team team, const slot_guess& guess, Visit& visit) {
  if (is_invariant && piece.parts <= most_folded_parts) [[unlikely]]
    return slice_merge<Config, most_run_parts, true>(space, piece).run(team, guess, visit);
  if (piece.parts == 2) return slice_merge<Config, 2>(space, piece).run(team, guess, visit);
  if (piece.parts <= 4) return slice_merge<Config, 4>(space, piece).run(team, guess, visit);
  return slice_merge<Config, merge_loads>(space, piece).run(team, guess, visit);
}

}  // namespace mla::detail
