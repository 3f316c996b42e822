// A crew is four waves, one on each SIMD of a CU. A workgroup is one crew that does both products, or two
// that do one each.
#pragma once

#include <utility>

#include "mla/arch/amd/device.hpp"

namespace mla::detail::cdna {

inline constexpr int crew_waves = 4;
inline constexpr int crew_threads = crew_waves * arch::wave_size;

/// A thread's place in its crew. The lanes of a wave form four groups of sixteen.
struct seat {
  int thread;
  int wave;  // in a scalar register

  /// The compiler cannot tell that this is the same each time. Otherwise it would work out at the kernel's
  /// start all that follows from it, and keep that in registers throughout.
  MLA_DEVICE static seat find() {
    int thread = arch::thread_index();
    arch::settle(thread);
    thread &= crew_threads - 1;
    return {thread, arch::uniform(thread / arch::wave_size) & (crew_waves - 1)};
  }

  [[nodiscard]] MLA_DEVICE int lane() const { return thread % arch::wave_size; }
  [[nodiscard]] MLA_DEVICE int lane_in_group() const { return lane() % 16; }
  [[nodiscard]] MLA_DEVICE int lane_group() const { return lane() / 16; }
};

/// Why a step leaves its usual path.
enum class rare { large_strides, largest_code, causal_mask, raise_maxima, rescale_sums, rescale_output };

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
