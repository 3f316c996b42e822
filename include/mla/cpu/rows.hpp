// Reads a cached token of any format as floats.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "mla/format/half.hpp"
#include "mla/paging/reader.hpp"

namespace mla::detail::host {

/// The values of every bit pattern of a T, which holds one or several.
template <class T>
struct code_table {
  using code = std::conditional_t<sizeof(T) == 1, std::uint8_t, std::uint16_t>;
  static constexpr std::size_t per_code = sizeof(T) * 8 / element<T>::bits;
  std::array<std::array<float, per_code>, std::size_t{1} << (sizeof(T) * 8)> values;

  code_table() {
    for (std::size_t bits = 0; bits < values.size(); ++bits) {
      const T stored = detail::bit_cast<T>(static_cast<code>(bits));
      for (std::size_t i = 0; i < per_code; ++i)
        values[bits][i] = element<T>::read(&stored, static_cast<int>(i));
    }
  }

  [[nodiscard]] const float* of(T stored) const { return values[detail::bit_cast<code>(stored)].data(); }
};

/// Out of line, so that the kernels of all instruction sets share one copy of its construction.
template <class T>
[[gnu::noinline]] const code_table<T>& table_of_codes() {
  static const code_table<T> table;
  return table;
}

/// to_float() of an fp16 or fp8 without its branches, so that a loop of it becomes vector code.
template <class T>
[[gnu::always_inline]] inline float widened(T stored) {
  constexpr bool half = std::is_same_v<T, fp16>;
  using magnitude =
      std::conditional_t<half, fp16_magnitude, minifloat<3, std::is_same_v<T, fp8_e4m3fn> ? 7 : 8>>;
  constexpr int exponent_bits = half ? 5 : 4;
  constexpr std::uint32_t largest_code = (1U << (23 + exponent_bits)) - (1U << magnitude::dropped_bits);
  const auto all_if = [](bool condition) { return 0U - std::uint32_t{condition}; };
  const std::uint32_t bits = std::uint32_t{stored.bits} << (half ? 16 : 24);
  const std::uint32_t code = bits >> (8 - exponent_bits) & largest_code;

  // A subnormal that is read as normal is half its value plus half the smallest normal one. Undoing that
  // makes just those codes smaller.
  const auto normal = static_cast<std::int32_t>(code + magnitude::rebias);
  const float undone = (2 * detail::bit_cast<float>(normal)) - power_of_two(1 - magnitude::bias);
  const auto finite = static_cast<std::uint32_t>(detail::min(normal, detail::bit_cast<std::int32_t>(undone)));
  std::uint32_t special = 0;
  if constexpr (half) {
    special = all_if(code >= 31U << 23) & 0x7F800000U;
  } else {
    special = all_if(std::is_same_v<T, fp8_e4m3fn> ? code == largest_code : bits == 0x80000000U);
  }
  return detail::bit_cast<float>(finite | special | (bits & 0x80000000U));
}

template <std::size_t Count, class T>
[[gnu::always_inline]] inline void read_values(const T* __restrict row, float* __restrict values) {
  if constexpr (std::is_same_v<T, bf16> || sizeof(T) > 2) {
    for (std::size_t i = 0; i < Count; ++i) values[i] = element<T>::read(row, static_cast<int>(i));
  } else if constexpr (std::is_same_v<T, fp16> || fp8_float<T>) {
    for (std::size_t i = 0; i < Count; ++i) values[i] = widened(row[i]);
  } else {
    const code_table<T>& table = table_of_codes<T>();
    constexpr std::size_t per_code = code_table<T>::per_code;
    for (std::size_t i = 0; i < Count / per_code; ++i) {
      std::memcpy(values + (i * per_code), table.of(row[i]), per_code * sizeof(float));
    }
  }
}

/// The kernel that reads the latent and then the rope values, with the block scales but without cache.scale.
template <class Config>
struct row_reader {
  template <class Simd>
  [[gnu::always_inline]] static void run(const cache_view<typename Config::cache>* cache, row_location row,
                                         float* values) {
    using layout = row_layout<Config>;
    const auto* latent = cache->latent.row(row.page, row.offset);
    read_values<layout::coded_width>(latent, values);
    if constexpr (layout::has_tail) {
      read_values<layout::tail_width>(layout::tail_of(latent), values + layout::coded_width);
    }
    if constexpr (layout::rope_width > 0) {
      read_values<layout::rope_width>(cache->rope.row(row.page, row.offset), values + layout::latent_width);
    }
    if constexpr (layout::scale_count > 0) {
      const auto* scales = cache->block_scales.row(row.page, row.offset);
      for (int block = 0; block < layout::scale_count; ++block, values += layout::scale_block) {
        const float scale = to_float(scales[block]);
        for (int i = 0; i < layout::scale_block; ++i) values[i] *= scale;
      }
    }
  }
};

}  // namespace mla::detail::host
