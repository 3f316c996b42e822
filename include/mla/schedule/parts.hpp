// How a request is cut by its own length alone: with fixed splits, or under batch invariance.
//
// Up to 16 parts of a batch-invariant request form *runs* of up to four neighbours. Its result is defined as
// each run folded in order (softmax/fold.hpp), and then the runs folded in order. A small batch deals out the
// parts and leaves both steps to the merge. A large one deals out whole runs, if the main loop can fold, and
// so writes a quarter of the partials. The bits are the same. A request with more parts has long ones, and no
// runs.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/schedule/plan.hpp"
#include "mla/schedule/quick_math.hpp"

namespace mla::detail {

inline constexpr int most_run_parts = 4;
inline constexpr int most_folded_parts = most_run_parts * most_run_parts;

/// The number of runs is a power of two, and their sizes differ by one at most.
MLA_DEVICE int runs_log2(int parts) {
  return (parts > most_run_parts ? 1 : 0) + (parts > 2 * most_run_parts ? 1 : 0);
}

struct granule_range {
  int first;
  int end;
};

class own_parts {
 public:
  MLA_DEVICE own_parts(const schedule_plan& plan, int length, int granules, bool folds)
      : granules_(granules),
        count_(
            min(plan.batch_invariant ? invariant_count(plan, length, granules) : plan.max_parts, granules)),
        part_granules_(quick_ceil_div(granules, count_)),
        in_runs_(plan.batch_invariant) {
    if (in_runs_) count_ = quick_ceil_div(granules, part_granules_);
    folds_ = folds && count_ > 1 && count_ <= most_folded_parts;
  }

  /// What is dealt out: the parts, or the runs.
  [[nodiscard]] MLA_DEVICE int cells() const { return folds_ ? 1 << runs_log2(count_) : count_; }
  /// The most granules in a cell.
  [[nodiscard]] MLA_DEVICE int longest() const {
    return folds_ ? (((count_ - 1) >> runs_log2(count_)) + 1) * part_granules_ : part_granules_;
  }
  /// After so many granules the main loop folds, or never if 0.
  [[nodiscard]] MLA_DEVICE int fold_granules() const { return folds_ ? part_granules_ : 0; }

  /// Parts are numbered across the runs, as the merge's lanes take them. The last may end past the request.
  [[nodiscard]] MLA_DEVICE granule_range of_cell(int cell) const {
    if (!in_runs_) return even_share(granules_, count_, cell);
    const int shift = runs_log2(count_);
    const granule_range run = even_share(count_, 1 << shift, cell & ((1 << shift) - 1));
    const int part = run.first + (cell >> shift);
    return {part * part_granules_, (folds_ ? run.end : part + 1) * part_granules_};
  }

 private:
  /// A request that is alone loses the time of one part, and in a large batch that of all its cuts. The two
  /// are equal at the square root of its length over a cut's cost. A power of two divides the usual batches
  /// evenly, and is the quickest to merge.
  MLA_DEVICE static int invariant_count(const schedule_plan& plan, int length, int granules) {
    const int cuts_log2 = floor_log2(quick_ceil_div(granules, max(plan.expected.cut_cost, 1)));
    return clamp(min(1 << ((cuts_log2 + 1) / 2), ceil_div(length, least_invariant_part)), 1, plan.max_parts);
  }

  MLA_DEVICE static granule_range even_share(int total, int shares, int index) {
    const int least = quotient(total, shares);
    const int longer = total - (least * shares);
    const int first = (index * least) + min(index, longer);
    return {first, first + least + (index < longer ? 1 : 0)};
  }

  int granules_;
  int count_;
  int part_granules_;  // the most
  bool in_runs_;
  bool folds_;
};

}  // namespace mla::detail
