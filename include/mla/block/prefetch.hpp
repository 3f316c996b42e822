// Brings a workgroup's first reads into L2 while the kernel before is still running.
//
// That kernel may be writing the lengths, the table, q or the cache, so nothing read here is kept: a wrong
// guess only prefetches the wrong rows. The bounds checks of the real pass keep it inside the tables and pool.
#pragma once

#include "mla/arch/arch.hpp"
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
      if constexpr (Config::rope > 0) arch::prefetch(args.cache.rope.row(row.page, row.offset), layout::rope_bytes);
    }
  }
  if (const int row = Threads - 1 - thread; row < piece.rows) {
    const query_row place = query_row_of(args, piece, row);
    arch::prefetch(args.q.latent.row(place.token, place.head), Config::latent * query_size);
    if constexpr (Config::rope > 0) arch::prefetch(args.q.rope.row(place.token, place.head), Config::rope * query_size);
  }
}

}  // namespace mla::detail
