// One thin wrapper per CDNA instruction: all of the library's amdgcn builtins and asm, and no index
// arithmetic. The wave simulator under test/ replaces this file and no other.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

#if defined(__gfx942__)
inline constexpr target compiled_target = target::gfx942;
#elif defined(__gfx950__)
inline constexpr target compiled_target = target::gfx950;
#else
inline constexpr target compiled_target = target::none;
#endif

/// What the HIP runtime knows a kernel by.
template <class... Parameters>
const void* kernel_handle(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}

MLA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
MLA_DEVICE int workgroup_index() { return static_cast<int>(blockIdx.x); }
MLA_DEVICE int workgroup_count() { return static_cast<int>(gridDim.x); }

/// The launch's dynamic LDS.
MLA_DEVICE void* lds_base() {
  extern __shared__ __attribute__((aligned(1024))) unsigned char mla_shared_memory[];
  return mla_shared_memory;
}

/// Orders LDS reads and writes. Loads from global memory, to registers or to LDS, stay in flight.
MLA_DEVICE void sync_workgroup() { __syncthreads(); }

/// x of the first active lane, in a scalar register.
MLA_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

/// ds_bpermute_b32: x of lane `byte_address` / 4.
MLA_DEVICE std::uint32_t read_lane_at(int byte_address, std::uint32_t x) {
  return static_cast<std::uint32_t>(__builtin_amdgcn_ds_bpermute(byte_address, static_cast<int>(x)));
}

MLA_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
MLA_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
MLA_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

}  // namespace mla::detail::arch
