// Brings cache tiles from memory straight into a ring of stages in LDS, on gfx950. It has the members of
// staged_loader.
//
// The compiler does not know of these copies, so its wait for any ordinary load would wait for them all.
// Hence the table entries come by the same way: a stage arrives with those of the tile that will replace it.
#pragma once

#include <cstdint>
#include <utility>

#include "mla/mainloop/cdna/rows.hpp"
#include "mla/mainloop/cdna/scales.hpp"

namespace mla::detail::cdna {

template <class Layout>
class direct_loader {
  using config = typename Layout::config;
  using tile_type = typename Layout::tile_type;
  using entry_set = vec<std::int32_t, Layout::passes>;

  /// An instruction copies one slab of a subtile. Where a tile has two subtiles, two waves take each one's
  /// slabs in turn.
  static constexpr int subtile_waves = max(wave_group_waves / Layout::subtiles, 1);
  static constexpr int stage_copies =
      Layout::passes * ((Layout::slabs / subtile_waves) + row_scales<Layout>::lds_copies + 1);

 public:
  static constexpr int phases = 1;

  MLA_DEVICE direct_loader(typename Layout::storage& shared, const decode_args<config>& args,
                           const piece& piece, thread_id id)
      : shared_(shared), id_(id), rows_(args, piece), next_(arch::uniform(piece.begin)) {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      MLA_UNROLL
      for (int pass = 0; pass < Layout::passes; ++pass) {
        first_entries_[s][pass] =
            arch::global_load<std::int32_t>(rows_.entry(next_ + (s * Layout::tokens) + token_of(pass)));
      }
    }
  }

  /// No ordinary load may be in flight from here to finish().
  MLA_DEVICE void start() {
    MLA_UNROLL
    for (entry_set& entries : first_entries_) {
      MLA_UNROLL
      for (std::int32_t& entry : entries.values) arch::settle(entry);
    }
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      aim_at(first_entries_[s]);
      if (s == 0) arch::mark_first_rows();
      copy_tile(s);
    }
  }

  MLA_DEVICE void wait_for_first() const { wait(); }

  [[nodiscard]] MLA_DEVICE const tile_type& current() const { return shared_.tiles[stage_]; }

  MLA_DEVICE void aim(int /*phase*/) {
    entry_set entries;
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      entries[pass] = arch::lds_load<std::int32_t>(&shared_.entries[stage_][pass][id_.thread]);
    }
    aim_at(entries);
    if constexpr (Layout::specialized) {
      MLA_UNROLL
      for (masked_source& source : sources_) source.settle<Layout>();
    }
  }

  MLA_DEVICE void advance(int /*phase*/) {
    copy_tile(stage_);
    stage_ = Layout::stage_after(stage_);
  }

  /// The counter holds up to 63.
  MLA_DEVICE void wait() const { arch::wait_for_copies<min((Layout::stages - 1) * stage_copies, 63)>(); }

  /// The last copies are for tokens past the end, but must land before the next piece takes their place.
  MLA_DEVICE void finish() const { arch::wait_for_copies<0>(); }

 private:
  [[nodiscard]] MLA_DEVICE int subtile_of(int pass) const {
    return (pass * wave_group_waves) + (id_.wave / subtile_waves);
  }
  [[nodiscard]] MLA_DEVICE int token_of(int pass) const {
    return (pass * wave_group_waves * subtile_tokens) +
           (subtile_waves == 1 ? id_.thread / 4
                               : (id_.wave / subtile_waves * subtile_tokens) + (id_.lane() / 4));
  }
  [[nodiscard]] MLA_DEVICE int lane_in_slab() const { return id_.thread % 4; }

  MLA_DEVICE void aim_at(const entry_set& entries) {
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      sources_[pass] = rows_.source(entries[pass], next_ + token_of(pass));
    }
  }

  MLA_DEVICE void copy_tile(int stage) {
    tile_type& tile = shared_.tiles[stage];
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      const int token = token_of(pass);
      const int subtile = subtile_of(pass);
      const masked_source& source = sources_[pass];
      const int slabs = arch::lds_address(tile.bytes) + (subtile * tile_type::subtile_stride);
      copy_plane<typename Layout::latent>(
          source.latent, slabs, std::make_integer_sequence<int, Layout::latent::slabs / subtile_waves>{});
      if constexpr (Layout::has_rope) {
        copy_plane<typename Layout::rope>(
            source.rope, slabs, std::make_integer_sequence<int, Layout::rope::slabs / subtile_waves>{});
      }
      row_scales<Layout>::copy(source.scales, lane_in_slab(), tile, subtile);
      arch::copy_to_lds<4, 0>(rows_.entry(next_ + (Layout::stages * Layout::tokens) + token),
                              arch::lds_address(&shared_.entries[stage][pass][id_.wave * arch::wave_size]));
      arch::lds_store(&tile.masks[token], source.mask);
    }
    next_ += Layout::tokens;
  }

  /// A lane's place in LDS is fixed, so it swizzles by what it fetches. A plane of half a slab is fetched
  /// twice.
  template <class Plane, int... Slab>
  MLA_DEVICE void copy_plane(const unsigned char* row, int subtile,
                             std::integer_sequence<int, Slab...> /*slabs*/) const {
    const int byte =
        tile_type::offset({token_of(0), lane_in_slab() * 16}) % min(Plane::stored_bytes, slab_bytes);
    const int turn = id_.wave % subtile_waves;
    const unsigned char* source = row + (byte + (turn * slab_bytes));
    const int first = subtile + ((Plane::first_slab + turn) * tile_type::slab_stride);
    (arch::copy_to_lds<16, Slab * subtile_waves * slab_bytes, Layout::non_temporal>(
         source, first + (Slab * subtile_waves * (tile_type::slab_stride - slab_bytes))),
     ...);
  }

  typename Layout::storage& shared_;
  thread_id id_;
  row_finder<config> rows_;
  int next_;  // the first token of the next tile to copy
  int stage_ = 0;
  entry_set first_entries_[Layout::stages];
  masked_source sources_[Layout::passes];
};

}  // namespace mla::detail::cdna
