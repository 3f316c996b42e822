// Stands in for the header of this name, so that the loop for AMX is tested on any processor. The arithmetic
// is that of Intel's description of TDPBF16PS.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "mla/arch/x86/simd.hpp"

#define MLA_AMX 1

namespace mla::detail::host::amx {

struct alignas(64) tile : std::array<std::array<std::uint32_t, 16>, 16> {};
inline thread_local std::optional<std::array<tile, 8>> tiles;

template <int Tile>
tile& tile_number() {
  if (!tiles) std::abort();  // the processor would raise an illegal instruction
  return std::get<Tile>(*tiles);
}

inline bool request() { return true; }
inline void configure() { tiles.emplace(); }
inline void release() { tiles.reset(); }

template <int Tile>
void zero() {
  tile_number<Tile>() = {};
}

template <int Tile>
void load(const void* rows, std::ptrdiff_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(&tile_number<Tile>()[row], static_cast<const char*>(rows) + (row * stride), 64);
}

template <int Tile>
void store(void* rows, std::ptrdiff_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(rows) + (row * stride), &tile_number<Tile>()[row], 64);
}

using four_words = std::uint32_t __attribute__((vector_size(16), may_alias));
using four_floats = float __attribute__((vector_size(16)));

/// Subnormals become 0.
[[gnu::always_inline]] inline four_floats flushed(four_words bits) {
  return reinterpret_cast<four_floats>((bits & 0x7F800000U) == 0 ? bits & 0x80000000U : bits);
}

/// Only load() and store() touch memory that a sanitizer could find fault with.
[[gnu::noinline, gnu::no_sanitize("address", "undefined")]] inline void add_product(four_words* sum,
                                                                                    const four_words* a,
                                                                                    const four_words* b) {
  four_floats halves[2][64][2];  // of A and of B
  for (int i = 0; i < 128; ++i) {
    const four_words pairs = i < 64 ? a[i] : b[i - 64];
    halves[i / 64][i % 64][0] = flushed(pairs << 16);
    halves[i / 64][i % 64][1] = flushed(pairs & 0xFFFF0000U);
  }
  for (int m = 0; m < 16; ++m) {
    four_floats sums[8] = {};  // the even and the odd products, of each four columns
#pragma GCC unroll 4
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i)
        sums[i] += halves[0][(m * 4) + (k / 4)][i % 2][k % 4] * halves[1][(k * 4) + (i / 2)][i % 2];
    }
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
      const four_floats total = flushed(*sum) + (sums[i] + sums[i + 1]);
      *sum++ = reinterpret_cast<four_words>(flushed(reinterpret_cast<four_words>(total)));
    }
  }
}

template <int Sum, int A, int B>
void multiply_add() {
  static_assert(Sum != A && Sum != B && A != B);
  const auto words_of = [](tile& whole) { return reinterpret_cast<four_words*>(&whole); };
  add_product(words_of(tile_number<Sum>()), words_of(tile_number<A>()), words_of(tile_number<B>()));
}

}  // namespace mla::detail::host::amx
