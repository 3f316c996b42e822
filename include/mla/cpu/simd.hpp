// The one matrix product of the CPU back end, and the choice of instruction set that it runs on.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <utility>

#include "mla/core/platform.hpp"

namespace mla::detail::host {

/// Query rows that share one read of the cache. They lie across the SIMD lanes, as on the GPUs.
inline constexpr int tile_rows = 16;

/// One value for each query row.
struct alignas(64) lanes : std::array<float, tile_rows> {};

using simd128 = float __attribute__((vector_size(16)));
using simd256 = float __attribute__((vector_size(32)));

/// Enough independent sums to hide the latency of a multiply-add, and few enough to stay in 16 registers.
inline constexpr std::size_t simd_sums = 8;

/// A matrix of floats.
struct matrix {
  const float* data;
  std::size_t row_stride;
  std::size_t column_stride;
};

template <class Simd>
[[gnu::always_inline]] inline void add_scaled(Simd& sum, float factor, const float* values) {
  Simd loaded;
  std::memcpy(&loaded, values, sizeof(Simd));
  sum += factor * loaded;
}

template <class Simd>
[[gnu::always_inline]] inline void add_into(float* values, Simd& sum) {
  add_scaled(sum, 1.0F, values);
  std::memcpy(values, &sum, sizeof(Simd));
}

/// Sum number K covers vector K % vectors of row K / vectors of the result.
template <class Simd, std::size_t... K>
[[gnu::always_inline]] inline void multiply_add(lanes* c, matrix a, const lanes* b, std::size_t rows,
                                                std::size_t depth, std::index_sequence<K...> /*sums*/) {
  constexpr std::size_t width = sizeof(Simd) / sizeof(float);
  constexpr std::size_t vectors = tile_rows / width;
  for (std::size_t i = 0; i < rows; i += simd_sums / vectors) {
    Simd sums[simd_sums] = {};
    for (std::size_t j = 0; j < depth; ++j) {
      const float* column = a.data + (i * a.row_stride) + (j * a.column_stride);
      (add_scaled(sums[K], column[K / vectors * a.row_stride], &b[j][K % vectors * width]), ...);
    }
    (add_into(&c[i + (K / vectors)][K % vectors * width], sums[K]), ...);
  }
}

// Few programs are compiled for more than SSE2, so x86 chooses at run time.
#if defined(__x86_64__) && !MLA_DEVICE_PASS
[[gnu::target("avx2,fma")]] inline void multiply_add_avx2(lanes* c, matrix a, const lanes* b,
                                                          std::size_t rows, std::size_t depth) {
  multiply_add<simd256>(c, a, b, rows, depth, std::make_index_sequence<simd_sums>{});
}
#endif

/// c[i] += the sum over j < depth of a(i, j) * b[j], for i below `rows` rounded up to a multiple of 4. The
/// sum is complete before it joins c, which keeps the rounding error of a long product small.
inline void multiply_add(lanes* c, matrix a, const lanes* b, std::size_t rows, std::size_t depth) {
#if defined(__x86_64__) && !MLA_DEVICE_PASS
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    multiply_add_avx2(c, a, b, rows, depth);
    return;
  }
#endif
  multiply_add<simd128>(c, a, b, rows, depth, std::make_index_sequence<simd_sums>{});
}

}  // namespace mla::detail::host
