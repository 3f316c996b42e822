// What a test may set in the simulated GPU, and what it may read back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "mla/core/platform.hpp"

namespace mla::sim {

using detail::target;

/// One per program; machine/chip.cpp defines it.
extern const target chip;

/// A deliberate defect of the machine, for showing that the tests notice one.
struct defects {
  std::string dropped_barrier{};  ///< "file:line" of a barrier that stops no wave
  std::string dropped_wait{};     ///< "file:line" of a wait that lands no load
  bool swapped_lanes = false;     ///< lane groups 1 and 2 of an MFMA's first operand change places
  bool wrong_fp8_bias = false;    ///< fp8 has the other chip's bias
};

struct machine_settings {
  int compute_units = 0;   ///< MLA_SIM_CUS
  std::uint32_t seed = 0;  ///< MLA_SIM_SEED: with the launch's number, it fixes every shuffled order
  bool counting = false;   ///< whether to keep the counters, which costs time
  sim::defects defects{};
};

/// Instructions are counted once per wave.
struct machine_counters {
  std::int64_t mfma = 0;
  std::int64_t lds_clocks = 0;           ///< of reads and writes, conflicts included
  std::int64_t lds_conflict_clocks = 0;  ///< the part of those that conflicts add
  std::int64_t watched_bytes = 0;        ///< read from watched memory
  std::int64_t distinct_bytes = 0;       ///< of those, read for the first time

  // By "file:line".
  std::map<std::string, std::int64_t> barriers;
  std::map<std::string, std::int64_t> waits;  ///< those that landed a load
  std::map<int, std::int64_t> rare_paths;
};

machine_settings& settings();
machine_counters& counters();

/// Zeroes the counters, and watches no memory.
void reset_counters();

/// Counts the loads from this memory.
void watch(const void* begin, std::size_t bytes);

struct grid {
  int workgroups = 1;
  int threads = 64;
  std::size_t lds_bytes = 0;
  std::span<const std::byte> parameters{};  ///< of the kernel
};

/// Of one CU.
std::size_t lds_capacity();

/// Runs `kernel` in every lane of the grid, and returns when all have ended.
void run(const grid& shape, const std::function<void()>& kernel);

}  // namespace mla::sim
