// The device-side names of arch/arch.hpp, for CUDA.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr target compiled_target = target::sm_90a;
#else
inline constexpr target compiled_target = target::none;
#endif

inline constexpr int wave_size = 32;

MLA_DEVICE int thread_index() {
  const auto index = static_cast<int>(threadIdx.x);
  __builtin_assume(index >= 0);  // so that lane arithmetic compiles to shifts and masks
  return index;
}
MLA_DEVICE int workgroup_index() { return static_cast<int>(blockIdx.x); }
MLA_DEVICE int workgroup_count() { return static_cast<int>(gridDim.x); }
MLA_DEVICE int workgroup_in_team_order(int /*team_size*/) { return workgroup_index(); }
MLA_DEVICE void sync_workgroup() { __syncthreads(); }
MLA_DEVICE void sync_wave() { __syncwarp(); }

template <class T>
MLA_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char mla_shared_memory[];
  return *reinterpret_cast<T*>(mla_shared_memory);
}

/// Instructions take parameters straight from constant memory, so they never hold registers.
template <class T>
MLA_DEVICE const T& reread_parameter(const T& value, std::size_t /*offset*/) {
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary
}

template <std::size_t Bytes>
MLA_DEVICE void prefetch_parameters() {}

MLA_DEVICE int uniform(int x) { return __shfl_sync(~0U, x, 0); }
MLA_DEVICE int from_lane(int x, int lane) { return __shfl_sync(~0U, x, lane); }

/// What is computed from it cannot be hoisted above this call, where it would hold registers through code
/// that needs them.
MLA_DEVICE int fresh_lane() {
  unsigned lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane & 31);
}

/// As fresh_lane(), for the thread's number.
MLA_DEVICE int fresh_thread() {
  unsigned thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread & 1023);
}

/// In a form that the compiler knows to be uniform and small.
MLA_DEVICE int wave_index() { return uniform(fresh_thread() / 32) & 31; }

MLA_DEVICE bool any(bool x) { return __any_sync(~0U, static_cast<int>(x)) != 0; }
MLA_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0U, x, mask); }

MLA_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MLA_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MLA_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MLA_DEVICE float fmax(float a, float b) { return ::fmaxf(a, b); }

template <half_float T>
MLA_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t word;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
#else
  word = from_float<T>(low).bits | std::uint32_t{from_float<T>(high).bits} << 16;
#endif
  return word;
}

/// `pointer` and `bytes` are multiples of 16.
MLA_DEVICE void prefetch([[maybe_unused]] const void* pointer, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
#endif
}

MLA_DEVICE void prefetch_parts(const void* latent, int latent_bytes, const void* rope, int rope_bytes) {
  const bool adjacent = rope == static_cast<const unsigned char*>(latent) + latent_bytes;
  prefetch(latent, adjacent ? latent_bytes + rope_bytes : latent_bytes);
  if (!adjacent && rope_bytes > 0) prefetch(rope, rope_bytes);
}

MLA_DEVICE void touch(const std::int32_t* word) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(word) : "memory");
}

MLA_DEVICE void discard_line([[maybe_unused]] void* line) {
#if __CUDA_ARCH__ >= 800
  if (reinterpret_cast<std::uintptr_t>(line) % 128 == 0)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

MLA_DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MLA_DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace mla::detail::arch
