// The floor: one launch that only reads as many rows as a call does, from the same pages.
#pragma once

#include <cstdint>

#include "kernel.hpp"
#include "timer.hpp"
#include "workload.hpp"

namespace bench {

/// On AMD with the non-temporal hint, which a tile may ask for too.
MLA_HOST_DEVICE chunk read_once(const chunk* from) {
#ifdef __HIP_DEVICE_COMPILE__
  return mla::detail::arch::global_load<chunk, true>(from);
#else
  return *from;
#endif
}

/// Reads the rows that a list of entries leads to, and does nothing with them.
struct read_rows {
  static constexpr int lanes = MLA_GPU ? 16 : 1;  // threads to a row
  static constexpr int most_chunks = width * 2 / 16;

  const chunk* rows;
  const chunk* block_scales;
  const std::int32_t* entries;
  unsigned rows_per_entry;
  int row_chunks;
  int scale_bytes;
  std::uint32_t* sink;

  MLA_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto token = static_cast<unsigned>(i / lanes);
    const auto lane = static_cast<int>(i % lanes);
    const std::int64_t slot =
        (std::int64_t{entries[token / rows_per_entry]} * rows_per_entry) + (token % rows_per_entry);
    chunk read[((most_chunks + lanes - 1) / lanes) + 1] = {};
    for (int step = 0; step * lanes < most_chunks; ++step) {
      const int column = (step * lanes) + lane;
      if (column < row_chunks) read[step + 1] = read_once(rows + (slot * row_chunks) + column);
    }
    if (lane == 0 && scale_bytes > 0) read[0] = block_scales[slot * scale_bytes / 16];
    std::uint32_t mixed = 0;
    for (const chunk& words : read) mixed ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    if (mixed == 0x9E3779B9) *sink = mixed;  // all but never, yet it keeps the loads
  }
};

inline void read_cache(const kernel& kernel, const batch_layout& batch, const cache& pool,
                       const std::int32_t* entries, std::uint32_t* sink) {
  support::for_each(
      batch.counts.tokens * read_rows::lanes,
      read_rows{reinterpret_cast<const chunk*>(pool.rows), reinterpret_cast<const chunk*>(pool.block_scales),
                entries, static_cast<unsigned>(batch.rows_per_entry), kernel.row_bytes / 16,
                kernel.scale_bytes, sink});
}

}  // namespace bench
