// What a simulated lane can do. The instruction models are made of these.
//
// A lane is a fiber. It runs alone until it calls a function marked "whole wave", which returns once all 64
// lanes have called it. A wave runs alone until its next barrier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <source_location>
#include <span>

namespace mla::sim {

inline constexpr int lanes = 64;

using site = std::source_location;

struct lane_place {
  int thread = 0;
  int threads = 0;
  int workgroup = 0;
  int workgroups = 0;
  std::span<const std::byte> parameters{};  ///< of the kernel
};

/// The running lane. Only the scheduler writes it.
inline lane_place running_lane;

inline const lane_place& here() { return running_lane; }
inline int lane() { return running_lane.thread & (lanes - 1); }

/// Ends the program: the kernel did what the hardware leaves undefined.
[[noreturn]] void violation(const char* what);

// Lanes and waves

/// Whole wave. `instruction` is a string literal; lanes that meet with different ones have diverged.
void converge(const char* instruction);

inline constexpr std::size_t max_gathered_bytes = 64;

/// Where the lanes leave their values for their next meeting.
std::byte* meeting_place();

/// Whole wave. Returns all lanes' values, which last until the caller next meets the others.
template <class T>
const T* gather(const char* instruction, const T& value) {
  static_assert(sizeof(T) <= max_gathered_bytes);
  std::byte* values = meeting_place();
  std::memcpy(values + (lane() * sizeof(T)), &value, sizeof(T));
  converge(instruction);
  return reinterpret_cast<const T*>(values);
}

/// Whole wave. Lands no load.
void barrier(site where = site::current());

/// Counts a wave that enters a branch which the audit leaves out of the hot path.
void enter_rare_path(int reason);

// Memory

enum class lds_access { read, write, atomic };

void* lds_base();

// These two check and count an access, which the caller then makes.
void note_lds_access(const void* address, int bytes, lds_access kind);
void note_global_read(const void* address, int bytes);

/// Starts a load to LDS address `wave_base + bytes * lane()`. Until a wait covers the load, that memory
/// holds poison and an access to it is a violation.
void load_to_lds(int wave_base, const void* from, int bytes);

/// Whole wave. Lands all but the wave's newest `newest` loads to LDS.
void wait_for_loads(int newest, site where);

// Numbers and the matrix unit

/// `e4m3` is the chip's own: FNUZ on gfx942, OCP on gfx950.
enum class number { bf16, fp16, e4m3, e2m1 };

float decode(number type, std::uint32_t code);

/// Rounds to nearest even. Beyond the largest value, bf16 and fp16 give infinity, e4m3 NaN, and e2m1 6.
std::uint32_t encode(number type, float value);

/// Each e4m3 code as bf16 or fp16, which hold them all.
const std::uint16_t* e4m3_as(number type);

/// The 16x16xk MFMA, for every lane to call just after gathering its registers of A and then of B. Returns
/// this lane's four values of the product.
const float* multiply(int k, number type, const void* gathered);

/// The 32x32x64 MFMA of e4m3, called likewise. Adds to this lane's sixteen values.
void add_wide_product(const void* gathered, std::span<float, 16> sums);

}  // namespace mla::sim
