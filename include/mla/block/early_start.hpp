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
#include "mla/paging/piece.hpp"

#ifndef MLA_X_PREFETCH
#define MLA_X_PREFETCH 128
#endif

namespace mla::detail {

/// About what a CU reads in the time of a merge and a launch.
inline constexpr int prefetch_bytes = MLA_X_PREFETCH * 1024;

template <int Threads, class Config>
MLA_DEVICE void prefetch_piece(const decode_args<Config>& args, const piece& piece) {
  using layout = row_layout<Config>;
  constexpr int query_size = sizeof(typename Config::query);
  const int thread = arch::thread_index();

  const int token = piece.begin + thread;
  if (thread < prefetch_bytes / layout::bytes && token >= 0 && token < piece.end) {
    const row_location row = locate_row(args, read_entry(args, piece.request, token), token);
    if (row.state == row_state::present) {
      arch::prefetch(args.cache.latent.row(row.page, row.offset), layout::latent_bytes);
      if constexpr (Config::rope > 0)
        arch::prefetch(args.cache.rope.row(row.page, row.offset), layout::rope_bytes);
    }
  }
  if (const int row = Threads - 1 - thread; row < piece.rows) {
    const query_row place = query_row_of(args, piece, row);
    arch::prefetch(args.q.latent.row(place.token, place.head), Config::latent * query_size);
    if constexpr (Config::rope > 0)
      arch::prefetch(args.q.rope.row(place.token, place.head), Config::rope * query_size);
  }
}

/// find_share(), with the wait for the kernel before in its middle.
template <class Config, int Threads>
MLA_DEVICE share find_share_early(schedule_storage<Threads>& shared, const decode_args<Config>& args,
                                  const schedule_plan& plan) {
  if (arch::thread_index() == 0) shared.guess_is_wrong = false;
  workload mine = measure_own_run<Threads>(args, plan);
  MLA_NO_UNROLL
  for (bool guessing = true;; guessing = false) {
    const share found = find_share(shared, args, plan, mine);
    if (!guessing) return found;
    piece first;
    if (piece_cursor(args, plan, found).next(first)) prefetch_piece<Threads>(args, first);

    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();
    const workload guessed = mine;
    mine = measure_own_run<Threads>(args, plan);
    // A share depends on the threads' measures alone, unless a search went through a run of several requests.
    const bool searched = args.batch > Threads && found.layout != share_layout::aligned;
    if (searched || mine.length != guessed.length || mine.longest != guessed.longest)
      shared.guess_is_wrong = true;
    arch::sync_workgroup();
    if (!shared.guess_is_wrong) return found;
  }
}

}  // namespace mla::detail
