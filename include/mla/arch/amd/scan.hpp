// The workgroup scan of arch/arch.hpp, from rocPRIM.
#pragma once

#include <rocprim/block/block_scan.hpp>

#include "mla/core/platform.hpp"

namespace mla::detail::arch {

template <class T, int Threads>
struct workgroup_scan {
  using scan = rocprim::block_scan<T, static_cast<unsigned>(Threads)>;
  using storage = typename scan::storage_type;

  /// Joins the values of all earlier threads, and leaves those of all threads in `total`.
  /// A barrier must pass before `shared` is used again.
  template <class Op>
  MLA_DEVICE static T exclusive(storage& shared, T value, T identity, Op op, T& total) {
    T before = identity;
    scan().exclusive_scan(value, before, identity, total, shared, op);
    return before;
  }
};

}  // namespace mla::detail::arch
