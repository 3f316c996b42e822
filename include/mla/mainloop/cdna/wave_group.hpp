// A wave group is four waves, one on each SIMD of a CU. A workgroup is one wave group that does both
// products, or two that are specialized: one scores and the other accumulates.
#pragma once

#include <utility>

#include "mla/arch/amd/device.hpp"

namespace mla::detail::cdna {

inline constexpr int wave_group_waves = 4;
inline constexpr int wave_group_threads = wave_group_waves * arch::wave_size;

/// A thread's number in its wave group. The lanes of a wave form four lane groups of sixteen.
struct thread_id {
  int thread;
  int wave;  // in a scalar register

  /// The compiler cannot tell that this is the same each time. Otherwise it would work out at the kernel's
  /// start all that follows from it, and keep that in registers throughout.
  MLA_DEVICE static thread_id find() {
    int thread = arch::thread_index();
    arch::settle(thread);
    thread &= wave_group_threads - 1;
    return {thread, arch::uniform(thread / arch::wave_size) & (wave_group_waves - 1)};
  }

  [[nodiscard]] MLA_DEVICE int lane() const { return thread % arch::wave_size; }
  [[nodiscard]] MLA_DEVICE int lane_in_group() const { return lane() % 16; }
  [[nodiscard]] MLA_DEVICE int lane_group() const { return lane() / 16; }
};

/// The compiler would pair fp32 operations in packed instructions, and those wait for the other wave group's
/// MFMAs to stop.
template <class Layout>
MLA_DEVICE float unpaired(float x) {
  return Layout::specialized ? arch::opaque(x) : x;
}

/// Why a step leaves its usual path.
enum class rare {
  large_strides,
  largest_code,
  masked_tokens,
  raise_maxima,
  rescale_sums,
  rescale_output,
  empty_piece,
  trailing_holes,
  shard
};

/// Calls step(phase, first token) for each tile of [first, end). The phases count modulo their number, and
/// are constants.
template <int Tokens, int... Phase, class Step>
MLA_DEVICE void for_each_tile(int first, int end, std::integer_sequence<int, Phase...> /*phases*/,
                              Step step) {
  constexpr int last = sizeof...(Phase) - 1;
  const auto take = [&](int phase) {
    step(phase, first);
    first += Tokens;
  };
  // The inner steps have no exit: with one, the compiler loses count of the loads and waits for them all.
  // NOLINTNEXTLINE(bugprone-infinite-loop): take() moves `first`
  while (end - first > last * Tokens) (take(Phase), ...);
  ((Phase < last && first < end ? take(Phase) : void()), ...);
}

}  // namespace mla::detail::cdna
