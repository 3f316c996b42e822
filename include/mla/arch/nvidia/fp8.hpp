// Hopper's instructions for e4m3fn. They take the code 0x7F for NaN, so they do not serve e4m3fnuz.
#pragma once

#include <cstdint>

#include "mla/arch/nvidia/sm90.hpp"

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

}  // namespace mla::detail::arch
