// The operands of the 16 x 16 matrix instructions, in one form for both chips and every type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/amd/device.hpp"

namespace mla::detail::arch {

/// The encoding that a chip's fp8 instructions read and write.
template <target Target>
using native_fp8 = std::conditional_t<Target == target::gfx942, fp8_e4m3fnuz, fp8_e4m3fn>;

// Lane l is number l % 16 of lane group l / 16.

/// One lane's part of a 16 x 32 operand: eight values of the row with its number. Which eight of the 32 a
/// lane group holds is free, as long as both operands of a product agree.
template <class T>
using fragment = words<2 * sizeof(T)>;

/// One lane's part of a 16 x 16 result. Value r is for row 4 * group + r of the first operand, and the row
/// of the second that has the lane's number.
using accumulator = vec<float, 4>;

/// `Count` words from `first` on.
template <int Count, int N>
MLA_DEVICE words<Count> slice(const words<N>& all, int first) {
  words<Count> part;
  MLA_UNROLL
  for (int i = 0; i < Count; ++i) part[i] = all[first + i];
  return part;
}

/// Whether multiply() is one MFMA of depth 128. Its `sum` must pass through await_sums() if a shallower one
/// made it.
template <class T, int N>
inline constexpr bool deep_product = fp8_float<T> && compiled_target == target::gfx950 && N == 4;

/// sum + a b^T, over a depth of 32 N, with the deepest instruction that the chip has for T.
template <class T, int N>
MLA_DEVICE accumulator multiply(const vec<fragment<T>, N>& a, const vec<fragment<T>, N>& b, accumulator sum) {
  if constexpr (deep_product<T, N>) {
    return mfma_16x16x128<T>(detail::bit_cast<words<8>>(a), detail::bit_cast<words<8>>(b), sum);
  } else {
    MLA_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (fp8_float<T>) {
        sum = mfma_16x16x32_fp8(a[i], b[i], sum);
      } else if constexpr (compiled_target == target::gfx950) {
        sum = mfma_16x16x32<T>(a[i], b[i], sum);
      } else {
        sum = mfma_16x16x16<T>(slice<2>(a[i], 0), slice<2>(b[i], 0), sum);
        sum = mfma_16x16x16<T>(slice<2>(a[i], 2), slice<2>(b[i], 2), sum);
      }
    }
    return sum;
  }
}

/// The same for operands of 32 x 64 on gfx950: see mfma_32x32x64().
template <class T>
MLA_DEVICE vec<float, 16> multiply(const vec<fragment<T>, 4>& a, const vec<fragment<T>, 4>& b,
                                   const vec<float, 16>& sum) {
  return mfma_32x32x64<T>(detail::bit_cast<words<8>>(a), detail::bit_cast<words<8>>(b), sum);
}

/// Half `half` of `low`, then the same half of `high`.
MLA_DEVICE std::uint32_t join_halves(std::uint32_t low, std::uint32_t high, int half) {
  return permute_bytes(high, low, half == 0 ? 0x05040100 : 0x07060302);
}

/// The bytes of half `half` of `low` and `high`, in turn.
MLA_DEVICE std::uint32_t interleave_bytes(std::uint32_t low, std::uint32_t high, int half) {
  return permute_bytes(high, low, half == 0 ? 0x05010400 : 0x07030602);
}

}  // namespace mla::detail::arch
