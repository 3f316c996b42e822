// What a simulated lane can do. The instruction models are made of these.
//
// A lane is a fiber. It runs alone until it calls a function marked "whole wave", which returns once all 64
// lanes have called it. A wave runs alone until its next barrier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>

namespace mla::sim {

inline constexpr int lanes = 64;

using site = std::source_location;

struct lane_place {
  int thread = 0;
  int threads = 0;
  int workgroup = 0;
  int workgroups = 0;
};

/// The running lane.
const lane_place& here();
inline int lane() { return here().thread % lanes; }

/// Ends the program: the kernel did what the hardware leaves undefined.
[[noreturn]] void violation(const char* what);

// Lanes and waves

inline constexpr std::size_t max_gathered_bytes = 96;

/// Whole wave. Returns all lanes' values, which last until the caller's next such call. `instruction` is a
/// string literal; lanes that meet with different ones have diverged.
const void* gather_bytes(const char* instruction, const void* value, std::size_t bytes);

template <class T>
const T* gather(const char* instruction, const T& value) {
  static_assert(sizeof(T) <= max_gathered_bytes);
  return static_cast<const T*>(gather_bytes(instruction, &value, sizeof(T)));
}

/// Whole wave.
void converge(const char* instruction);

/// Whole wave. Lands no load.
void barrier(site where = site::current());

/// Counts a wave that enters a branch which the audit leaves out of the hot path.
void enter_rare_path(site where);

// Memory

enum class lds_access { read, write, atomic };

void* lds_base();
void read_lds(void* to, const void* from, int bytes);
void write_lds(void* to, const void* from, int bytes, lds_access kind = lds_access::write);
void read_global(void* to, const void* from, int bytes);

/// Starts a load to LDS address `wave_base + bytes * lane()`. That memory holds poison until a wait covers
/// the load.
void load_to_lds(int wave_base, const void* from, int bytes);

/// Whole wave. Lands all but the wave's newest `newest` loads to LDS.
void wait_for_loads(int newest, site where);

/// Whole wave. ds_read_b64_tr_b16, _b8 or _b4.
std::uint64_t read_lds_transposed(const void* from, int element_bits);

// Numbers and the matrix unit

/// `e4m3` is the chip's own: FNUZ on gfx942, OCP on gfx950.
enum class number { bf16, fp16, e4m3, e2m1 };

float decode(number type, std::uint32_t code);

/// Rounds to nearest even. Beyond the largest value, bf16 and fp16 give infinity, e4m3 NaN, and e2m1 6.
std::uint32_t encode(number type, float value);

struct matrix_operand {
  number type;
  const void* registers;     ///< this lane's k / 4 elements
  std::uint8_t scale = 127;  ///< E8M0, where k is 128
};

/// Whole wave. The 16x16xk MFMA: adds a times b to this lane's four floats.
void mfma(int k, matrix_operand a, matrix_operand b, float* accumulator);

}  // namespace mla::sim
