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
  MLA_DEVICE void load(seat place, const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) load_one(place, i, values, scales);
  }

  MLA_DEVICE void store(seat place, typename Layout::tile_type& tile, int pass) const {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) store_one(place, i, tile, pass);
  }

  /// store() and load(), taking turns so that most of the plane is in flight throughout.
  MLA_DEVICE void exchange(seat place, typename Layout::tile_type& tile, int pass,
                           const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) {
      store_one(place, i, tile, pass);
      arch::hold_order();
      load_one(place, i, values, scales);
      arch::hold_order();
    }
  }

 private:
  MLA_DEVICE void load_one(seat place, int i, const unsigned char* values, const unsigned char* scales) {
    const int step = i * lanes * width;
    stored_[i] = arch::global_load<words<width / 4>>(values + first_byte(place) + step);
    if constexpr (Layout::scales_values) {
      const auto block_of = [](int byte) {
        return byte * 8 / element<typename Plane::stored>::bits / Layout::row::scale_block;
      };
      scales_[i] = arch::global_load<std::uint8_t>(scales + (Plane::first_column / Layout::row::scale_block) +
                                                   block_of(first_byte(place)) + block_of(step));
    }
  }

  MLA_DEVICE void store_one(seat place, int i, typename Layout::tile_type& tile, int pass) const {
    constexpr int chunk = min(width * growth, 16);
    const words<width * growth / 4> held = convert(i);
    MLA_UNROLL
    for (int byte = 0; byte < width * growth; byte += chunk) {
      const int in_row = (Plane::first_slab * slab_bytes) + (i * lanes * width * growth) + byte;
      const int offset = tile.offset({loaded_token<Layout>(place, 0), first_byte(place) * growth},
                                     {pass * Layout::pass_tokens, in_row});
      arch::lds_store(tile.bytes + offset, arch::slice<chunk / 4>(held, byte / 4));
    }
  }

  /// Where a plane has fewer words than the row has lanes, the spare lanes repeat the others' work.
  MLA_DEVICE static int first_byte(seat place) {
    return lane_in_row<Layout>(place) * width % Plane::stored_bytes;
  }

  [[nodiscard]] MLA_DEVICE words<width * growth / 4> convert(int load) const {
    vec<words<growth>, width / 4> held;
    if constexpr (Plane::doubled) {
      held = expand_doubled(stored_[load]);
    } else {
      MLA_UNROLL
      for (int w = 0; w < width / 4; ++w) held[w] = convert_word(stored_[load][w], load);
    }
    return detail::bit_cast<words<width * growth / 4>>(held);
  }

  [[nodiscard]] MLA_DEVICE words<growth> convert_word(std::uint32_t word, int load) const {
    if constexpr (Plane::halved) word = clear_negative_zeros(word);
    if constexpr (Plane::widened_once) {
      return widen_word<bf16>(word);
    } else if constexpr (Plane::expanded) {
      return fp4_expander<Layout::chip>{scale(load)}(word);
    } else {
      return {word};
    }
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
                           const piece& piece, seat place)
      : tile_(shared.tiles[0]), place_(place), rows_(args, piece), next_(arch::uniform(piece.begin)) {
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
    for (int s = 0; s < Layout::stages; ++s) {
      find(stages_[s]);
      load(stages_[s]);
    }
  }

  /// The first tile is current after this and a barrier.
  MLA_DEVICE void wait_for_first() {
    aim();
    advance(phases - 1);
  }

  [[nodiscard]] MLA_DEVICE const tile_type& current() const { return tile_; }

  /// Call it once before each advance(), at any time. It works out the addresses, unless advance() can do
  /// that while it waits for LDS.
  MLA_DEVICE void aim() {
    if constexpr (Layout::stages == 1) find(stages_[0]);
  }

  /// Call it once no wave reads the current tile any more. The next is current after wait() and a barrier.
  MLA_DEVICE void advance(int phase) {
    stage& next = stages_[(phase + 1) % Layout::stages];
    if constexpr (Layout::stages == 1) {
      exchange(next);
    } else {
      store(next);
      find(next);
      load(next);
    }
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
    row.entry =
        arch::global_load<std::int32_t>(rows_.entry(first_token + loaded_token<Layout>(place_, pass)));
  }

  /// Turns a stage's entries into sources, and starts to read those of the tile after.
  MLA_DEVICE void find(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      row_source& source = sources_[pass];
      source = rows_.source(rows[pass].entry, next_ + loaded_token<Layout>(place_, pass));
      // Unless the old entry is done with, the new one gets another register, and moving it back is a wait.
      source.settle<Layout>();
      arch::hold_order();
      load_entry(rows[pass], next_ + (Layout::stages * Layout::tokens), pass);
      arch::hold_order();
    }
  }

  MLA_DEVICE void load_factors(staged_row& row, const row_source& source) const {
    row.mask = source.mask;
    if constexpr (Layout::scales_sums) {
      row.scale = arch::global_load<float>(
          source.scales + (lane_in_row<Layout>(place_) % Layout::row::scale_count * sizeof(float)));
    }
  }

  MLA_DEVICE void store_factors(const staged_row& row, int pass) const {
    const int token = loaded_token<Layout>(place_, pass);
    if constexpr (Layout::scales_sums) {
      arch::lds_store(&tile_.scales[token][lane_in_row<Layout>(place_) % 4], row.scale);
    }
    arch::lds_store(&tile_.masks[token], row.mask);
  }

  MLA_DEVICE void load(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      staged_row& row = rows[pass];
      const row_source& source = sources_[pass];
      row.latent.load(place_, source.latent, source.scales);
      if constexpr (Layout::has_rope) row.rope.load(place_, source.rope, source.scales);
      load_factors(row, source);
    }
    next_ += Layout::tokens;
    arch::hold_order();
  }

  MLA_DEVICE void store(const stage& rows) const {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      const staged_row& row = rows[pass];
      row.latent.store(place_, tile_, pass);
      if constexpr (Layout::has_rope) row.rope.store(place_, tile_, pass);
      store_factors(row, pass);
    }
  }

  /// store() and load() in one, for a single stage: one after the other they would leave nothing in flight.
  MLA_DEVICE void exchange(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      staged_row& row = rows[pass];
      const row_source& source = sources_[pass];
      row.latent.exchange(place_, tile_, pass, source.latent, source.scales);
      if constexpr (Layout::has_rope) row.rope.exchange(place_, tile_, pass, source.rope, source.scales);
      store_factors(row, pass);
      load_factors(row, source);
    }
    next_ += Layout::tokens;
    arch::hold_order();
  }

  tile_type& tile_;
  seat place_;
  row_finder<config> rows_;
  int next_;  // the first token of the next tile to load
  stage stages_[Layout::stages];
  row_source sources_[Layout::passes];  // of the next tile to load
};

}  // namespace mla::detail::cdna
