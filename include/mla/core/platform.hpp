// Names the compiler and the GPU targets, and spells function attributes for each compiler.
#pragma once

// An empty row's LSE is -inf and a corrupt request's result NaN, so a compiler must not assume them away.
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "mla computes with infinities and NaN. Drop -ffast-math here, or add -fno-finite-math-only after it."
#endif

// MLA_HIP or MLA_CUDA is 1 in a translation unit that can hold kernels. The wave simulator under test/
// defines MLA_SIMULATOR to run the HIP code through a host compiler.
#if defined(__HIP__) || defined(MLA_SIMULATOR)
#define MLA_HIP 1
#define MLA_CUDA 0
#elif defined(__CUDACC__)
#define MLA_HIP 0
#define MLA_CUDA 1
#else
#define MLA_HIP 0
#define MLA_CUDA 0
#endif
#define MLA_GPU (MLA_HIP || MLA_CUDA)

#if MLA_GPU && !defined(MLA_SIMULATOR)
#define MLA_DEVICE __attribute__((device)) __attribute__((always_inline)) inline
#define MLA_HOST_DEVICE __attribute__((host)) MLA_DEVICE
#define MLA_KERNEL(threads, workgroups_per_cu) __global__ __launch_bounds__(threads, workgroups_per_cu)
#else
#define MLA_DEVICE inline
#define MLA_HOST_DEVICE inline
#define MLA_KERNEL(threads, workgroups_per_cu)
#endif

// These four are private. The first keeps a function's code out of its caller's where that pays, which is on
// Hopper: see schedule/call_copy.hpp.
#if MLA_CUDA
#define MLA_OUT_OF_LINE __attribute__((device)) __attribute__((noinline)) inline
#else
#define MLA_OUT_OF_LINE MLA_DEVICE
#endif
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define MLA_DEVICE_PASS 1
#define MLA_UNROLL _Pragma("unroll")
#define MLA_NO_UNROLL _Pragma("unroll 1")
#else
#define MLA_DEVICE_PASS 0
#define MLA_UNROLL
#define MLA_NO_UNROLL
#endif

namespace mla::detail {

/// The GPUs that have a main loop.
enum class target { none, gfx942, gfx950, sm_90a };

/// The most shared memory (LDS) that a workgroup can have.
constexpr int shared_memory_of(target chip) {
  if (chip == target::sm_90a) return 227 * 1024;
  return (chip == target::gfx950 ? 160 : 64) * 1024;
}

}  // namespace mla::detail
