// The rings in shared memory through which the producer feeds the consumers: cache tiles, and pieces.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/mainloop/sm90/operands.hpp"
#include "mla/schedule/pieces.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90 {

inline constexpr int tile_tokens_log2 = 6;
inline constexpr int tile_tokens = 1 << tile_tokens_log2;
inline constexpr int cache_block_bytes = tile_tokens * arch::block_row_bytes;

/// Placeholder for an array that a format does not need.
struct nothing {};
template <bool Needed, class T>
using only_if = std::conditional_t<Needed, T, nothing>;

/// The rows of one tile: the latent part as swizzled blocks of [64 tokens, 128 bytes], then the rope part.
template <class Config>
struct alignas(1024) cache_tile {
  using ops = operands<Config>;
  static constexpr int latent_blocks = ops::latent_bytes / arch::block_row_bytes;
  /// A 16-bit rope part is a block too. Of a narrower one, several tokens share a row of the block.
  static constexpr int rope_pitch = element<typename ops::rope_type>::bits == 16
                                        ? arch::block_row_bytes
                                        : max(ops::rope_bytes, 2 * arch::chunk_bytes);
  static constexpr int rope_start = latent_blocks * cache_block_bytes;

  unsigned char bytes[rope_start + (ops::rope_width > 0 ? tile_tokens * rope_pitch : 0)];

  MLA_DEVICE static int latent_offset(int token, int chunk) {
    return (chunk / arch::block_chunks * cache_block_bytes) +
           arch::swizzled(token, chunk % arch::block_chunks);
  }

  /// From the address of a latent chunk to that of the i-th after it, where their numbers share no bit.
  MLA_DEVICE static arch::shared_address next_chunk(arch::shared_address address, int i) {
    return (address ^ (i % arch::block_chunks * arch::chunk_bytes)) +
           (i / arch::block_chunks * cache_block_bytes);
  }

  MLA_DEVICE static int rope_offset(int token, int chunk) {
    return static_cast<int>(arch::narrowly_swizzled<rope_pitch>(rope_start, token, chunk));
  }
};

/// Where a row_widener keeps a tile as it is stored, in two halves. The pitch holds the longest half, V4's
/// second, and puts 64 bytes of two neighbouring rows in different banks.
struct alignas(128) staged_rows {
  static constexpr int pitch = 320;
  unsigned char bytes[2][tile_tokens][pitch];
};

/// A value for each query row.
template <int Rows>
struct row_values {
  vec<float, 2> pairs[Rows / 2];

  MLA_DEVICE float& operator[](int row) { return pairs[row / 2][row % 2]; }
};
using row_peaks = row_values<64>;

/// What goes with a cache tile.
template <class Config>
struct alignas(16) stage_header {
  using ops = operands<Config>;
  /// A token's scales are copied as the aligned words that cover them.
  static constexpr bool unaligned_scales = ops::scale_count > 0 && sizeof(typename ops::scale_type) == 1;
  static constexpr int scale_words = ceil_div(ops::scale_bytes + (unaligned_scales ? 3 : 0), 4);

  union {
    float mask[tile_tokens];  // see token_mask()
    row_peaks peaks;          // once the masks are read: how the wgmma_fp8 loop must rescale each row
  };
  only_if<(ops::scale_count > 0), std::uint32_t[tile_tokens][max(scale_words, 1)]> scale_bytes;
  only_if<unaligned_scales, std::uint8_t[tile_tokens]> scale_offset;  // of the first, in its word
  arch::mbarrier full;
  arch::mbarrier empty;

  [[nodiscard]] MLA_DEVICE const typename ops::scale_type* scales(int token) const {
    const auto* first = reinterpret_cast<const typename ops::scale_type*>(scale_bytes[token]);
    if constexpr (unaligned_scales) first += scale_offset[token];
    return first;
  }
};

/// The producer works out the pieces and passes them on. Keeping the schedule out of the consumers leaves
/// their registers to the sums.
struct piece_slot {
  detail::piece piece;  // with no rows, the end
  arch::mbarrier full;
  arch::mbarrier empty;
};
inline constexpr int piece_slots = 4;

/// One warp posts the pieces, and all the workgroup's threads read them.
MLA_DEVICE void prepare_pieces(piece_slot (&slots)[piece_slots], int threads) {
  MLA_UNROLL
  for (piece_slot& slot : slots) {
    slot.full.init(arch::wave_size);
    slot.empty.init(threads);
  }
}

MLA_DEVICE void post(piece_slot* slots, unsigned posts, const piece& next) {
  piece_slot& slot = slots[posts % piece_slots];
  slot.empty.wait(static_cast<int>(posts / piece_slots % 2) ^ 1);
  slot.piece = next;
  slot.full.arrive();
}

/// Posts the next of `pieces`, or the end, after `posts` others.
template <class Config>
MLA_DEVICE void post_piece(piece_slot* slots, unsigned posts, const piece_source<Config>& pieces) {
  // The range stays in shared memory, and takes no registers between pieces. All lanes store it, because a
  // branch here makes ptxas compile the caller's loop as divergent.
  work_range rest = pieces.assigned.range;
  piece next;
  pieces.next(rest, next, true);
  arch::sync_wave();
  pieces.assigned.range = rest;
  arch::sync_wave();
  post(slots, posts, next);
}

template <class Config>
MLA_OUT_OF_LINE void post_from_copy(piece_slot* slots, unsigned posts, assignment& assigned,
                                    call_copy<Config>& call) {
  post_piece(slots, posts, piece_source<Config>{call.view(), assigned, call});
}

/// post_piece() with its search out of line; see schedule/call_copy.hpp. In a loop that moves registers
/// between its roles, the call would spill.
template <class Config>
MLA_DEVICE void post_piece_apart(piece_slot* slots, unsigned posts, const piece_source<Config>& pieces) {
  if (arch::any(pieces.assigned.range.length > 0)) {
    if (posts == 0) pieces.copy.template take<arch::wave_size>(pieces.call, arch::fresh_lane());
    arch::sync_wave();
    post_from_copy(slots, posts, pieces.assigned, pieces.copy);
  } else {
    list_piece(pieces.call.args(), pieces.call.plan(), piece{}, true, pieces.assigned.range.listed);
    post(slots, posts, piece{});
  }
}

/// `Roles` is what the consumers keep for themselves.
template <class Config, class Roles, int Stages>
struct shared_storage {
  static constexpr int stages = Stages;
  cache_tile<Config> tiles[Stages];
  Roles consumers;
  stage_header<Config> headers[Stages];
  piece_slot pieces[piece_slots];
  only_if<operands<Config>::widened, staged_rows> staged;
};

template <int Slots>
struct ring_position {
  int slot = 0;
  int lap = 0;  // its parity

  [[nodiscard]] MLA_DEVICE ring_position previous() const {
    return slot == 0 ? ring_position{Slots - 1, lap ^ 1} : ring_position{slot - 1, lap};
  }

  MLA_DEVICE void advance() {
    if (++slot == Slots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

/// One warp's way through the pieces: a first one that needs no slot, then those of the ring.
class piece_reader {
 public:
  MLA_DEVICE piece_reader(piece_slot* slots, const piece& first) : slots_(slots), current_(&first) {}

  [[nodiscard]] MLA_DEVICE const piece& current() const { return *current_; }

  /// Lets go of the current piece and waits for the next. Returns whether there is one.
  MLA_DEVICE bool advance() {
    if (taken_ > 0) slots_[(taken_ - 1) % piece_slots].empty.arrive();
    piece_slot& slot = slots_[taken_ % piece_slots];
    slot.full.wait(static_cast<int>(taken_ / piece_slots % 2));
    ++taken_;
    current_ = &slot.piece;
    return arch::uniform(slot.piece.rows) != 0;
  }

 private:
  piece_slot* slots_;
  const piece* current_;
  unsigned taken_ = 0;
};

}  // namespace mla::detail::sm90
