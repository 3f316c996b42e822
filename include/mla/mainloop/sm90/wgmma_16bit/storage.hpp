// The shared memory of the wgmma_16bit loop.
//
// Little more than two tiles fit beside q, so a tile is loaded and released in three sections, which are
// loaded in the order that their slots come free. Tiles are numbered through all of a workgroup's pieces,
// and a piece's q comes ahead of its tokens as one more tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/mainloop/sm90/ring.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/formats.hpp"
#include "mla/mask/visible.hpp"

namespace mla::detail::sm90::wgmma_16bit {

inline constexpr int query_rows = 64;

/// Consumer warpgroup i % 2 leads a piece's i-th tile, and holds that half of the output's columns.
enum class tile_section { leader_half, follower_half, rope };

/// A swizzled block of [64 tokens or query rows, 64 values].
struct alignas(1024) value_block {
  static constexpr int values = 64;
  static constexpr int steps = values / step;
  unsigned char bytes[cache_block_bytes];
};

/// A lane's address in a block when its warp moves the k-th A operand of its rows.
MLA_DEVICE arch::shared_address operand_address(const value_block& block, arch::wgmma_layout place, int k) {
  return arch::address_of(&block) +
         arch::swizzled((16 * place.wave) + (place.lane % 16), (2 * k) + (place.lane / 16));
}

/// A thread's part of a tile's scores, and the same as weights.
using tile_scores = float[tile_tokens / 2];
inline constexpr int tile_steps = tile_tokens / step;
using tile_weights = arch::register_operand[tile_steps];

/// The latent ring holds `Stages` tiles and a half. Where rows are widened, their staging area takes the room
/// of that half and of the rope part.
template <class Config, int Stages>
struct loop_storage {
  static constexpr int half_blocks = operands<Config>::latent_width / 2 / value_block::values;
  static constexpr bool widened = operands<Config>::widened;
  static constexpr int half_slots = (2 * Stages) + (widened ? 0 : 1);
  static constexpr int rope_slots = Stages - 1;  // only the scores need a rope part
  static constexpr int header_slots = 4;
  static_assert(Stages < header_slots);

  struct stage_header {
    std::uint8_t states[tile_tokens];  // each a row_state
    arch::mbarrier full[3];            // by section
    arch::mbarrier empty[3];
  };

  value_block halves[half_slots][half_blocks];
  std::conditional_t<widened, staged_rows, value_block[rope_slots]> side;  // the rope parts, or else that
  value_block query[2][half_blocks - 1];                                   // see held_query

  // What a tile's leader posts. Each warp posts to the one that has the same rows.
  value_block weights;
  vec<float, 4> softmax[query_rows / 2];  // two rows' max, then their sums
  arch::mbarrier posted[4];

  visible_tokens visible[2][query_rows];  // for each warpgroup, numbered from the piece's first
  stage_header headers[header_slots];
  piece_slot pieces[piece_slots];

  MLA_DEVICE void prepare() {
    MLA_UNROLL
    for (int i = 0; i < 3 * header_slots; ++i) {
      // At the first section of copied rows, the producer's threads that write the states arrive twice.
      headers[i / 3].full[i % 3].init(arch::warpgroup_size + (i % 3 == 0 && !widened ? tile_tokens : 0));
      headers[i / 3].empty[i % 3].init(2 * arch::warpgroup_size);
    }
    for (arch::mbarrier& barrier : posted) barrier.init(arch::wave_size);
  }

  [[nodiscard]] MLA_DEVICE value_block* blocks_of(unsigned tile, tile_section section) {
    if constexpr (!widened) {
      if (section == tile_section::rope) return &side[tile % rope_slots];
    }
    return halves[((2 * tile) + static_cast<unsigned>(section)) % half_slots];
  }

  [[nodiscard]] MLA_DEVICE arch::shared_address address_of(unsigned tile, tile_section section) {
    return arch::address_of(blocks_of(tile, section));
  }

  [[nodiscard]] MLA_DEVICE auto& states(unsigned tile) { return headers[tile % header_slots].states; }

  [[nodiscard]] MLA_DEVICE arch::mbarrier& full(unsigned tile, tile_section section) {
    return headers[tile % header_slots].full[static_cast<int>(section)];
  }

  MLA_DEVICE void wait_until_full(unsigned tile, tile_section section) {
    full(tile, section).wait(lap_of(tile));
    arch::fence_proxy_async();
  }

  /// By the warpgroup that reads the section last, for both.
  MLA_DEVICE void release(unsigned tile, tile_section section) { empty(tile, section).arrive(2); }

  /// By each warpgroup, for itself.
  MLA_DEVICE void release_all(unsigned tile) {
    for (arch::mbarrier& barrier : headers[tile % header_slots].empty) barrier.arrive();
  }

  /// Waits for the release of what had this section's slot before.
  MLA_DEVICE void wait_for_room(unsigned tile, tile_section section) {
    const auto wait_for = [&](unsigned earlier, tile_section held) {
      empty(earlier, held).wait(lap_of(earlier));
    };
    if constexpr (widened) {
      wait_for(tile - Stages, section);
    } else {
      if (section == tile_section::leader_half) wait_for(tile - Stages - 1, tile_section::follower_half);
      if (section == tile_section::follower_half) wait_for(tile - Stages, tile_section::leader_half);
      if (section == tile_section::rope) wait_for(tile - rope_slots, tile_section::rope);
    }
  }

 private:
  /// The tiles just before 0 have an odd lap, and so count as released.
  MLA_DEVICE static int lap_of(unsigned tile) { return static_cast<int>(tile / header_slots % 2); }

  [[nodiscard]] MLA_DEVICE arch::mbarrier& empty(unsigned tile, tile_section section) {
    return headers[tile % header_slots].empty[static_cast<int>(section)];
  }
};

}  // namespace mla::detail::sm90::wgmma_16bit
