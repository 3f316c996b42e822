// The host's vector instructions. Few programs are compiled for more than SSE2, so on x86 a kernel is
// compiled for each set, and one is chosen at run time. Other processors get the compiler's own 128-bit
// vectors.
#pragma once

#include <cstdint>

#include "mla/core/platform.hpp"

#if defined(__x86_64__) && !MLA_DEVICE_PASS
#define MLA_X86 1
#define MLA_X86_TARGET(features) [[gnu::target(features)]]
#else
#define MLA_X86 0
#define MLA_X86_TARGET(features)
#endif

namespace mla::detail::host {

/// Each includes those before it.
enum class instructions { portable, avx2, avx512, avx512_bf16 };

/// A register of floats, the same as integers, and how many sums a product keeps in registers: enough to hide
/// the latency of a multiply-add.
struct simd128 {
  using floats = float __attribute__((vector_size(16)));
  using words = std::uint32_t __attribute__((vector_size(16)));
  static constexpr int sums = 8;
};

struct simd256 {
  using floats = float __attribute__((vector_size(32)));
  using words = std::uint32_t __attribute__((vector_size(32)));
  static constexpr int sums = 8;
};

struct simd512 {
  using floats = float __attribute__((vector_size(64)));
  using words = std::uint32_t __attribute__((vector_size(64)));
  static constexpr int sums = 16;
};

inline instructions widest_instructions() {
#if MLA_X86
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return instructions::portable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return instructions::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? instructions::avx512_bf16 : instructions::avx512;
#else
  return instructions::portable;
#endif
}

/// Intel's cores take longer over a product of bf16 pairs than over the two multiply-adds that it replaces.
inline instructions quickest_instructions() {
  const instructions widest = widest_instructions();
#if MLA_X86
  if (widest == instructions::avx512_bf16 && __builtin_cpu_is("intel")) return instructions::avx512;
#endif
  return widest;
}

// Kernel::run and all that it calls are always inlined, and so are compiled with these functions'
// instructions.
template <class Kernel, class... Arguments>
MLA_X86_TARGET("avx2,fma")
void with_avx2(Arguments... arguments) {
  Kernel::template run<simd256>(arguments...);
}

template <class Kernel, class... Arguments>
MLA_X86_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
void with_avx512(Arguments... arguments) {
  Kernel::template run<simd512>(arguments...);
}

/// Calls Kernel::run<Simd>(arguments...) for the widest Simd of `set`.
template <class Kernel, class... Arguments>
void run_kernel([[maybe_unused]] instructions set, Arguments... arguments) {
#if MLA_X86
  if (set >= instructions::avx512) return with_avx512<Kernel>(arguments...);
  if (set == instructions::avx2) return with_avx2<Kernel>(arguments...);
#endif
  Kernel::template run<simd128>(arguments...);
}

/// Each word holds two bf16. Adds both products of `pair` with each lane of `pairs`, and takes subnormals as
/// 0.
MLA_X86_TARGET("avx512f")
inline void add_pair_products([[maybe_unused]] simd512::floats& sum,
                              [[maybe_unused]] const std::uint32_t& pair,
                              [[maybe_unused]] const simd512::floats& pairs) {
#if MLA_X86
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(pairs), "m"(pair));
#endif
}

}  // namespace mla::detail::host
