// Integer arithmetic through floats, for code that runs once a call and costs as much as it is long.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"

namespace mla::detail {

/// ceil(a / b) for a >= 0 and b > 0, in a third of the instructions of a division. From a quotient of 2^19 on
/// it may be a millionth too large, but it is never too small.
template <class T>
MLA_DEVICE T quick_ceil_div(T a, int b) {
  const float above = static_cast<float>(a) * arch::reciprocal(static_cast<float>(b)) * (1.0F + 0x1p-21F);
  const auto estimate = static_cast<T>(above);
  return estimate * b >= a ? estimate : estimate + 1;
}

/// a / b for 0 <= a < 2^52 and b > 0, where that fits an int. An AMD wave lacks the scalar registers for a
/// division of wide integers.
MLA_DEVICE int wide_quotient(std::int64_t a, int b) {
  if constexpr (arch::compiled_target == target::sm_90a) {
    return static_cast<int>(static_cast<std::uint64_t>(a) / static_cast<unsigned>(b));
  } else {
    return static_cast<int>((static_cast<double>(a) + 0.5) / b);
  }
}

/// For x > 0, up to 2^24.
MLA_DEVICE int floor_log2(int x) { return (bit_cast<int>(static_cast<float>(x)) >> 23) - 127; }

}  // namespace mla::detail
