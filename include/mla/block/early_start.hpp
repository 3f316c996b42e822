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
#include "mla/paging/prefetch.hpp"

namespace mla::detail {

/// About what a CU reads in the time of a merge and a launch.
inline constexpr int prefetch_bytes = 64 * 1024;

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

template <int Threads, class Config>
MLA_DEVICE void prefetch_piece(const decode_args<Config>& args, const piece& piece) {
  using layout = row_layout<Config>;
  // The lanes of a wave prefetch one after another, so neighbouring rows go to different waves.
  const int thread = arch::thread_index();
  const int index = (thread % arch::wave_size * (Threads / arch::wave_size)) + (thread / arch::wave_size);
  const int token = piece.begin + index;
  const bool wanted = index < prefetch_bytes / layout::bytes && token < piece.end;
  const std::int32_t entry = wanted ? read_entry(args, piece.request, token) : -1;

  if (index < piece.rows) prefetch_query(args, piece, index);
  if (wanted) prefetch_cache(args, locate_row(args, entry, token));
}

/// find_share() with its first piece ready, and with the wait for the kernel before in its middle.
template <class Config, int Threads>
MLA_DEVICE share find_share_early(schedule_storage<Threads>& shared, const decode_args<Config>& args,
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
    piece_cursor cursor(args, plan, find_share(shared, args, plan, measured));
    const int first = cursor.finished() ? -1 : cursor.rest().request;
    request_words first_words;
    if (first >= 0) {
      first_words = read_request(args, first);
      cursor.step(first_words);
    }
    const share& found = cursor.rest();
    if (!guessing) return found;
    if (found.ready.rows > 0) prefetch_piece<Threads>(args, found.ready);

    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();
    const request_words measured_now = thread < args.batch ? read_request(args, thread) : measured;
    const request_words first_now = first >= 0 ? read_request(args, first) : first_words;
    if (measured_now.differ(measured) || first_now.differ(first_words)) shared.guess_is_wrong = true;
    arch::sync_workgroup();
    if (!shared.guess_is_wrong) return found;
  }
}

}  // namespace mla::detail
