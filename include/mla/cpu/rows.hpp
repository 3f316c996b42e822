// Reads a cached token of any format as floats.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "mla/format/half.hpp"
#include "mla/paging/paging.hpp"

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

template <std::size_t Count, class T>
void read_values(const T* row, float* values) {
  if constexpr (std::is_same_v<T, bf16> || sizeof(T) > 2) {
    for (std::size_t i = 0; i < Count; ++i) values[i] = element<T>::read(row, static_cast<int>(i));
  } else {
    // The other conversions branch on subnormals and NaN, and a table is several times as fast.
    static const code_table<T> table;
    constexpr std::size_t per_code = code_table<T>::per_code;
    for (std::size_t i = 0; i < Count / per_code; ++i) {
      std::memcpy(values + (i * per_code), table.of(row[i]), per_code * sizeof(float));
    }
  }
}

/// Latent, then rope, with the block scales but without cache.scale.
template <class Config>
void read_row(const cache_view<typename Config::cache>& cache, row_location row, float* values) {
  using layout = row_layout<Config>;
  const auto* latent = cache.latent.row(row.page, row.offset);
  read_values<layout::coded_width>(latent, values);
  if constexpr (layout::has_tail) {
    read_values<layout::tail_width>(layout::tail_of(latent), values + layout::coded_width);
  }
  if constexpr (layout::rope_width > 0) {
    read_values<layout::rope_width>(cache.rope.row(row.page, row.offset), values + layout::latent_width);
  }
  if constexpr (layout::scale_count > 0) {
    const auto* scales = cache.block_scales.row(row.page, row.offset);
    for (int block = 0; block < layout::scale_count; ++block, values += layout::scale_block) {
      const float scale = to_float(scales[block]);
      for (int i = 0; i < layout::scale_block; ++i) values[i] *= scale;
    }
  }
}

/// The same from whichever of a reader's caches holds the row.
template <class Config, class Reader>
void read_located_row(const Reader& reader, row_location row, float* values) {
  if constexpr (has_extra<Config>) {
    if (row.extra) return read_row<extra_config<Config>>(reader.extra_planes(), row, values);
  }
  read_row<Config>(reader.planes(), row, values);
}

}  // namespace mla::detail::host
