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
enum class instructions { portable, avx2 };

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

inline instructions widest_instructions() {
#if MLA_X86
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? instructions::avx2
                                                                         : instructions::portable;
#else
  return instructions::portable;
#endif
}

inline instructions quickest_instructions() { return widest_instructions(); }

// Kernel::run and all that it calls are always inlined, and so are compiled with these functions'
// instructions.
template <class Kernel, class... Arguments>
MLA_X86_TARGET("avx2,fma")
void with_avx2(Arguments... arguments) {
  Kernel::template run<simd256>(arguments...);
}

/// Calls Kernel::run<Simd>(arguments...) for the widest Simd of `set`.
template <class Kernel, class... Arguments>
void run_kernel([[maybe_unused]] instructions set, Arguments... arguments) {
#if MLA_X86
  if (set == instructions::avx2) return with_avx2<Kernel>(arguments...);
#endif
  Kernel::template run<simd128>(arguments...);
}

}  // namespace mla::detail::host
