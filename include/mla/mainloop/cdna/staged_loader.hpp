// Brings cache tiles to LDS through registers, converting them on the way.
//
// LDS holds the current tile, and each stage is a set of registers with a later one in flight. Registers
// cannot be indexed, so the main loop is unrolled once for each stage. The compiler places the waits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/cdna/expand.hpp"
#include "mla/mainloop/cdna/joined_plane.hpp"
#include "mla/mainloop/cdna/rows.hpp"
#include "mla/mainloop/cdna/scales.hpp"

namespace mla::detail::cdna {

/// One lane's part of one plane of one row.
template <class Layout, class Plane>
class staged_plane {
  static constexpr int lanes = Layout::row_lanes;
  /// Bytes in a load. The lanes' loads divide the plane evenly, so the lowest bit of its size limits them.
  static constexpr int width = clamp((Plane::stored_bytes & -Plane::stored_bytes) / lanes, 4, 16);
  static constexpr int loads = ceil_div(Plane::stored_bytes / width, lanes);
  static constexpr int growth = Plane::growth;

  /// Where each of a row's loads is one scale block, its lanes load a scale each and pass them round. If all
  /// loaded all, the compiler would join the bytes in one load, and wait for it at once to take them apart.
  static constexpr bool shares_scales =
      Plane::prescaled &&
      Plane::row::scale_block * element<typename Plane::stored>::bits / 8 == lanes * width;
  static constexpr int loads_to_a_scale = shares_scales ? lanes : 1;

 public:
  MLA_DEVICE void load(thread_id id, const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) load_one(id, i, values, scales);
  }

  /// Call it once before each store() or exchange().
  MLA_DEVICE void gather_scales([[maybe_unused]] thread_id id) {
    if constexpr (shares_scales) {
      MLA_UNROLL
      for (int i = 0; i < loads; ++i) {
        const passed_scale own{scales_[i / lanes].value(0)};
        gathered_[i] = own.of_lane(id.lane() - lane_in_row<Layout>(id) + (i % lanes));
      }
      arch::hold_order();  // or each would be waited for, behind a write
    }
  }

  MLA_DEVICE void store(thread_id id, typename Layout::tile_type& tile, int pass) const {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) store_one(id, i, tile, pass);
  }

  /// store() and load(), taking turns so that most of the plane is in flight throughout.
  MLA_DEVICE void exchange(thread_id id, typename Layout::tile_type& tile, int pass,
                           const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) {
      store_one(id, i, tile, pass);
      arch::hold_order();
      load_one(id, i, values, scales);
      arch::hold_order();
    }
  }

 private:
  MLA_DEVICE void load_one(thread_id id, int i, const unsigned char* values, const unsigned char* scales) {
    const int step = i * lanes * width;
    if (shares_scales && i % lanes == 0)
      scales_[i / lanes].load(scales, min(i + lane_in_row<Layout>(id), loads - 1) * lanes * width, 0);
    stored_[i] = arch::global_load<words<width / 4>, Layout::non_temporal>(values + first_byte(id) + step);
    if constexpr (!shares_scales) scales_[i].load(scales, first_byte(id), step);
  }

  [[nodiscard]] MLA_DEVICE auto scale_of(int i) const {
    if constexpr (shares_scales) {
      return gathered_[i];
    } else {
      return scales_[i];
    }
  }

  MLA_DEVICE void store_one(thread_id id, int i, typename Layout::tile_type& tile, int pass) const {
    constexpr int chunk = min(width * growth, 16);
    auto stored = stored_[i];
    if constexpr (Layout::stages_in_matrix_registers) {
      MLA_UNROLL
      for (std::uint32_t& word : stored.values) arch::settle_for_matrix(word);
    }
    const words<width * growth / 4> held = to_held<Plane>(stored, scale_of(i));
    MLA_UNROLL
    for (int byte = 0; byte < width * growth; byte += chunk) {
      const int in_row = (Plane::first_slab * slab_bytes) + (i * lanes * width * growth) + byte;
      const int offset = tile.offset({loaded_token<Layout>(id, 0), first_byte(id) * growth},
                                     {pass * Layout::pass_tokens, in_row});
      arch::lds_store(tile.bytes + offset, arch::slice<chunk / 4>(held, byte / 4));
    }
  }

  /// Where a plane has fewer words than the row has lanes, the spare lanes repeat the others' work.
  MLA_DEVICE static int first_byte(thread_id id) {
    return lane_in_row<Layout>(id) * width % Plane::stored_bytes;
  }

  words<width / 4> stored_[loads];
  load_scale<Plane> scales_[ceil_div(loads, loads_to_a_scale)];
  passed_scale gathered_[loads];
};

/// It leaves the piece's first `Skipped` tiles, none or one, to another.
template <class Layout, int Skipped = 0>
class staged_loader {
  using config = typename Layout::config;
  using tile_type = typename Layout::tile_type;
  static constexpr bool has_tail = Layout::row::has_tail;
  static constexpr int tail_offset = Layout::row::coded_bytes;

  /// The addresses are worked out where a wave waits for LDS: behind its writes, unless expanding hides
  /// those, and otherwise behind its reads.
  static constexpr bool aims_early = Layout::stages == 1 || (Layout::any_expanded && !Layout::specialized);

 public:
  /// The main loop numbers its steps modulo this, at compile time.
  static constexpr int phases = Layout::stages;

  /// Starts to read the table.
  MLA_DEVICE staged_loader(typename Layout::storage& shared, const decode_args<config>& args,
                           const piece& piece, thread_id id)
      : tile_(shared.tiles[0]),
        id_(id),
        rows_(args, piece),
        next_(arch::uniform(piece.begin) + (Skipped * Layout::tokens)) {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      MLA_UNROLL
      for (int pass = 0; pass < Layout::passes; ++pass) {
        stages_[s][pass].entries.start(rows_, next_ + (s * Layout::tokens) + loaded_token<Layout>(id_, pass));
      }
    }
  }

  /// Starts to load a tile into every stage.
  MLA_DEVICE void start() {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      find(stages_[s]);
      if (s + Skipped == 0) arch::mark_first_rows();
      load(stages_[s]);
    }
  }

  /// The first tile is current after this and a barrier.
  MLA_DEVICE void wait_for_first() {
    if constexpr (Skipped == 0) {
      aim(phases - 1);
      advance(phases - 1);
    }
  }

  /// The same, for a loader that does nothing more.
  MLA_DEVICE void hand_over_first() {
    gather_scales(stages_[0]);
    store(stages_[0]);
  }

  [[nodiscard]] MLA_DEVICE const tile_type& current() const { return tile_; }

  /// Call it once before each advance(), at any time.
  MLA_DEVICE void aim(int phase) {
    if constexpr (aims_early) {
      gather_scales(next_stage(phase));
      find(next_stage(phase));
    }
  }

  /// Call it once no wave reads the current tile any more. The next is current after wait() and a barrier.
  MLA_DEVICE void advance(int phase) {
    stage& next = next_stage(phase);
    if constexpr (Layout::stages == 1) {
      exchange(next);
    } else {
      if constexpr (!aims_early) gather_scales(next);
      store(next);
      if constexpr (!aims_early) find(next);
      load(next);
    }
  }

  MLA_DEVICE void wait() const {}
  MLA_DEVICE void finish() const {}

 private:
  struct staged_row {
    std::conditional_t<has_two_formats<config>, joined_plane<Layout>,
                       staged_plane<Layout, typename Layout::codes>>
        latent;
    std::conditional_t<has_tail, staged_plane<Layout, typename Layout::tail>, no_plane> tail;
    std::conditional_t<Layout::has_rope, staged_plane<Layout, typename Layout::rope>, no_plane> rope;
    row_scales<Layout> scales;
    float mask;
    /// For the row that comes here next. Loads end in order, so it must start no later than this row's.
    entry_queue<config, Layout::stages * Layout::tokens> entries;
  };
  using stage = staged_row[Layout::passes];

  MLA_DEVICE stage& next_stage(int phase) { return stages_[(phase + 1 - Skipped) % Layout::stages]; }

  /// Turns a stage's entries into sources, and starts to read those of the tile after.
  MLA_DEVICE void find(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      masked_source& source = sources_[pass];
      source = rows_.source(rows[pass].entries.front(rows_), next_ + loaded_token<Layout>(id_, pass));
      // Unless the old entry is done with, the new one gets another register, and moving it back is a wait.
      source.settle<Layout>();
      if constexpr (has_two_formats<config>) rows[pass].latent.aim(source.extra);
      arch::hold_order();
      rows[pass].entries.advance(rows_,
                                 next_ + (Layout::stages * Layout::tokens) + loaded_token<Layout>(id_, pass));
      arch::hold_order();
    }
  }

  MLA_DEVICE void load_factors(staged_row& row, const masked_source& source) const {
    row.mask = source.mask;
    row.scales.load(source.scales, lane_in_row<Layout>(id_));
  }

  MLA_DEVICE void store_factors(const staged_row& row, int pass) const {
    const int token = loaded_token<Layout>(id_, pass);
    row.scales.store(tile_, token, lane_in_row<Layout>(id_));
    arch::lds_store(&tile_.masks[token], row.mask);
  }

  MLA_DEVICE void load(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      staged_row& row = rows[pass];
      const masked_source& source = sources_[pass];
      row.latent.load(id_, source.latent, source.scales);
      if constexpr (has_tail) row.tail.load(id_, source.latent + tail_offset, source.scales);
      if constexpr (Layout::has_rope) row.rope.load(id_, source.rope, source.scales);
      load_factors(row, source);
    }
    next_ += Layout::tokens;
    arch::hold_order();
  }

  MLA_DEVICE void gather_scales(stage& rows) {
    MLA_UNROLL
    for (staged_row& row : rows) {
      if constexpr (!has_two_formats<config>) row.latent.gather_scales(id_);
      if constexpr (has_tail) row.tail.gather_scales(id_);
      if constexpr (Layout::has_rope) row.rope.gather_scales(id_);
    }
  }

  MLA_DEVICE void store(const stage& rows) const {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      const staged_row& row = rows[pass];
      row.latent.store(id_, tile_, pass);
      if constexpr (has_tail) row.tail.store(id_, tile_, pass);
      if constexpr (Layout::has_rope) row.rope.store(id_, tile_, pass);
      store_factors(row, pass);
    }
  }

  /// store() and load() in one, for a single stage: one after the other they would leave nothing in flight.
  MLA_DEVICE void exchange(stage& rows) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      staged_row& row = rows[pass];
      const masked_source& source = sources_[pass];
      row.latent.exchange(id_, tile_, pass, source.latent, source.scales);
      if constexpr (has_tail) row.tail.exchange(id_, tile_, pass, source.latent + tail_offset, source.scales);
      if constexpr (Layout::has_rope) row.rope.exchange(id_, tile_, pass, source.rope, source.scales);
      store_factors(row, pass);
      load_factors(row, source);
    }
    next_ += Layout::tokens;
    arch::hold_order();
  }

  tile_type& tile_;
  thread_id id_;
  row_finder<config> rows_;
  int next_;  // the first token of the next tile to load
  stage stages_[Layout::stages];
  masked_source sources_[Layout::passes];  // of the next tile to load
};

}  // namespace mla::detail::cdna
