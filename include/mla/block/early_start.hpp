// What a workgroup does while the kernel before is still running: it guesses its share, and brings the first
// rows of it into L2.
//
// That kernel may be writing the lengths, the table, q or the cache. So the guess is checked after the wait,
// and no entry or row is kept: a wrong guess only prefetches the wrong rows. The usual bounds checks keep it
// inside the tables and the pool.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/block/schedule.hpp"
#include "mla/format/format.hpp"
#include "mla/mainloop/prefetch.hpp"

namespace mla::detail {

/// About what a CU reads in the time of a merge and a launch.
inline constexpr int prefetch_bytes = 96 * 1024;

/// Which entries a workgroup needs is not known until the lengths are. If the table is small, the workgroups
/// fetch all of it meanwhile, one cache line to each lane of their last wave.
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

/// Returns the entry that this thread read, if any.
template <int Threads, class Config>
MLA_DEVICE const std::int32_t* prefetch_piece(const decode_args<Config>& args, const piece& piece) {
  // The lanes of a wave prefetch one after another, so neighbouring rows go to different waves.
  const int thread = arch::thread_index();
  const int index = (thread % arch::wave_size * (Threads / arch::wave_size)) + (thread / arch::wave_size);
  if (index < piece.rows) prefetch_query(args, piece, index);

  const int token = piece.begin + index;
  if (index >= prefetch_bytes / row_layout<Config>::bytes || token >= piece.end) return nullptr;
  const std::int32_t* entry = entry_address(args, piece.request, token);
  prefetch_cache(args, locate_row(args, *entry, token));
  return entry;
}

template <int Threads>
struct early_storage {
  schedule_storage<Threads> schedule;
  piece first;  // if it has rows
  share rest;
  bool guess_is_wrong;
};

/// find_share() and the first step of its cursor, into `shared`, with the wait for the kernel before in the
/// middle.
template <class Config, int Threads>
MLA_DEVICE void find_share_early(early_storage<Threads>& shared, const decode_args<Config>& args,
                                 const schedule_plan& plan) {
  // The next kernel starts when every workgroup has allowed it, so it is enough that one waits first.
  if (arch::workgroup_index() != 0) arch::allow_next_kernel();
  prefetch_table<Threads>(args);
  const int thread = arch::thread_index();
  // A thread remembers only one request, so a larger batch is always worked out again.
  if (thread == 0) shared.guess_is_wrong = args.batch > Threads;
  MLA_NO_UNROLL
  for (bool guessing = true;; guessing = false) {
    request_words measured;
    piece_cursor cursor(args, plan, find_share(shared.schedule, args, plan, measured));
    const int first = cursor.finished() ? -1 : cursor.rest().request;
    request_words first_words;
    if (first >= 0) {
      first_words = read_request(args, first);
      cursor.step(first_words);
    }
    const share& found = cursor.rest();
    if (thread == 0) {
      shared.first = found.ready;
      shared.rest = found;
    }
    if (!guessing) break;
    const std::int32_t* entry = found.ready.rows > 0 ? prefetch_piece<Threads>(args, found.ready) : nullptr;

    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();
    if (entry != nullptr) arch::touch(entry);  // for the main loop's first read
    const request_words measured_now = thread < args.batch ? read_request(args, thread) : measured;
    const request_words first_now = first >= 0 ? read_request(args, first) : first_words;
    if (measured_now.differ(measured) || first_now.differ(first_words)) shared.guess_is_wrong = true;
    arch::sync_workgroup();
    if (!shared.guess_is_wrong) return;
  }
  arch::sync_workgroup();
}

/// A piece_cursor for one wave, whose place stays in shared memory and takes no registers between pieces.
template <class Config>
struct stored_cursor {
  const decode_args<Config>& args;
  const schedule_plan& plan;
  const piece& ready;
  share& rest;

  /// A piece that comes before those of next(), or null. Any wave may ask.
  [[nodiscard]] MLA_DEVICE const piece* first() const {
    return arch::uniform(ready.rows) > 0 ? &ready : nullptr;
  }

  MLA_DEVICE bool next(piece& result) {
    share place = rest;
    place.ready = {};
    piece_cursor cursor(args, plan, place);
    const bool found = cursor.next(result);
    arch::sync_wave();
    rest = cursor.rest();  // by every lane: a branch here makes ptxas give up the caller's uniform registers
    arch::sync_wave();
    return found;
  }
};

}  // namespace mla::detail
