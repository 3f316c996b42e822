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

/// Into a tile that is to hold wider values than the cache, each block is copied to the first of the two that
/// it becomes, and is then widened in place.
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
    }
    return rows;
  }

  /// Rows that are not present become zeros.
  MLA_DEVICE void start(const own_rows& rows, int section, arch::l2_policy policy) const {
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool present = (rows.present >> (4 * i) & 1) != 0;
      for_own_blocks(section, [&](int block) {
        const unsigned char* from =
            block == stored_blocks ? rows.rope[i] : rows.latent[i] + (block * arch::block_row_bytes);
        arch::copy_16(arch::address_of(&tile_) + offset_of(i, block, chunk()),
                      from + (chunk() * arch::chunk_bytes), present, policy);
      });
    }
  }

  /// The scales of the warp's rows, two lanes to a row. The sources are as for share().
  MLA_DEVICE void start_scales(const row_source& own, int first_lane) const {
    const int token = first_token_ + (lane_ / 2);
    const unsigned char* scales = arch::shuffle(own.scales, first_lane + (lane_ / 2));
    const bool present =
        arch::shuffle(static_cast<int>(own.state == row_state::present), first_lane + (lane_ / 2)) != 0;
    int offset = 0;
    if constexpr (ops::scales_values) {
      offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
      if (lane_ % 2 == 0) notes_.scale_offset[token] = static_cast<std::uint8_t>(offset);
    }
    MLA_UNROLL
    for (int pair = 0; pair < tile_notes<Config>::scale_words; pair += 2) {
      const int word = pair + (lane_ % 2);
      const int byte = (4 * word) - offset;
      if (word >= tile_notes<Config>::scale_words) break;
      arch::copy_word(arch::address_of(&notes_.scale_bytes[token][word]), scales + byte,
                      present ? clamp(ops::scale_bytes - byte, 0, 4) : 0);
    }
  }

  /// Once the warp's copies of the section have landed, each lane having waited for its own.
  MLA_DEVICE void widen_in_place(int section) const {
    widen_rows(section, 0);
    widen_rows(section, 2);
  }

 private:
  using words = vec<std::uint32_t, 4>;

  /// The lane's i-th row and the next.
  MLA_DEVICE void widen_rows(int section, int i) const {
    words stored[2][2] = {};
    MLA_UNROLL
    for (int j = 0; j < 2; ++j) {
      for_own_blocks(section,
                     [&](int block) { stored[j][block % 2] = at(offset_of(i + j, block, chunk())); });
    }
    arch::sync_wave();
    // Half of a row's lanes write their second chunk first, so that the eight cover all banks.
    const bool swapped = chunk() >= arch::block_chunks / 2;
    const int first = (2 * chunk()) + (swapped ? 1 : 0);
    MLA_UNROLL
    for (int j = 0; j < 2; ++j) {
      for_own_blocks(section, [&](int block) {
        const words& bytes = stored[j][block % 2];
        at(offset_of(i + j, block, first)) =
            widen(swapped ? bytes[2] : bytes[0], swapped ? bytes[3] : bytes[1]);
        at(offset_of(i + j, block, first ^ 1)) =
            widen(swapped ? bytes[0] : bytes[2], swapped ? bytes[1] : bytes[3]);
      });
    }
  }

  MLA_DEVICE static words widen(std::uint32_t low, std::uint32_t high) {
    return {ops::widen_bytes(low, 0, 1), ops::widen_bytes(low, 2, 3), ops::widen_bytes(high, 0, 1),
            ops::widen_bytes(high, 2, 3)};
  }

  [[nodiscard]] MLA_DEVICE int row(int i) const { return (4 * i) + (lane_ / arch::block_chunks); }
  [[nodiscard]] MLA_DEVICE int chunk() const { return lane_ % arch::block_chunks; }
  [[nodiscard]] MLA_DEVICE words& at(int offset) const {
    return reinterpret_cast<words&>(tile_.bytes[offset]);
  }

  /// Calls visit(block) for the blocks of a section in which this lane has a chunk. A block is 128 bytes of
  /// the stored latent part, and `stored_blocks` stands for the rope part.
  template <class Visit>
  MLA_DEVICE void for_own_blocks(int section, Visit visit) const {
    MLA_UNROLL
    for (int block = 0; block < stored_blocks; ++block) {
      if (Tile::section_of(block * Tile::growth) == section) visit(block);
    }
    if (section == Tile::sections - 1 && chunk() * arch::chunk_bytes < ops::rope_bytes) visit(stored_blocks);
  }

  /// Where in the tile a chunk of the lane's i-th row lies, counting from the start of what `block` becomes.
  /// The swizzle repeats every eight rows, and saying so lets the offsets share registers.
  [[nodiscard]] MLA_DEVICE int offset_of(int i, int block, int index) const {
    if (block == stored_blocks && Tile::rope_pitch != arch::block_row_bytes)
      return Tile::rope_offset(first_token_ + row(i), index);
    const int own = (index / arch::block_chunks * cache_block_bytes) +
                    (first_token_ * arch::block_row_bytes) +
                    arch::swizzled(row(i % 2), index % arch::block_chunks);
    return own + (block * Tile::growth * cache_block_bytes) + (i / 2 * 8 * arch::block_row_bytes);
  }

  Tile& tile_;
  tile_notes<Config>& notes_;
  int first_token_;
  int lane_;
};

}  // namespace mla::detail::hopper
