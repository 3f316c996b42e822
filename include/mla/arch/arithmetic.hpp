// What the arithmetic that the CPU shares needs of each GPU. Unlike arch.hpp, it also compiles with a host
// compiler.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "mla/core/math.hpp"
#include "mla/core/numbers.hpp"

#if MLA_CUDA
#include "mla/arch/nvidia/fp8.hpp"
#endif

namespace mla::detail::arch {

/// Stores eight values with the bytes of `from_float`, if the GPU has an instruction for that. Returns
/// whether it has.
template <class T>
MLA_HOST_DEVICE bool store_converted([[maybe_unused]] T* to, [[maybe_unused]] const vec<float, 8>& values) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (std::is_same_v<T, fp8_e4m3fn>) {
    *reinterpret_cast<vec<std::uint32_t, 2>*>(to) = {pack_fp8({values[0], values[1], values[2], values[3]}),
                                                     pack_fp8({values[4], values[5], values[6], values[7]})};
    return true;
  }
#endif
  return false;
}

/// a * b + c, rounded once. It is never packed with a neighbour, since gfx950 is reported to lose a product
/// of one packed form at times.
MLA_HOST_DEVICE float multiply_add(float a, float b, float c) {
  float sum = ::fmaf(a, b, c);
#if defined(__gfx950__) && defined(__AMDGCN__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace mla::detail::arch
