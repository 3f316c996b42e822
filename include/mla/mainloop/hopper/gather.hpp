// Copies one warp's 16 rows of a tile from the cache, four rows at a time with eight lanes to a row.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

inline constexpr int wave_tokens = 16;

/// Where one token's row is, in the lane that looked it up.
struct row_source {
  const unsigned char* latent;
  const unsigned char* rope;
  const unsigned char* scales;
  row_state state;

  template <class Config>
  MLA_DEVICE static row_source of(const decode_args<Config>& args, row_location row) {
    const bool present = row.state == row_state::present;
    const auto bytes_of = [&](const auto& plane) {
      return reinterpret_cast<const unsigned char*>(plane.row(
          present ? static_cast<unsigned>(row.page) : 0U, present ? static_cast<unsigned>(row.offset) : 0U));
    };
    return {bytes_of(args.cache.latent), bytes_of(args.cache.rope), bytes_of(args.cache.block_scales),
            row.state};
  }
};

/// Into a tile that is to hold wider values than the cache, each chunk is copied to the place of one of the
/// two that it becomes. The lane that copied it can then widen it in place, with no barrier.
template <class Config, class Tile>
class row_gather {
  using ops = operands<Config>;
  static constexpr int stored_blocks = ops::latent_bytes / arch::block_row_bytes;

 public:
  MLA_DEVICE row_gather(Tile& tile, tile_notes<Config>& notes, int first_token, int lane)
      : tile_(tile), notes_(notes), first_token_(first_token), lane_(lane) {}

  /// The four rows that this lane copies chunks of.
  struct own_rows {
    const unsigned char* latent[4];
    const unsigned char* rope[4];
    const unsigned char* scales[4];
    unsigned present;  // bit 4i is row i
  };

  /// The sources are in the 16 lanes from `first_lane` on.
  [[nodiscard]] MLA_DEVICE own_rows share(const row_source& own, int first_lane) const {
    own_rows rows{};
    rows.present = arch::ballot(own.state == row_state::present) >> (first_lane + row(0));
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows.latent[i] = arch::shuffle(own.latent, first_lane + row(i));
      if constexpr (Config::rope > 0) rows.rope[i] = arch::shuffle(own.rope, first_lane + row(i));
      if constexpr (ops::scale_count > 0) rows.scales[i] = arch::shuffle(own.scales, first_lane + row(i));
    }
    return rows;
  }

  /// Rows that are not present become zeros.
  MLA_DEVICE void start(const own_rows& rows, int section, arch::l2_policy policy) const {
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool present = (rows.present >> (4 * i) & 1) != 0;
      for_own_chunks(i, section, [&](int offset, int block) {
        const unsigned char* from =
            block == stored_blocks ? rows.rope[i] : rows.latent[i] + (block * arch::block_row_bytes);
        arch::copy_16(arch::address_of(&tile_) + offset, from + (chunk() * arch::chunk_bytes), present,
                      policy);
      });
      if constexpr (ops::scale_count > 0) copy_scales(first_token_ + row(i), rows.scales[i], present);
    }
  }

  /// Once this lane's copies of the section have landed.
  MLA_DEVICE void widen_in_place(int section) const {
    words stored[4][2] = {};
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      for_own_chunks(i, section, [&](int offset, int block) {
        stored[i][block % 2] = reinterpret_cast<words&>(tile_.bytes[offset]);
      });
    }
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      for_own_chunks(i, section, [&](int offset, int block) {
        const bool swapped = block < stored_blocks && second_first();
        const words& chunk = stored[i][block % 2];
        // The swizzle swaps the two places in odd rows.
        const int other = swapped == (row(0) % 2 == 0) ? -arch::chunk_bytes : arch::chunk_bytes;
        reinterpret_cast<words&>(tile_.bytes[offset]) =
            widen(swapped ? chunk[2] : chunk[0], swapped ? chunk[3] : chunk[1]);
        reinterpret_cast<words&>(tile_.bytes[offset + other]) =
            widen(swapped ? chunk[0] : chunk[2], swapped ? chunk[1] : chunk[3]);
      });
    }
  }

 private:
  using words = vec<std::uint32_t, 4>;

  MLA_DEVICE static words widen(std::uint32_t low, std::uint32_t high) {
    return {ops::widen_bytes(low, 0, 1), ops::widen_bytes(low, 2, 3), ops::widen_bytes(high, 0, 1),
            ops::widen_bytes(high, 2, 3)};
  }

  [[nodiscard]] MLA_DEVICE int row(int i) const { return (4 * i) + (lane_ / arch::block_chunks); }
  [[nodiscard]] MLA_DEVICE int chunk() const { return lane_ % arch::block_chunks; }
  /// Half of a row's lanes use the second of their two places, so that the eight cover all banks.
  [[nodiscard]] MLA_DEVICE bool second_first() const { return chunk() >= arch::block_chunks / 2; }

  /// Calls visit(offset in the tile, block) for this lane's chunks of its i-th row in a section. A block is
  /// 128 bytes of the stored latent part, and `stored_blocks` stands for the rope part.
  template <class Visit>
  MLA_DEVICE void for_own_chunks(int i, int section, Visit visit) const {
    constexpr int growth = Tile::growth;
    const int place = growth == 1 ? chunk() : (2 * chunk()) + (second_first() ? 1 : 0);
    const int first =
        (place / arch::block_chunks * cache_block_bytes) + (first_token_ * arch::block_row_bytes) +
        arch::swizzled(row(i % 2), place % arch::block_chunks) + (i / 2 * 8 * arch::block_row_bytes);
    MLA_UNROLL
    for (int block = 0; block < stored_blocks; ++block) {
      if (Tile::section_of(block * growth) == section)
        visit(first + (block * growth * cache_block_bytes), block);
    }
    if (section == Tile::sections - 1 && chunk() * arch::chunk_bytes < ops::rope_bytes) {
      const int near =
          Tile::rope_pitch == arch::block_row_bytes ? i % 2 : i;  // the swizzle repeats every 8 rows
      visit(
          Tile::rope_offset(first_token_ + row(near), growth * chunk()) + (4 * (i - near) * Tile::rope_pitch),
          stored_blocks);
    }
  }

  MLA_DEVICE void copy_scales(int token, const unsigned char* scales, bool present) const {
    const int word = chunk();
    int offset = 0;
    if constexpr (ops::scales_values) {
      offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
      if (word == 0) notes_.scale_offset[token] = static_cast<std::uint8_t>(offset);
    }
    if (word < tile_notes<Config>::scale_words) {
      const int byte = (4 * word) - offset;
      arch::copy_word(arch::address_of(&notes_.scale_bytes[token][word]), scales + byte,
                      present ? clamp(ops::scale_bytes - byte, 0, 4) : 0);
    }
  }

  Tile& tile_;
  tile_notes<Config>& notes_;
  int first_token_;
  int lane_;
};

}  // namespace mla::detail::hopper
