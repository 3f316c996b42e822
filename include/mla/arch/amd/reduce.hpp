// The reductions of arch/reduce.hpp, from rocPRIM.
#pragma once

#include <rocprim/block/block_reduce.hpp>
#include <rocprim/warp/warp_reduce.hpp>

#include "mla/arch/amd/device.hpp"

namespace mla::detail::arch {

// In ROCm 6, naming rocPRIM's storage type warns that the class behind it is deprecated.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

template <int Lanes, class T, class Op>
MLA_DEVICE T reduce_lanes(T value, Op op) {
  using reduction = rocprim::warp_reduce<T, static_cast<unsigned>(Lanes), /*UseAllReduce=*/true>;
  typename reduction::storage_type unused;  // a power of two needs no LDS
  reduction().reduce(value, value, unused, op);
  return value;
}

template <class T, int Threads>
struct workgroup_reduce {
  using reduction = rocprim::block_reduce<T, static_cast<unsigned>(Threads)>;
  struct storage {
    typename reduction::storage_type inner;
  };

  template <class Op>
  MLA_DEVICE static T reduce(storage& shared, T value, Op op) {
    reduction().reduce(value, value, shared.inner, op);
    return value;
  }
};

#pragma GCC diagnostic pop

}  // namespace mla::detail::arch
