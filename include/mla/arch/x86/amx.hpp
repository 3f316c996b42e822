// Intel's matrix unit, AMX. It has eight registers, the tiles, and here each is 16 rows of 64 bytes. These
// are assembly, so no function needs to be compiled for it. test/host/stand_in/ has the same in plain C++.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "mla/arch/x86/simd.hpp"

#if MLA_X86 && defined(__linux__)
#define MLA_AMX 1
#else
#define MLA_AMX 0
#endif

namespace mla::detail::host::amx {

#if MLA_AMX

/// Whether the processor has bf16 tiles, and Linux lets this process use them. The permission lasts, and
/// makes the process's signal frames 8 KiB larger, so Linux refuses it if a thread's signal stack is too
/// small.
inline bool request() {
  if (widest_instructions() < instructions::avx512) return false;  // and so CPUID has leaf 7
  std::array<std::uint32_t, 4> leaf{7, 0, 0, 0};
  asm("cpuid" : "+a"(leaf[0]), "=b"(leaf[1]), "+c"(leaf[2]), "=d"(leaf[3]));
  constexpr std::uint32_t bf16_and_tiles = 1U << 22 | 1U << 24;
  if ((leaf[3] & bf16_and_tiles) != bf16_and_tiles) return false;

  constexpr std::int64_t arch_prctl = 158;
  constexpr std::int64_t request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr std::int64_t tile_data = 18;               // XFEATURE_XTILEDATA
  std::int64_t result = arch_prctl;
  asm volatile("syscall" : "+a"(result) : "D"(request_permission), "S"(tile_data) : "rcx", "r11", "memory");
  return result == 0;
}

/// Gives this thread its tiles.
inline void configure() {
  struct alignas(64) shapes {
    std::array<std::uint8_t, 16> palette{1};
    std::array<std::uint16_t, 16> bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr shapes all_whole;
  asm volatile("ldtilecfg %0" : : "m"(all_whole));
}

/// Spares the system from saving them when it switches threads.
inline void release() { asm volatile("tilerelease"); }

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

/// `stride` is in bytes.
template <int Tile>
void load(const void* rows, std::ptrdiff_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

template <int Tile>
void store(void* rows, std::ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

/// Sum[m][n] += the sum over k of A[m][k] . B[k][n]. Sum holds floats, and each word of A and B two bf16.
/// Subnormals count as 0.
template <int Sum, int A, int B>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
}

#else

inline bool request() { return false; }

// For code that names them, and that nothing instantiates.
void configure();
void release();
template <int Tile>
void zero();
template <int Tile>
void load(const void* rows, std::ptrdiff_t stride);
template <int Tile>
void store(void* rows, std::ptrdiff_t stride);
template <int Sum, int A, int B>
void multiply_add();

#endif

}  // namespace mla::detail::host::amx
