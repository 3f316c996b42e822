// Finds a workgroup's range of the line for any batch, from the lengths and query counts as they are when the
// kernel runs. Most batches take the shorter way of schedule/quick.hpp.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/schedule/call_view.hpp"
#include "mla/schedule/layout.hpp"

namespace mla::detail {

/// What the scan adds up.
struct workload {
  line_totals<std::int64_t> line{};
  int unexpected = 0;  // whether some request has other than the expected number of tiles

  struct join {
    MLA_HOST_DEVICE workload operator()(const workload& a, const workload& b) const {
      // Unsigned, because corrupt offsets can make the requests overlap without limit.
      return {{static_cast<std::int64_t>(static_cast<std::uint64_t>(a.line.work) + b.line.work),
               static_cast<int>(static_cast<unsigned>(a.line.cells) + b.line.cells),
               max(a.line.longest, b.line.longest)},
              a.unexpected | b.unexpected};
    }
  };
};

/// The length of the line for teams of 1, 2 and so on.
struct team_lengths {
  float by_size[weighed_teams] = {};

  struct join {
    MLA_HOST_DEVICE team_lengths operator()(team_lengths a, const team_lengths& b) const {
      MLA_UNROLL
      for (int i = 0; i < weighed_teams; ++i) a.by_size[i] += b.by_size[i];
      return a;
    }
  };
};

template <int Threads>
union partition_storage {
  typename arch::workgroup_scan<workload, Threads>::storage scan;
  typename arch::workgroup_scan<team_lengths, Threads>::storage team_scan;
};

/// One of the `Threads` that scan, each of which measures a run of the requests.
template <class Config, int Threads>
class partition {
  using scan = arch::workgroup_scan<workload, Threads>;
  using team_scan = arch::workgroup_scan<team_lengths, Threads>;

 public:
  MLA_DEVICE partition(partition_storage<Threads>& shared, const call_view<Config>& call)
      : shared_(shared), call_(call), tiling_(call.plan().expected) {
    const int batch = call.args().batch;
    first_ = arch::thread_index() * ceil_div(batch, Threads);
    last_ = min(first_ + ceil_div(batch, Threads), batch);
  }

  /// Leaves the layout and the whole range in `result`. A barrier must follow.
  MLA_DEVICE void find_range(assignment& result) {
    MLA_NO_UNROLL
    for (bool settled = false;; settled = true) {
      own_ = {};
      MLA_NO_UNROLL
      for (int index = first_; index < last_; ++index) own_ = workload::join{}(own_, measure(index));
      before_ = scan::exclusive(shared_.scan, own_, {}, workload::join{}, total_);
      if (settled || !change_tiling()) break;
      scan::sync();
    }
    if (has_blanks_) result.has_blanks = 1;
    seek(choose_layout(tiling_, total_.line, call_.plan().max_parts == 0), result);
  }

 private:
  MLA_DEVICE workload measure(int index) {
    const schedule_plan& plan = call_.plan();
    const request current = describe_request(call_.args(), index);
    const request_cells cells = cells_of(plan, tiling_.team_size * tiling_.tile_rows, tiling_.folds, current);
    const auto spare_rows = static_cast<unsigned>((plan.expected_tiles * tiling_.tile_rows) - current.rows);
    has_blanks_ |= is_blank(current);
    if (cells.passes == 0) return {};
    return {{std::int64_t{cells.count()} * cells.work, cells.count(), cells.work},
            spare_rows >= static_cast<unsigned>(tiling_.tile_rows) ? 1 : 0};
  }

  /// Returns whether the real requests are better served by another tiling than the expected one.
  MLA_DEVICE bool change_tiling() {
    if (const schedule_plan& plan = call_.plan(); suits_small_tile(plan, total_.line)) {
      tiling_ = plan.small;
      return true;
    }
    if (call_.plan().may_fold && suits_folding(tiling_, total_.line) != tiling_.folds) {
      tiling_.folds = !tiling_.folds;
      return true;
    }
    if (total_.unexpected == 0) return false;
    const team_lengths lengths = measure_teams();
    const schedule_plan& plan = call_.plan();
    const auto length =
        static_cast<float>(total_.line.work + (std::int64_t{total_.line.cells} * tiling_.piece_cost));
    float best = length * plan.expected_time;
    MLA_UNROLL
    for (int i = weighed_teams - 1; i >= 0; --i) {
      const float time = lengths.by_size[i] * plan.team_times[i];
      if (time >= best * 0.999F) continue;
      best = time;
      tiling_.team_size = i + 1;
      tiling_.headroom = least_headroom;
      tiling_.teams = quotient(plan.workgroups, i + 1);
    }
    return tiling_.team_size != plan.expected.team_size;
  }

  [[nodiscard]] MLA_DEVICE team_lengths measure_teams() const {
    team_lengths own;
    MLA_NO_UNROLL
    for (int index = first_; index < last_; ++index) {
      const request_cells tiles =
          cells_of(call_.plan(), tiling_.tile_rows, tiling_.folds, describe_request(call_.args(), index));
      const auto pass = static_cast<float>(tiles.parts * (tiling_.piece_cost + tiles.work));
      MLA_UNROLL
      for (int size = 1; size <= weighed_teams; ++size)
        own.by_size[size - 1] += static_cast<float>(ceil_div(tiles.passes, size)) * pass;
    }
    team_lengths total;
    scan::sync();
    team_scan::exclusive(shared_.team_scan, own, {}, team_lengths::join{}, total);
    return total;
  }

  /// The thread whose run holds the start of the range finds the request there. The last answers for a range
  /// that lies beyond the line.
  MLA_DEVICE void seek(const chosen_layout<std::int64_t>& chosen, assignment& result) {
    const auto length_of = [&](const workload& part) {
      return chosen.length_of(part.line.work, part.line.cells);
    };
    const std::int64_t begin = chosen.layout.team * chosen.range_length;
    work_range range{.offset = begin - length_of(before_),
                     .length = min(chosen.range_length, length_of(total_) - begin),
                     .request = first_,
                     .listed = {.slot = arch::workgroup_index()},
                     .spare = 0};
    const bool holds_start = range.length > 0 && range.offset >= 0 && range.offset < length_of(own_);
    if (!(range.length > 0 ? holds_start : arch::thread_index() == Threads - 1)) return;
    MLA_NO_UNROLL
    for (; holds_start && range.request + 1 < last_; ++range.request) {
      const std::int64_t length = length_of(measure(range.request));
      if (length > range.offset) break;
      range.offset -= length;
    }
    result.layout = chosen.layout;
    result.range = range;
  }

  partition_storage<Threads>& shared_;
  const call_view<Config>& call_;
  tiling tiling_;
  int first_ = 0;  // this thread's run of requests
  int last_ = 0;
  workload own_;
  workload before_;  // the runs of the earlier threads
  workload total_;
  bool has_blanks_ = false;  // in its run
};

}  // namespace mla::detail
