// Brings cache tiles to LDS through registers, converting them on the way.
//
// LDS holds the current tile, and each stage is a set of registers with a later one in flight. Registers
// cannot be indexed, so the main loop is unrolled once for each stage. The compiler places the waits.
#pragma once

#include <cstdint>

#include "mla/mainloop/cdna/layout.hpp"
#include "mla/mainloop/cdna/rows.hpp"

namespace mla::detail::cdna {

/// One lane's share of one plane of one row.
template <class Layout, class Plane>
class staged_plane {
  static constexpr int lanes = Layout::row_lanes;
  static constexpr int width = clamp(Plane::stored_bytes / lanes, 4, 16);  // bytes in a load
  static constexpr int loads = ceil_div(Plane::stored_bytes / width, lanes);
  static constexpr int growth = Plane::held_bytes / Plane::stored_bytes;

 public:
  MLA_DEVICE void load(const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) {
      const int step = i * lanes * width;
      stored_[i] = arch::global_load<words<width / 4>>(values + first_byte() + step);
      if constexpr (Layout::scales_values) {
        const auto block_of = [](int byte) {
          return byte * 8 / element<typename Plane::stored>::bits / Layout::row::scale_block;
        };
        scales_[i] =
            arch::global_load<std::uint8_t>(scales + (Plane::first_column / Layout::row::scale_block) +
                                            block_of(first_byte()) + block_of(step));
      }
    }
  }

  MLA_DEVICE void store(typename Layout::tile_type& tile, int pass) const {
    constexpr int chunk = min(width * growth, 16);
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) {
      const words<width * growth / 4> held = convert(i);
      MLA_UNROLL
      for (int byte = 0; byte < width * growth; byte += chunk) {
        const int in_row = (Plane::first_slab * slab_bytes) + (i * lanes * width * growth) + byte;
        const int offset = tile.offset({loaded_token<Layout>(0), first_byte() * growth},
                                       {pass * Layout::pass_tokens, in_row});
        arch::lds_store(tile.bytes + offset, arch::slice<chunk / 4>(held, byte / 4));
      }
    }
  }

 private:
  /// Where a plane has fewer words than the row has lanes, the spare lanes repeat the others' work.
  MLA_DEVICE static int first_byte() { return lane_in_row<Layout>() * width % Plane::stored_bytes; }

  [[nodiscard]] MLA_DEVICE words<width * growth / 4> convert(int load) const {
    words<width * growth / 4> held;
    MLA_UNROLL
    for (int w = 0; w < width / 4; ++w) {
      const std::uint32_t word = stored_[load][w];
      if constexpr (Plane::expanded) {
        const words<growth> pairs = expansion<typename Plane::stored, Layout::chip>::apply(word, scale(load));
        MLA_UNROLL
        for (int i = 0; i < growth; ++i) held[(w * growth) + i] = pairs[i];
      } else {
        held[w] = Plane::halved ? clear_negative_zeros(word) : word;
      }
    }
    return held;
  }

  /// An E8M0 scale is a float's exponent field. Its least, 2^-127, may act as 0: bf16 ends there too.
  [[nodiscard]] MLA_DEVICE float scale(int load) const {
    return Layout::scales_values ? detail::bit_cast<float>(std::uint32_t{scales_[load]} << 23) : 1.0F;
  }

  words<width / 4> stored_[loads];
  std::uint8_t scales_[loads];  // not widened yet: that would be an instruction, and so a wait
};

template <class Layout>
class staged_loader {
  using config = typename Layout::config;
  using tile_type = typename Layout::tile_type;

 public:
  /// The main loop numbers its steps modulo this, at compile time.
  static constexpr int phases = Layout::stages;

  /// Starts to read the table.
  MLA_DEVICE staged_loader(typename Layout::storage& shared, const decode_args<config>& args,
                           const piece& piece)
      : tile_(shared.tiles[0]), rows_(args, piece), next_(arch::uniform(piece.begin)) {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      MLA_UNROLL
      for (int pass = 0; pass < Layout::passes; ++pass) {
        load_entry(stages_[s][pass], next_ + (s * Layout::tokens), pass);
      }
    }
  }

  /// Starts to load a tile into every stage.
  MLA_DEVICE void start() {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) load(stages_[s]);
  }

  /// The first tile is current after this and a barrier.
  MLA_DEVICE void wait_for_first() { advance(phases - 1); }

  [[nodiscard]] MLA_DEVICE const tile_type& current() const { return tile_; }

  /// Call it once no wave reads the current tile any more. The next is current after wait() and a barrier.
  MLA_DEVICE void advance(int phase) {
    stage& next = stages_[(phase + 1) % Layout::stages];
    store(next);
    load(next);
  }

  MLA_DEVICE void wait() const {}
  MLA_DEVICE void finish() const {}

 private:
  struct staged_row {
    staged_plane<Layout, typename Layout::latent> latent;
    std::conditional_t<Layout::has_rope, staged_plane<Layout, typename Layout::rope>, no_plane> rope;
    float scale;
    float mask;
    /// For the row that comes here next. Loads end in order, so it must start no later than this row's.
    std::int32_t entry;
  };
  using stage = staged_row[Layout::passes];

  MLA_DEVICE void load_entry(staged_row& row, int first_token, int pass) const {
    row.entry = arch::global_load<std::int32_t>(rows_.entry(first_token + loaded_token<Layout>(pass)));
  }

  MLA_DEVICE void load(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      staged_row& row = rows[pass];
      row_source source = rows_.source(row.entry, next_ + loaded_token<Layout>(pass));
      // Unless the old entry is done with, the new one gets another register, and moving it back is a wait.
      arch::settle(source.mask);
      arch::settle(source.latent);
      if constexpr (Layout::has_rope) arch::settle(source.rope);
      if constexpr (Layout::row::scale_count > 0) arch::settle(source.scales);
      arch::hold_order();
      load_entry(row, next_ + (Layout::stages * Layout::tokens), pass);
      arch::hold_order();
      row.mask = source.mask;
      row.latent.load(source.latent, source.scales);
      if constexpr (Layout::has_rope) row.rope.load(source.rope, source.scales);
      if constexpr (Layout::scales_sums) {
        row.scale = arch::global_load<float>(
            source.scales + (lane_in_row<Layout>() % Layout::row::scale_count * sizeof(float)));
      }
    }
    next_ += Layout::tokens;
    arch::hold_order();
  }

  MLA_DEVICE void store(const stage& rows) const {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      const staged_row& row = rows[pass];
      const int token = loaded_token<Layout>(pass);
      row.latent.store(tile_, pass);
      if constexpr (Layout::has_rope) row.rope.store(tile_, pass);
      if constexpr (Layout::scales_sums) {
        arch::lds_store(&tile_.scales[token][lane_in_row<Layout>() % 4], row.scale);
      }
      arch::lds_store(&tile_.masks[token], row.mask);
    }
  }

  tile_type& tile_;
  row_finder<config> rows_;
  int next_;  // the first token of the next tile to load
  stage stages_[Layout::stages];
};

}  // namespace mla::detail::cdna
