// Stores eight floats as fp8 by a GPU's own instruction, where that gives the bytes of `from_float`.
// Unlike arch.hpp, it also compiles with a host compiler.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/format/format.hpp"

#if MLA_CUDA
#include "mla/arch/nvidia/fp8.hpp"
#endif

namespace mla::detail::arch {

/// As element<T>::write.
template <class T>
MLA_HOST_DEVICE void write_octet(T* row, int i, const octet& values) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (std::is_same_v<T, fp8_e4m3fn>) {
    *reinterpret_cast<vec<std::uint32_t, 2>*>(row + i) = {
        pack_fp8({values[0], values[1], values[2], values[3]}),
        pack_fp8({values[4], values[5], values[6], values[7]})};
    return;
  }
#endif
  element<T>::write(row, i, values);
}

}  // namespace mla::detail::arch
