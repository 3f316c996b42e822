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

#ifndef MLA_X_PREFETCH
#define MLA_X_PREFETCH 128
#endif

namespace mla::detail {

/// About what a CU reads in the time of a merge and a launch.
inline constexpr int prefetch_bytes = MLA_X_PREFETCH * 1024;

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

MLA_DEVICE bool differ(const request& a, const request& b) {
  return a.first_query != b.first_query || a.queries != b.queries || a.tokens.entries != b.tokens.entries ||
         a.tokens.length != b.tokens.length || a.tokens.corrupt != b.tokens.corrupt;
}

/// find_share() with its first piece ready, and with the wait for the kernel before in its middle.
template <class Config, int Threads>
MLA_DEVICE share find_share_early(schedule_storage<Threads>& shared, const decode_args<Config>& args,
                                  const schedule_plan& plan) {
  if (arch::thread_index() == 0) shared.guess_is_wrong = false;
  workload mine = measure_own_run<Threads>(args, plan);
  MLA_NO_UNROLL
  for (bool guessing = true;; guessing = false) {
    piece_cursor cursor(args, plan, find_share(shared, args, plan, mine));
    const bool stepped = !cursor.finished();
    if (stepped) cursor.step();
    const share& found = cursor.rest();
    if (!guessing) return found;
    if (found.ready.rows > 0) prefetch_piece<Threads>(args, found.ready);

    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();

    // The guess rests on the threads' measures and on the one request that the step read, unless a search
    // went through a run of several requests.
    const workload guessed = mine;
    const request first = stepped ? describe_request(args, found.ready.request.index) : found.ready.request;
    mine = measure_own_run<Threads>(args, plan);
    const bool searched = args.batch > Threads && found.layout != share_layout::aligned;
    if (searched || differ(first, found.ready.request) || mine.length != guessed.length ||
        mine.longest != guessed.longest) {
      shared.guess_is_wrong = true;
    }
    arch::sync_workgroup();
    if (!shared.guess_is_wrong) return found;
  }
}

}  // namespace mla::detail
