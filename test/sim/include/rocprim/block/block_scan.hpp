// rocPRIM's scan over a workgroup. As there, the storage is one value per wave, the
// reduction leaves out the initial value, and the storage is still being read when the call returns.
#pragma once

#include "sim/lane.hpp"

namespace rocprim {

template <class T, unsigned Threads>
class block_scan {
  static constexpr int waves = Threads / mla::sim::lanes;

 public:
  struct storage_type {
    T wave_totals[waves];
  };

  template <class Op>
  void exclusive_scan(T input, T& output, T initial, T& reduction, storage_type& storage, Op op) {
    const int wave = mla::sim::here().thread / mla::sim::lanes;
    const int lane = mla::sim::lane();
    const T* inputs = mla::sim::gather("rocprim::block_scan", input);
    const T earlier_lanes = join(inputs, lane, op);
    if (lane == 0) storage.wave_totals[wave] = join(inputs, mla::sim::lanes, op);
    mla::sim::barrier();
    output = wave == 0 ? initial : op(initial, join(storage.wave_totals, wave, op));
    if (lane > 0) output = op(output, earlier_lanes);
    reduction = join(storage.wave_totals, waves, op);
  }

 private:
  /// Of at least the first value.
  template <class Op>
  static T join(const T* values, int count, Op op) {
    T result = values[0];
    for (int i = 1; i < count; ++i) result = op(result, values[i]);
    return result;
  }
};

}  // namespace rocprim
