// The warpgroup that gathers cache rows into the ring. It waits only for free stages, so it runs ahead of the
// math, from one piece into the next.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

/// Each warp loads 16 tokens of a tile. Its lanes look up those of two tiles at once, one token each, and
/// then copy four rows at a time, eight lanes to a row.
template <class Config, class Storage>
class loader {
  using ops = operands<Config>;

  static constexpr int latent_blocks = cache_tile<Config>::latent_blocks;
  static constexpr int lookup_tokens = 2 * tile_tokens;

 public:
  /// At a slice's `filled`: each lane for its copies, and the warp for its notes.
  static constexpr int arrivals = arch::wave_size + 1;

  MLA_DEVICE explicit loader(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void load(const decode_args<Config>& args, const piece& piece) {
    const int own_token = (lane() / slice_tokens * tile_tokens) + first_token() + (lane() % slice_tokens);
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    const auto entry_at = [&](int token) { return token < end ? read_entry(args, piece.request, token) : 0; };

    std::int32_t entry = entry_at(begin + own_token);
    MLA_NO_UNROLL
    for (int first = begin; first < end; first += lookup_tokens) {
      row_location row = locate_row(args, entry, first + own_token);
      if (first + own_token >= end) row.state = row_state::masked;
      entry = entry_at(first + lookup_tokens + own_token);
      const row_source source = source_of(args, row);
      MLA_NO_UNROLL
      for (int half = 0; half < 2 && first + (half * tile_tokens) < end; ++half) fill_slice(source, half);
    }
  }

 private:
  using bytes = const unsigned char*;

  struct row_source {
    bytes latent;
    bytes rope;
    bytes scales;
    row_state state;
  };

  MLA_DEVICE static int lane() { return arch::thread_index() % arch::wave_size; }
  [[nodiscard]] MLA_DEVICE int first_token() const { return slice_ * slice_tokens; }

  MLA_DEVICE static row_source source_of(const decode_args<Config>& args, row_location row) {
    const bool present = row.state == row_state::present;
    const auto bytes_of = [&](const auto& plane) {
      return reinterpret_cast<bytes>(plane.row(present ? static_cast<unsigned>(row.page) : 0U,
                                               present ? static_cast<unsigned>(row.offset) : 0U));
    };
    return {bytes_of(args.cache.latent), bytes_of(args.cache.rope), bytes_of(args.cache.block_scales),
            row.state};
  }

  /// `own` counts in the lanes of this half of the warp. Rows that are not present become zeros.
  MLA_DEVICE void fill_slice(const row_source& own, int half) {
    tile_notes<Config>& notes = shared_.notes[ring_.slot];
    const int chunk = lane() % arch::block_chunks;
    const unsigned present_lanes = arch::ballot(own.state == row_state::present);
    notes.drained[slice_].wait(ring_.lap ^ 1);
    MLA_UNROLL
    for (int i = 0; i < slice_tokens; i += 4) {
      const int row = i + (lane() / arch::block_chunks);
      const int owner = (half * slice_tokens) + row;
      const bool present = (present_lanes >> owner & 1) != 0;
      const arch::shared_address to = arch::address_of(&shared_.tiles[ring_.slot]) +
                                      (first_token() * arch::block_row_bytes) + arch::swizzled(row, chunk);

      const bytes latent = arch::shuffle(own.latent, owner) + (chunk * arch::chunk_bytes);
      MLA_UNROLL
      for (int block = 0; block < latent_blocks; ++block) {
        arch::copy_16(to + (block * cache_block_bytes), latent + (block * arch::block_row_bytes), present);
      }
      if constexpr (Config::rope > 0) {
        const bytes rope = arch::shuffle(own.rope, owner) + (chunk * arch::chunk_bytes);
        if (chunk * arch::chunk_bytes < ops::rope_bytes)
          arch::copy_16(to + (latent_blocks * cache_block_bytes), rope, present);
      }
      if constexpr (ops::scale_count > 0)
        copy_scales(notes, first_token() + row, chunk, arch::shuffle(own.scales, owner), present);
    }
    notes.filled[slice_].arrive_after_copies();
    if (lane() / slice_tokens == half)
      notes.mask[first_token() + (lane() % slice_tokens)] = token_mask(own.state);
    notes.filled[slice_].arrive_as_wave();
    ring_.advance();
  }

  MLA_DEVICE static void copy_scales(tile_notes<Config>& notes, int token, int word, bytes scales,
                                     bool present) {
    int offset = 0;
    if constexpr (ops::scales_values) {
      offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
      if (word == 0) notes.scale_offset[token] = static_cast<std::uint8_t>(offset);
    }
    if (word < tile_notes<Config>::scale_words) {
      const int count = present ? clamp(offset + ops::scale_bytes - (4 * word), 0, 4) : 0;
      arch::copy_word(arch::address_of(&notes.scale_bytes[token][word]), scales - offset + (4 * word), count);
    }
  }

  int slice_ = arch::wave_index() % tile_slices;
  Storage& shared_;
  ring_position<Storage::stages> ring_;
};

}  // namespace mla::detail::hopper
