// rocPRIM's reduction over a workgroup. As there, only thread 0 gets the result.
#pragma once

#include <numeric>

#include "rocprim/warp/warp_reduce.hpp"

namespace rocprim {

template <class T, unsigned Threads>
class block_reduce {
  static constexpr int waves = Threads / mla::sim::lanes;
  using in_wave = warp_reduce<T, mla::sim::lanes, true>;

 public:
  struct storage_type {
    T wave_totals[waves];
  };

  template <class Op>
  void reduce(T input, T& output, storage_type& storage, Op op) {
    const int thread = mla::sim::here().thread;
    typename in_wave::storage_type unused;
    T total;
    in_wave().reduce(input, total, unused, op);
    if (mla::sim::lane() == 0) storage.wave_totals[thread / mla::sim::lanes] = total;
    mla::sim::barrier();
    output = thread == 0 ? std::accumulate(storage.wave_totals + 1, storage.wave_totals + waves, total, op)
                         : input;
  }
};

}  // namespace rocprim
