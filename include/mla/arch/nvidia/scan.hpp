// The workgroup scan of arch/arch.hpp, from CUB's warp scan. Its block scan would need every thread.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "mla/arch/nvidia/sm90.hpp"

namespace mla::detail::arch {

template <class T, int Threads, bool Whole = true>
struct workgroup_scan {
  using scan = cub::WarpScan<T>;
  static constexpr int waves = Threads / wave_size;
  struct storage {
    typename scan::TempStorage in_wave[waves];
    T totals[waves];
    mbarrier barrier;  // not a named one, after which racecheck takes the workgroup's barriers for none
  };

  /// Unless the workgroup is `Whole`, by one thread. A barrier must follow.
  MLA_DEVICE static void prepare(storage& shared) { shared.barrier.init(Threads); }
  MLA_DEVICE static void sync([[maybe_unused]] storage& shared) {
    if constexpr (Whole) {
      sync_workgroup();
    } else {
      shared.barrier.arrive_and_wait();
    }
  }

  /// Joins the values of all earlier threads, and leaves those of all threads in `total`.
  /// A barrier must pass before `shared` is used again.
  template <class Op>
  MLA_DEVICE static T exclusive(storage& shared, T value, T identity, Op op, T& total) {
    const int wave = thread_index() / wave_size;
    T through;
    T before;
    scan(shared.in_wave[wave]).Scan(value, through, before, identity, op);
    if (thread_index() % wave_size == wave_size - 1) shared.totals[wave] = through;
    sync(shared);
    T earlier = identity;
    total = identity;
    MLA_UNROLL
    for (int i = 0; i < waves; ++i) {
      if (i == wave) earlier = total;
      total = op(total, shared.totals[i]);
    }
    return op(earlier, before);
  }
};

}  // namespace mla::detail::arch
