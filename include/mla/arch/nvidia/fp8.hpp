// Hopper's instructions for e4m3fn. They take the code 0x7F for NaN, so they do not serve e4m3fnuz.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/wgmma.hpp"

namespace mla::detail::arch {

/// The two codes in one half of `word`, as two fp16. Exact.
MLA_DEVICE std::uint32_t fp8_to_fp16(std::uint32_t word, int half) {
  std::uint32_t pair = 0;
  if (half == 0) {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\ncvt.rn.f16x2.e4m3x2 %0, low;\n}"
        : "=r"(pair)
        : "r"(word));
  } else {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\ncvt.rn.f16x2.e4m3x2 %0, high;\n}"
        : "=r"(pair)
        : "r"(word));
  }
  return pair;
}

/// Four values as a word of codes, rounded to nearest.
MLA_DEVICE std::uint32_t pack_fp8(const vec<float, 4>& values) {
  std::uint32_t word = 0;
  asm("{\n.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

/// Code i of each half of two words: from a, b, a, b.
MLA_DEVICE std::uint32_t interleave_fp8(std::uint32_t a, std::uint32_t b, int i) {
  return __byte_perm(a, b, i == 0 ? 0x6240 : 0x7351);
}

// clang-format off
#define MLA_SUMS_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                      "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define MLA_PRODUCT(n, sums, i0, i1, i2, i3, i4, i5, ...)                                                    \
  if constexpr (std::is_same_v<A, register_operand>) {                                                      \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " i1 ", 0;\n"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" sums "}, {" i2 "," i3 "," i4  \
                 "," i5 "}, " i0 ", keep, 1, 1;\n}"                                                         \
                 : __VA_ARGS__                                                                              \
                 : "l"(b.descriptor()), "r"(keep), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));             \
  } else {                                                                                                  \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " i1 ", 0;\n"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" sums "}, " i2 ", " i0         \
                 ", keep, 1, 1;\n}"                                                                         \
                 : __VA_ARGS__                                                                              \
                 : "l"(b.descriptor()), "r"(keep), "l"(a.descriptor()));                                    \
  }

/// product() over 32 codes: a word of A holds four in place of two values. Neither operand can be
/// transposed, and the sums keep only 14 bits.
template <int Sums, class A>
MLA_DEVICE void fp8_product(float (&d)[Sums], const A& a, shared_operand<> b, bool accumulate) {
  const int keep = accumulate ? 1 : 0;
  if constexpr (Sums == 16) {
    MLA_PRODUCT(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15",
                "%16", "%17", "%18", "%19", "%20", "%21", MLA_SUMS_8(0), MLA_SUMS_8(8))
  } else {
    static_assert(Sums == 32);
    MLA_PRODUCT(64, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,"
                "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31",
                "%32", "%33", "%34", "%35", "%36", "%37",
                MLA_SUMS_8(0), MLA_SUMS_8(8), MLA_SUMS_8(16), MLA_SUMS_8(24))
  }
}

#undef MLA_PRODUCT
#undef MLA_SUMS_8
// clang-format on

}  // namespace mla::detail::arch
