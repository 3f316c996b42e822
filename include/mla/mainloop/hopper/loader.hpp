// The warpgroup that gathers cache rows into the ring. It waits only for free stages, so it runs ahead of the
// math, from one piece into the next.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/layout.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

/// Each warp loads 16 tokens of a tile. Its lanes look up those of two tiles at once, one token each, and
/// then copy four rows at a time, eight lanes to a row.
template <class Config, class Storage, int Stages>
class loader {
  using ops = operands<Config>;
  static constexpr int wave_tokens = 16;
  static constexpr int lookup_tokens = 2 * tile_tokens;

 public:
  /// Of `filled`: each thread for its copies, and each warp for its notes.
  static constexpr int arrivals = arch::warpgroup_size + 4;

  MLA_DEVICE explicit loader(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void load(const decode_args<Config>& args, const piece& piece) {
    const int own_token = (lane() / wave_tokens * tile_tokens) + first_token() + (lane() % wave_tokens);
    const auto entry_at = [&](int token) {
      return token < piece.end ? read_entry(args, piece.request, token) : 0;
    };

    std::int32_t entry = entry_at(piece.begin + own_token);
    MLA_NO_UNROLL
    for (int first = piece.begin; first < piece.end; first += lookup_tokens) {
      row_location row = locate_row(args, entry, first + own_token);
      if (first + own_token >= piece.end) row.state = row_state::masked;
      entry = entry_at(first + lookup_tokens + own_token);
      MLA_NO_UNROLL
      for (int half = 0; half < 2 && first + (half * tile_tokens) < piece.end; ++half)
        fill_stage(args, row, half);
    }
  }

 private:
  MLA_DEVICE static int lane() { return arch::thread_index() % arch::wave_size; }
  MLA_DEVICE static int first_token() { return arch::thread_index() / arch::wave_size % 4 * wave_tokens; }

  /// `own_row` counts in the lanes of this half of the warp.
  MLA_DEVICE void fill_stage(const decode_args<Config>& args, row_location own_row, int half) {
    tile_notes<Config>& notes = shared_.notes[ring_.stage];
    const int own_page = own_row.state == row_state::present ? own_row.page : -1;
    notes.drained.wait(ring_.lap ^ 1);
    MLA_UNROLL
    for (int i = 0; i < wave_tokens; i += 4) {
      const int token = i + (lane() / arch::block_chunks);
      const int source = (half * wave_tokens) + token;
      copy_row(args, first_token() + token, arch::shuffle(own_page, source),
               arch::shuffle(own_row.offset, source));
    }
    notes.filled.arrive_after_copies();
    if (lane() / wave_tokens == half)
      notes.mask[first_token() + (lane() % wave_tokens)] = token_mask(own_row.state);
    notes.filled.arrive_as_wave();
    ring_.advance();
  }

  /// With a page of -1 the row becomes zeros.
  MLA_DEVICE void copy_row(const decode_args<Config>& args, int token, int page, int offset) {
    const int chunk = lane() % arch::block_chunks;
    const bool present = page >= 0;
    const auto bytes_of = [&](const auto& plane) {
      return reinterpret_cast<const unsigned char*>(plane.row(max(page, 0), offset));
    };
    const arch::shared_address to =
        arch::address_of(&shared_.tiles[ring_.stage]) + arch::swizzled(token, chunk);

    const unsigned char* latent = bytes_of(args.cache.latent) + (chunk * arch::chunk_bytes);
    MLA_UNROLL
    for (int block = 0; block < ops::latent_blocks; ++block) {
      arch::copy_16(to + (block * cache_block_bytes), latent + (block * arch::block_row_bytes), present);
    }
    if (chunk * arch::chunk_bytes < ops::rope_bytes) {
      arch::copy_16(to + (ops::latent_blocks * cache_block_bytes),
                    bytes_of(args.cache.rope) + (chunk * arch::chunk_bytes), present);
    }
    if constexpr (ops::scale_count > 0) copy_scales(token, chunk, bytes_of(args.cache.block_scales), present);
  }

  MLA_DEVICE void copy_scales(int token, int word, const unsigned char* scales, bool present) {
    tile_notes<Config>& notes = shared_.notes[ring_.stage];
    int offset = 0;
    if constexpr (ops::scales_values) {
      offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
      if (word == 0) notes.scale_offset[token] = static_cast<std::uint8_t>(offset);
    }
    if (word < ops::scale_words) {
      const int bytes = present ? clamp(offset + ops::scale_bytes - (4 * word), 0, 4) : 0;
      arch::copy_word(arch::address_of(&notes.scales[token][word]), scales - offset + (4 * word), bytes);
    }
  }

  Storage& shared_;
  ring_position<Stages> ring_;
};

}  // namespace mla::detail::hopper
