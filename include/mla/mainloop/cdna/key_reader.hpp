// Reads a tile for the first product, which sums over columns. A lane has token lane_in_group() of a subtile.
#pragma once

#include <type_traits>

#include "mla/mainloop/cdna/layout.hpp"

namespace mla::detail::cdna {

/// Deals a plane's columns to the lane groups so that each reads 16 bytes of a slab, or 8 of half a slab.
template <class Plane>
struct key_reader {
  using held = typename Plane::held;
  static constexpr int read_bytes = min(Plane::held_bytes, slab_bytes) / 4;
  static constexpr int read_fragments = read_bytes / int{sizeof(fragment<held>)};
  static constexpr int run_slabs = Plane::run_fragments / read_fragments;

  /// The first of this lane's eight columns in fragment `index` of a run.
  MLA_DEVICE static int column(thread_id id, int run, int index) {
    const int slab = (run * run_slabs) + (index / read_fragments);
    return (id.lane_group() * read_fragments * 8) + (slab * read_fragments * 32) +
           (index % read_fragments * 8);
  }

  /// One run of columns, as it lies in LDS.
  using held_run = vec<fragment<held>, Plane::run_fragments>;

  /// For token `lane_token` + `token`, the second a constant.
  template <class Tile>
  MLA_DEVICE static held_run read(thread_id id, const Tile& tile, int lane_token, int token, int run) {
    vec<words<read_bytes / 4>, run_slabs> slabs;
    MLA_UNROLL
    for (int s = 0; s < run_slabs; ++s) {
      const int offset = Tile::offset({lane_token, id.lane_group() * read_bytes},
                                      {token, (Plane::first_slab + (run * run_slabs) + s) * slab_bytes});
      slabs[s] = arch::lds_load<words<read_bytes / 4>>(tile.bytes + offset);
    }
    return detail::bit_cast<held_run>(slabs);
  }

  MLA_DEVICE static typename Plane::run operand(const held_run& run) {
    typename Plane::run keys;
    MLA_UNROLL
    for (int i = 0; i < Plane::run_fragments; ++i) keys[i] = widen<typename Plane::key, held>(run[i]);
    return keys;
  }
};

/// The keys of a wave's subtiles, in the order of their use: subtile by subtile, and run by run of the latent
/// part. A subtile's rope part comes with its first run.
///
/// Little else hides the latency of LDS, and the compiler left alone puts each read just before its use. So
/// this reads some runs ahead, and holds the compiler to that.
template <class Layout>
class key_stream {
  using latent_reader = key_reader<typename Layout::latent>;
  using rope_reader =
      key_reader<std::conditional_t<Layout::has_rope, typename Layout::rope, typename Layout::latent>>;
  static constexpr int runs = Layout::latent::runs;
  static constexpr int all_runs = Layout::wave_subtiles * runs;
  static constexpr int ahead = Layout::key_registers / int{sizeof(typename latent_reader::held_run) / 4};

  /// Specialized waves keep the matrix unit so busy that a run is widened between the MFMAs of the one
  /// before.
  static constexpr bool widens_ahead = Layout::specialized && Layout::latent::widened;
  static constexpr int run_mfmas =
      Layout::wave_row_groups * Layout::latent::run_fragments * (Layout::chip == target::gfx942 ? 2 : 1);

 public:
  MLA_DEVICE key_stream(thread_id id, const typename Layout::tile_type& tile, int first_subtile)
      : id_(id), tile_(tile), token_((first_subtile * subtile_tokens) + id.lane_in_group()) {
    MLA_UNROLL
    for (int index = 0; index < ahead; ++index) {
      read(index);
      arch::hold_order();
    }
  }

  /// Call it once for each run, in order.
  MLA_DEVICE auto latent(int subtile, int run) {
    const int index = (subtile * runs) + run;
    arch::hold_order();
    read(index + ahead);
    arch::hold_order();
    if constexpr (widens_ahead) {
      const auto keys = index == 0 ? operand(0) : widened_;
      if (index + 1 < all_runs) widened_ = operand(index + 1);
      arch::interleave<run_mfmas, 4 / Layout::wave_row_groups>();
      return keys;
    } else {
      return operand(index);
    }
  }

  [[nodiscard]] MLA_DEVICE auto rope(int subtile) const { return rope_reader::operand(rope_[subtile]); }

 private:
  [[nodiscard]] MLA_DEVICE auto operand(int index) const {
    return latent_reader::operand(latent_[index / runs][index % runs]);
  }

  MLA_DEVICE void read(int index) {
    const int subtile = index / runs;
    const int run = index % runs;
    if (subtile >= Layout::wave_subtiles) return;
    if (Layout::has_rope && run == 0) {
      rope_[subtile] = rope_reader::read(id_, tile_, token_, subtile * subtile_tokens, 0);
    }
    latent_[subtile][run] = latent_reader::read(id_, tile_, token_, subtile * subtile_tokens, run);
  }

  thread_id id_;
  const typename Layout::tile_type& tile_;
  int token_;
  typename Layout::latent::run widened_;
  typename latent_reader::held_run latent_[Layout::wave_subtiles][runs];
  typename rope_reader::held_run rope_[Layout::wave_subtiles];
};

}  // namespace mla::detail::cdna
