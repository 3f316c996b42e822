// What a workgroup does while the kernel before is still running: it guesses its share, brings the first rows
// of it into L2, and gets the main loop's first copies ready to start.
//
// That kernel may be writing the lengths, the table, q or the cache. So nothing but lengths and entries is
// read before the wait, and those are read again after it: a wrong guess only fetches the wrong rows, which
// are then dropped. The usual bounds checks keep it inside the tables and the pool.
//
// All this is serial code, at some five clocks an instruction, so the waves divide it. The first eight scan
// the batch. The others hope that it will get the aligned layout and take their first step in that: the last
// four aim the main loop's copies, and those between, if there are any, prefetch for them.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/block/schedule.hpp"
#include "mla/block/workspace.hpp"
#include "mla/format/format.hpp"
#include "mla/mainloop/prefetch.hpp"

namespace mla::detail {

/// As many as a CU reads in the time of a merge and a launch. But the later rows hold up the first, which a
/// short piece cannot make good.
template <class Config>
MLA_DEVICE int tokens_to_prefetch(const piece& piece) {
  return min(max((piece.end - piece.begin) / 4, 96), 96 * 1024 / row_layout<Config>::bytes);
}

/// Which entries a workgroup needs is not known until the lengths are. If the table is small, the workgroups
/// fetch all of it meanwhile, one cache line to each lane of the wave before thread `Threads`.
template <int Threads, class Config>
MLA_DEVICE void prefetch_table(const decode_args<Config>& args) {
  constexpr int line_entries = 32;
  const int lane = arch::thread_index() - (Threads - arch::wave_size);
  if (lane < 0 || args.batch == 0) return;
  const entry_range table = paging_of<Config>::all_entries(args.pages, args.batch);
  const int entry = ((lane * arch::workgroup_count()) + arch::workgroup_index()) * line_entries;
  if (entry < table.count &&
      table.count <= std::int64_t{arch::wave_size} * line_entries * arch::workgroup_count()) {
    arch::prefetch_line(table.first + entry);
  }
}

/// By threads `First` to `Threads` - 1.
template <int First, int Threads, class Config>
MLA_DEVICE void prefetch_piece(const decode_args<Config>& args, const piece& piece) {
  // The lanes of a wave prefetch one after another, so neighbouring rows go to different waves.
  const int index = (arch::fresh_lane() * ((Threads - First) / arch::wave_size)) + arch::wave_index() -
                    (First / arch::wave_size);
  const int token = piece.begin + index;
  const bool has_token = index < tokens_to_prefetch<Config>(piece) && token < piece.end;
  const std::int32_t entry = has_token ? read_entry(args, piece.request, token) : 0;
  if (index < piece.rows) prefetch_query(args, piece, index);
  if (has_token) prefetch_cache(args, locate_row(args, entry, token));
}

template <int Threads>
struct early_storage {
  static constexpr int scan_threads = 256;
  schedule_storage<scan_threads> schedule;
  /// What is left of the share after its first step, which may have made a piece ready: if the layout is
  /// aligned, and if it is not.
  share after_first[2];
  int layout;  // which of those
  int guess_is_wrong;
  list_end listed;

  [[nodiscard]] MLA_DEVICE share& rest() { return after_first[layout]; }
};

/// What one thread read about some neighbouring requests, to be read again after the wait. It keeps the first
/// `Most`.
template <int Most>
class remembered_requests {
 public:
  remembered_requests() = default;

  template <class Config>
  MLA_DEVICE remembered_requests(const decode_args<Config>& args, int first, int count)
      : first_(first), count_(count) {
    MLA_UNROLL
    for (int i = 0; i < Most; ++i) {
      if (i >= count) break;
      words_[i] = read_request(args, first + i);
    }
  }

  /// Any that it has not kept are read now.
  template <class Config>
  [[nodiscard]] MLA_DEVICE request_words words(const decode_args<Config>& args, int index) const {
    request_words result = words_[0];
    if (index == first_) [[likely]]
      return result;
    MLA_UNROLL
    for (int i = 1; i < Most; ++i) {
      if (index == first_ + i) result = words_[i];
    }
    return index < first_ + Most ? result : read_request(args, index);
  }

  template <class Config>
  [[nodiscard]] MLA_DEVICE remembered_requests read_again(const decode_args<Config>& args) const {
    return {args, first_, count_};
  }

  [[nodiscard]] MLA_DEVICE bool differ(const remembered_requests& other) const {
    bool found = false;
    MLA_UNROLL
    for (int i = 0; i < Most; ++i) found |= words_[i].differ(other.words_[i]);
    return found;
  }

 private:
  int first_ = 0;
  int count_ = 0;
  request_words words_[Most]{};
};

/// Returns the share after its first step.
template <class Config>
MLA_DEVICE share take_first_step(const decode_args<Config>& args, const schedule_plan& plan,
                                 const share& whole, remembered_requests<1>& first) {
  piece_cursor cursor(args, plan, whole);
  if (!cursor.finished()) {
    first = {args, whole.request, 1};
    cursor.step(first.words(args, whole.request));
  }
  return cursor.rest();
}

/// Finds the share and starts the main loop's first copies, with the wait for the kernel before in between.
template <class Loop, class Config, int Threads>
MLA_DEVICE void start_early(early_storage<Threads>& shared, typename Loop::storage& loop,
                            const decode_args<Config>& args, const schedule_plan& plan) {
  constexpr int scan_threads = early_storage<Threads>::scan_threads;
  constexpr int most_remembered = 2;  // by a thread. More would spill.
  constexpr int first_loader = Threads - (4 * arch::wave_size);
  constexpr int prefetch_end = first_loader > scan_threads ? first_loader : Threads;
  const int thread = arch::thread_index();
  const int wave = arch::wave_index();
  const bool scans = wave < scan_threads / arch::wave_size;
  const bool loads = wave >= first_loader / arch::wave_size;
  auto head_start = head_start_of<Loop>(loop);
  const auto get_ready = [&](const piece& first, bool prefetches) {
    if (arch::uniform(first.rows) <= 0) return;
    if (prefetches && wave < prefetch_end / arch::wave_size)
      prefetch_piece<scan_threads, prefetch_end>(args, first);
    if (loads) head_start.aim(args, first);
  };
  // The next kernel starts when every workgroup has allowed it, so it is enough that one waits first.
  if (arch::workgroup_index() != 0) arch::allow_next_kernel();
  // A batch that is too large to remember is always worked out again.
  if (thread == 0) shared.guess_is_wrong = args.batch > most_remembered * scan_threads ? 1 : 0;
  if (thread == arch::wave_size) shared.schedule.prepare();
  arch::sync_workgroup();
  // The last of the scanning waves has requests only in a large batch.
  if (wave == (scan_threads / arch::wave_size) - 1) Loop::prepare(loop, arch::fresh_lane());

  MLA_NO_UNROLL
  for (bool guessing = true;; guessing = false) {
    remembered_requests<most_remembered> measured;
    remembered_requests<1> first;
    if (scans) {
      const request_run<scan_threads> run(args.batch);
      measured = {args, run.first, run.last - run.first};
      const share found =
          find_share(shared.schedule, args, plan, [&](int index) { return measured.words(args, index); });
      if (wave == 0) shared.layout = found.layout == share_layout::aligned ? 0 : 1;
      if (wave == 0 && found.layout != share_layout::aligned)
        shared.after_first[1] = take_first_step(args, plan, found, first);
    } else {
      prefetch_table<Threads>(args);
      if (plan.aligned_parts != 0) {
        const share hoped = take_first_step(args, plan, aligned_share(plan), first);
        if (wave == (Threads / arch::wave_size) - 1) shared.after_first[0] = hoped;
        get_ready(hoped.ready, true);
      }
      if (!loads) first = {};
    }
    arch::sync_workgroup();

    const share& rest = shared.rest();
    const bool has_rows = arch::uniform(rest.ready.rows) > 0;
    const bool starts = loads && has_rows;
    // Rows that were fetched in hope are mostly some workgroup's, and more would only hold up the merge.
    if (!scans && arch::uniform(shared.layout) != 0) get_ready(rest.ready, plan.aligned_parts == 0);
    const bool is_last = rest.is_finished(args.batch);
    const auto list_first = [&](bool write) {
      return list_piece(args, plan, rest.ready, is_last, {.slot = arch::workgroup_index()}, write);
    };

    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();
    const auto measured_now = measured.read_again(args);
    const auto first_now = first.read_again(args);
    const bool entry_holds = !starts || head_start.start();
    if (wave == 0) shared.listed = list_first(false);
    if (guessing && (!entry_holds || measured_now.differ(measured) || first_now.differ(first)))
      shared.guess_is_wrong = 1;
    arch::sync_workgroup();

    if (!guessing || arch::uniform(shared.guess_is_wrong) == 0) {
      if (starts) head_start.confirm();
      if (wave == 0 && has_rows) list_first(true);
      return;
    }
    head_start.cancel();
  }
}

/// A piece_cursor for one wave, whose place stays in shared memory and takes no registers between pieces.
template <class Config>
struct stored_cursor {
  const decode_args<Config>& args;
  const schedule_plan& plan;
  share& rest;  // its ready piece is the first, and stays as it is
  list_end& listed;

  /// A piece that comes before those of next(), or null. Any wave may ask.
  [[nodiscard]] MLA_DEVICE const piece* first() const {
    return arch::uniform(rest.ready.rows) > 0 ? &rest.ready : nullptr;
  }

  MLA_DEVICE bool next(piece& result) {
    share place = rest;
    place.ready = {};
    piece_cursor cursor(args, plan, place);
    const bool found = cursor.next(result);
    if (!found) result.rows = 0;
    const list_end end = list_piece(args, plan, result, cursor.finished(), listed, true);
    // All lanes store, because a branch here makes ptxas compile the caller's loop as divergent.
    arch::sync_wave();
    rest.position = cursor.rest().position;
    rest.request = cursor.rest().request;
    rest.cell = cursor.rest().cell;
    listed = end;
    arch::sync_wave();
    return found;
  }
};

}  // namespace mla::detail
