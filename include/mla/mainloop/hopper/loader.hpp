// The warpgroup that works out the pieces and gathers their rows into the ring. It waits only for free
// stages, so it runs ahead of the math, from one piece into the next.
//
// An SM's global loads return in order, so any other load waits for all the rows that are in flight. Hence
// the loader keeps no more in flight than memory needs, and asks for everything one step before it needs it.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"
#include "mla/paging/prefetch.hpp"

namespace mla::detail::hopper {

/// Each warp loads 16 tokens of a tile. Its lanes look up those of two tiles at once, one token each, and
/// then copy four rows at a time, eight lanes to a row.
template <class Config, class Storage>
class loader {
  using ops = operands<Config>;
  static constexpr int latent_blocks = cache_tile<Config>::latent_blocks;
  static constexpr int wave_tokens = 16;
  static constexpr int lookup_tokens = 2 * tile_tokens;
  static constexpr int tiles_in_flight = ceil_div(32 * 1024, tile_tokens* ops::bytes);

 public:
  MLA_DEVICE explicit loader(Storage& shared) : shared_(shared) {}

  /// Calls body(*this, piece) for each piece, once the piece after it is known too.
  template <class Pieces, class Body>
  MLA_DEVICE void run(Pieces& pieces, Body& body) {
    const piece* current = nullptr;
    piece_slot* current_slot = nullptr;
    MLA_NO_UNROLL
    for (;; piece_ring_.advance()) {
      if (wave_ == 0) post(pieces);
      if (current != nullptr) {
        body(*this, *current);
        current_slot->drained.arrive_as_wave();
      }
      current_slot = &shared_.pieces[piece_ring_.slot];
      current = next_piece();
      if (current == nullptr) break;
    }
    arch::wait_for_copies<0>();
  }

  MLA_DEVICE void load(const decode_args<Config>& args, const piece& piece) {
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    if (!started_) entry_ = entry_at(args, piece, begin);
    started_ = true;

    MLA_NO_UNROLL
    for (int first = begin; first < end; first += lookup_tokens) {
      row_location row = locate_row(args, entry_, first + own_token());
      if (first + own_token() >= end) row.state = row_state::masked;
      entry_ = entry_at(args, piece, first + lookup_tokens);
      const row_source source = source_of(args, row);
      MLA_NO_UNROLL
      for (int half = 0; half < 2 && first + (half * tile_tokens) < end; ++half) fill_stage(source, half);
    }

    if (const detail::piece* next = next_piece()) {
      entry_ = entry_at(args, *next, next->begin);
      if (const int row = (4 * lane()) + wave_; row < next->rows) prefetch_query(args, *next, row);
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
  [[nodiscard]] MLA_DEVICE int first_token() const { return wave_ * wave_tokens; }
  [[nodiscard]] MLA_DEVICE int own_token() const {
    return (lane() / wave_tokens * tile_tokens) + first_token() + (lane() % wave_tokens);
  }

  [[nodiscard]] MLA_DEVICE const piece* next_piece() {
    return shared_.pieces[piece_ring_.slot].take(piece_ring_.lap);
  }

  template <class Pieces>
  MLA_DEVICE void post(Pieces& pieces) {
    piece next;
    if (!pieces.next(next)) next.rows = 0;
    piece_slot& slot = shared_.pieces[piece_ring_.slot];
    slot.drained.wait(piece_ring_.lap ^ 1);
    if (lane() == 0) slot.piece = next;
    slot.filled.arrive_as_wave();
  }

  /// This lane's entry of the lookup that starts at token `first`.
  [[nodiscard]] MLA_DEVICE std::int32_t entry_at(const decode_args<Config>& args, const piece& piece,
                                                 int first) const {
    return first + own_token() < piece.end ? read_entry(args, piece.request, first + own_token()) : 0;
  }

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
  MLA_DEVICE void fill_stage(const row_source& own, int half) {
    tile_notes<Config>& notes = shared_.notes[ring_.slot];
    const int chunk = lane() % arch::block_chunks;
    const unsigned present_lanes = arch::ballot(own.state == row_state::present);
    const arch::shared_address tile = arch::address_of(&shared_.tiles[ring_.slot]);
    notes.drained.wait(ring_.lap ^ 1);
    arch::wait_for_copies<tiles_in_flight - 1>();
    MLA_UNROLL
    for (int i = 0; i < wave_tokens; i += 4) {
      const int row = i + (lane() / arch::block_chunks);
      const int owner = (half * wave_tokens) + row;
      const bool present = (present_lanes >> owner & 1) != 0;
      const arch::shared_address to =
          tile + (first_token() * arch::block_row_bytes) + arch::swizzled(row, chunk);

      const bytes latent = arch::shuffle(own.latent, owner) + (chunk * arch::chunk_bytes);
      MLA_UNROLL
      for (int block = 0; block < latent_blocks; ++block) {
        arch::copy_16(to + (block * cache_block_bytes), latent + (block * arch::block_row_bytes), present);
      }
      if constexpr (Config::rope > 0) {
        const bytes rope = arch::shuffle(own.rope, owner) + (chunk * arch::chunk_bytes);
        if (chunk * arch::chunk_bytes < ops::rope_bytes)
          arch::copy_16(tile + cache_tile<Config>::rope_offset(first_token() + row, chunk), rope, present);
      }
      if constexpr (ops::scale_count > 0)
        copy_scales(notes, first_token() + row, chunk, arch::shuffle(own.scales, owner), present);
    }
    arch::commit_copies();
    notes.filled.arrive_after_copies();
    if (lane() / wave_tokens == half)
      notes.mask[first_token() + (lane() % wave_tokens)] = token_mask(own.state);
    notes.filled.arrive_as_wave();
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

  Storage& shared_;
  int wave_ = arch::wave_index() % 4;
  ring_position<Storage::stages> ring_;
  ring_position<piece_slots> piece_ring_;
  std::int32_t entry_ = 0;  // of the next lookup
  bool started_ = false;
};

/// At a tile's `filled`: each lane for its copies, and each warp for its notes.
inline constexpr int loader_arrivals = arch::warpgroup_size + 4;

}  // namespace mla::detail::hopper
