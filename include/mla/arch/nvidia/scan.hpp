// The workgroup scan of arch/arch.hpp, from CUB.
#pragma once

#include <cub/block/block_scan.cuh>

#include "mla/core/platform.hpp"

namespace mla::detail::arch {

template <class T, int Threads>
struct workgroup_scan {
  using scan = cub::BlockScan<T, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  using storage = typename scan::TempStorage;

  /// Joins the values of all earlier threads, and leaves those of all threads in `total`.
  /// A barrier must pass before `shared` is used again.
  template <class Op>
  MLA_DEVICE static T exclusive(storage& shared, T value, T identity, Op op, T& total) {
    T before;
    scan(shared).ExclusiveScan(value, before, identity, op, total);
    return before;
  }
};

}  // namespace mla::detail::arch
