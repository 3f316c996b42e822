// Brings cache tiles from memory straight into a ring of stages in LDS, on gfx950. It has the members of
// staged_loader.
//
// The compiler does not know of these copies, so its wait for any ordinary load would wait for them all.
// Hence the table entries come by the same way: a stage arrives with those of the tile that will replace it.
#pragma once

#include <cstdint>
#include <utility>

#include "mla/mainloop/cdna/layout.hpp"
#include "mla/mainloop/cdna/rows.hpp"

namespace mla::detail::cdna {

template <class Layout>
class direct_loader {
  using config = typename Layout::config;
  using tile_type = typename Layout::tile_type;
  using entry_set = vec<std::int32_t, Layout::passes>;

  static constexpr int stage_copies = Layout::passes * (Layout::slabs + (Layout::scales_sums ? 1 : 0) + 1);

 public:
  static constexpr int phases = 1;

  MLA_DEVICE direct_loader(typename Layout::storage& shared, const decode_args<config>& args,
                           const piece& piece)
      : shared_(shared), rows_(args, piece), next_(arch::uniform(piece.begin)) {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) {
      MLA_UNROLL
      for (int pass = 0; pass < Layout::passes; ++pass) {
        first_entries_[s][pass] = arch::global_load<std::int32_t>(
            rows_.entry(next_ + (s * Layout::tokens) + loaded_token<Layout>(pass)));
      }
    }
  }

  /// No ordinary load may be in flight from here to finish().
  MLA_DEVICE void start() {
    MLA_UNROLL
    for (int s = 0; s < Layout::stages; ++s) copy_tile(s, first_entries_[s]);
  }

  MLA_DEVICE void wait_for_first() const { wait(); }

  [[nodiscard]] MLA_DEVICE const tile_type& current() const { return shared_.tiles[stage_]; }

  MLA_DEVICE void advance(int /*phase*/) {
    entry_set entries;
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      entries[pass] = arch::lds_load<std::int32_t>(&shared_.entries[stage_][pass][arch::thread_index()]);
    }
    copy_tile(stage_, entries);
    stage_ = stage_ + 1 == Layout::stages ? 0 : stage_ + 1;
  }

  /// The counter holds up to 63.
  MLA_DEVICE void wait() const { arch::wait_for_copies<min((Layout::stages - 1) * stage_copies, 63)>(); }

  /// The last copies are for tokens past the end, but must land before the next piece takes their place.
  MLA_DEVICE void finish() const { arch::wait_for_copies<0>(); }

 private:
  /// Each wave copies one block of tokens in each pass.
  MLA_DEVICE void copy_tile(int stage, const entry_set& entries) {
    tile_type& tile = shared_.tiles[stage];
    MLA_UNROLL
    for (int pass = 0; pass < Layout::passes; ++pass) {
      const int token = loaded_token<Layout>(pass);
      const int block = (pass * Layout::shape.waves) + wave_;
      const row_source source = rows_.source(entries[pass], next_ + token);
      const int slabs = arch::lds_address(tile.bytes) + (block * tile_type::block_stride);
      copy_plane<typename Layout::latent>(source.latent, slabs,
                                          std::make_integer_sequence<int, Layout::latent::slabs>{});
      if constexpr (Layout::has_rope) {
        copy_plane<typename Layout::rope>(source.rope, slabs,
                                          std::make_integer_sequence<int, Layout::rope::slabs>{});
      }
      if constexpr (Layout::scales_sums) {
        arch::copy_to_lds<4, 0>(
            source.scales + (lane_in_row<Layout>() % Layout::row::scale_count * sizeof(float)),
            arch::lds_address(&tile.scales[block * block_tokens]));
      }
      arch::copy_to_lds<4, 0>(rows_.entry(next_ + (Layout::stages * Layout::tokens) + token),
                              arch::lds_address(&shared_.entries[stage][pass][wave_ * arch::wave_size]));
      arch::lds_store(&tile.masks[token], source.mask);
    }
    next_ += Layout::tokens;
  }

  /// A lane's place in LDS is fixed, so it swizzles by what it fetches. A plane of half a slab is fetched
  /// twice.
  template <class Plane, int... Slab>
  MLA_DEVICE static void copy_plane(const unsigned char* row, int block,
                                    std::integer_sequence<int, Slab...> /*slabs*/) {
    const int byte = tile_type::offset({loaded_token<Layout>(0), lane_in_row<Layout>() * 16}) %
                     min(Plane::stored_bytes, slab_bytes);
    (arch::copy_to_lds<16, Slab * slab_bytes>(
         row + byte, block + ((Plane::first_slab + Slab) * tile_type::slab_stride) - (Slab * slab_bytes)),
     ...);
  }

  typename Layout::storage& shared_;
  row_finder<config> rows_;
  int next_;  // the first token of the next tile to copy
  int stage_ = 0;
  int wave_ = arch::wave_index();
  entry_set first_entries_[Layout::stages];
};

}  // namespace mla::detail::cdna
