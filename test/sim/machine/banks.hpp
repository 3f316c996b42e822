// The time that the LDS takes over one wave's read or write.
//
// The lanes are served in phases. A phase takes one clock, or as many as the most distinct words that it
// wants from one bank; atomics on one word take turns too. The read phases are from published measurements on
// MI300X and MI350X; see docs/simulator.md.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "sim/control.hpp"
#include "sim/lane.hpp"

namespace mla::sim {

struct lds_instruction {
  lds_access kind = lds_access::read;
  int bytes = 0;                     // per lane
  std::array<int, lanes> offsets{};  // negative for a lane that takes no part
};

struct lds_time {
  int clocks = 0;
  int conflict_clocks = 0;
};

/// `width` is in words, and `banks` is 32 or 64.
inline int phase_of(int lane, bool write, int width, int banks) {
  if (write || width < 4) return lane / (banks / width);
  // 16-byte reads take the fours of each half wave out of order.
  constexpr std::array of_four_with_32_banks{0, 1, 2, 3, 1, 0, 3, 2};
  constexpr std::array of_four_with_64_banks{0, 1, 1, 0, 1, 0, 0, 1};
  const auto four = static_cast<std::size_t>(lane % 32 / 4);
  return banks == 32 ? (lane / 32 * 4) + of_four_with_32_banks[four]
                     : (lane / 32 * 2) + of_four_with_64_banks[four];
}

inline lds_time time_of(const lds_instruction& instruction, target gpu) {
  const bool write = instruction.kind != lds_access::read;
  const int banks = gpu == target::gfx950 && !write ? 64 : 32;
  const int width = (instruction.bytes + 3) / 4;
  lds_time time;
  for (int phase = 0; phase < lanes * width / banks; ++phase) {
    std::vector<int> words;
    for (int lane = 0; lane < lanes; ++lane) {
      const int offset = instruction.offsets[lane];
      if (offset < 0 || phase_of(lane, write, width, banks) != phase) continue;
      for (int word = offset / 4; word < (offset / 4) + width; ++word) {
        const bool shared = instruction.kind != lds_access::atomic && std::ranges::count(words, word) > 0;
        if (!shared) words.push_back(word);
      }
    }
    std::array<int, 64> in_bank{};
    int clocks = 1;
    for (const int word : words) clocks = std::max(clocks, ++in_bank[word % banks]);
    time.clocks += clocks;
    time.conflict_clocks += clocks - 1;
  }
  return time;
}

}  // namespace mla::sim
