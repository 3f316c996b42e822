// The reductions of arch/reduce.hpp, from CUB.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "mla/arch/nvidia/device.hpp"

namespace mla::detail::arch {

template <int Lanes, class T, class Op>
MLA_DEVICE T reduce_lanes(T value, Op op) {
  using reduction = cub::WarpReduce<T, Lanes>;
  typename reduction::TempStorage unused;  // a power of two needs no shared memory
  // CUB leaves the result in the first of the lanes.
  return __shfl_sync(~0U, reduction(unused).Reduce(value, op), 0, Lanes);
}

template <class T, int Threads>
struct workgroup_reduce {
  using reduction = cub::BlockReduce<T, Threads>;
  using storage = typename reduction::TempStorage;

  template <class Op>
  MLA_DEVICE static T reduce(storage& shared, T value, Op op) {
    return reduction(shared).Reduce(value, op);
  }
};

}  // namespace mla::detail::arch
