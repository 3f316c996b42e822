// rocPRIM's reduction over neighbouring lanes, in the form that gives all of them the result.
#pragma once

#include <numeric>

#include "sim/lane.hpp"

namespace rocprim {

template <class T, unsigned Lanes, bool UseAllReduce>
class warp_reduce {
  static_assert(UseAllReduce && mla::sim::lanes % Lanes == 0);

 public:
  struct storage_type {};

  template <class Op>
  void reduce(T input, T& output, storage_type& /*storage*/, Op op) {
    const T* inputs = mla::sim::gather("rocprim::warp_reduce", input) + (mla::sim::lane() / Lanes * Lanes);
    output = std::accumulate(inputs + 1, inputs + Lanes, inputs[0], op);
  }
};

}  // namespace rocprim
