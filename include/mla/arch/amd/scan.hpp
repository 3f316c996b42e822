// The workgroup scan of arch/arch.hpp, from rocPRIM.
#pragma once

#include <rocprim/block/block_scan.hpp>

#include "mla/arch/amd/device.hpp"

namespace mla::detail::arch {

/// A barrier here is always the whole workgroup's.
template <int Threads>
inline constexpr int quickest_scan_threads = Threads;
template <int Threads>
inline constexpr int shortest_scan_threads = Threads;

template <class T, int Threads>
struct workgroup_scan {
  using scan = rocprim::block_scan<T, static_cast<unsigned>(Threads)>;

  /// Room for rocPRIM's, a value for each wave. That has another size in the host's pass, where ROCm 7 takes
  /// a wave to have 32 lanes, and the host lays out the LDS.
  struct storage {
    alignas(16) unsigned char bytes[sizeof(T) * Threads / wave_size];
  };

  MLA_DEVICE static void sync() { sync_workgroup(); }

  /// Joins the values of all earlier threads, and leaves those of all threads in `total`.
  /// A barrier must pass before `shared` is used again.
  template <class Op>
  MLA_DEVICE static T exclusive(storage& shared, T value, T identity, Op op, T& total) {
    // In ROCm 6, naming rocPRIM's storage type warns that the class behind it is deprecated.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    using inner = typename scan::storage_type;
    static_assert(compiled_target == target::none ||
                  (sizeof(inner) <= sizeof(storage) && alignof(inner) <= alignof(storage)));
    T before = identity;
    scan().exclusive_scan(value, before, identity, total, reinterpret_cast<inner&>(shared), op);
#pragma GCC diagnostic pop
    return before;
  }
};

}  // namespace mla::detail::arch
