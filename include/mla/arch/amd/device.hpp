// The device-side names of arch/arch.hpp, for HIP. Those that are a single instruction are in
// instructions.hpp.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/amd/instructions.hpp"
#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

inline constexpr int wave_size = 64;

template <class T>
MLA_DEVICE T& shared_memory() {
  return *static_cast<T*>(lds_base());
}

MLA_DEVICE int lane_index() { return thread_index() % wave_size; }

/// In a scalar register. The mask only tells the compiler its range.
MLA_DEVICE int wave_index() { return uniform(thread_index() / wave_size) & 15; }

/// Each of a chip's eight dies (XCDs) has its own L2, and workgroups are dealt to them in turn. So this deals
/// whole teams to them in turn, as far as there are eight left. Only speed depends on it.
MLA_DEVICE int workgroup_in_team_order(int team_size) {
  constexpr int dies = 8;
  const int index = workgroup_index();
  if (team_size == 1) return index;
  const int turn = quotient(index, dies);
  // Half a step is far more than the reciprocal's error.
  const float teams = (static_cast<float>(turn) + 0.5F) * reciprocal(static_cast<float>(team_size));
  const int first_turn = uniform(static_cast<int>(teams)) * team_size;
  if ((first_turn + team_size) * dies > workgroup_count()) return index;
  return (first_turn * dies) + ((index - (turn * dies)) * team_size) + (turn - first_turn);
}

MLA_DEVICE float shuffle_xor(float x, int mask) {
  return detail::bit_cast<float>(read_lane_at((lane_index() ^ mask) * 4, detail::bit_cast<std::uint32_t>(x)));
}

MLA_DEVICE int from_lane(int x, int lane) {
  return uniform(static_cast<int>(read_lane_at(lane * 4, static_cast<std::uint32_t>(x))));
}

MLA_DEVICE int fresh_lane() { return opaque(lane_index()) & (wave_size - 1); }
MLA_DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }

template <half_float T>
MLA_DEVICE std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, fp16>) {
    return floats_to_fp16(low, high);
  } else {
    return floats_to_bf16(low, high);
  }
}

/// Zeros in global memory, as many as the longest plane of a row has bytes. Reading them in place of a row
/// that is absent takes no branch.
MLA_DEVICE const void* zero_row() {
  alignas(16) static constexpr unsigned char zeros[1024] = {};
  return zeros;
}

MLA_DEVICE int wave_max(int x) {
  const int lane = fresh_lane();  // or else the six addresses would be held through the main loop
  MLA_UNROLL
  for (int mask = 1; mask < wave_size; mask *= 2)
    x = detail::max(x, static_cast<int>(read_lane_at((lane ^ mask) * 4, static_cast<std::uint32_t>(x))));
  return uniform(x);
}

// CDNA has no instructions for these hints.
MLA_DEVICE void prefetch_parts(const void* /*latent*/, int /*latent_bytes*/, const void* /*rope*/,
                               int /*rope_bytes*/) {}
MLA_DEVICE void touch(const std::int32_t* /*word*/) {}
MLA_DEVICE void discard_line(void* /*line*/) {}

}  // namespace mla::detail::arch
