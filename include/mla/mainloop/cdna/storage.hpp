// What the CDNA main loop keeps in LDS.
#pragma once

#include <cstdint>

#include "mla/mainloop/cdna/operands.hpp"
#include "mla/mainloop/cdna/wave_group.hpp"
#include "mla/mainloop/mainloop.hpp"

namespace mla::detail::cdna {

/// Tokens come in subtiles and query rows in row groups of 16, the sides of a matrix instruction. A span of
/// two subtiles is the depth of a fragment.
inline constexpr int subtile_tokens = 16;
inline constexpr int group_rows = 16;
inline constexpr int span_tokens = 32;

/// One step's cache rows in LDS, as [subtile][slab][token][64 bytes]. A subtile's slab is what one
/// instruction of one wave copies.
///
/// The four 16-byte chunks of a token's slab are permuted, and on gfx942 the slabs padded, so that the
/// writes, the reads along rows (keys) and the reads across rows (values) all spread evenly over the banks.
template <class Ops, int Tokens>
struct alignas(256) cache_tile {
  static constexpr bool gfx942 = Ops::chip == target::gfx942;
  static constexpr int slab_stride = (subtile_tokens * slab_bytes) + (gfx942 ? 64 : 0);
  static constexpr int subtile_stride = Ops::slabs * slab_stride;

  static constexpr int chunk_bits = 0b11'0000;  // of an offset

  unsigned char bytes[Tokens / subtile_tokens * subtile_stride];
  float masks[Tokens];                                                           // see token_mask()
  vec<float, 4> scales[Ops::row::scales == scale_kind::arbitrary ? Tokens : 1];  // see scales.hpp

  /// A byte of a token's row as LDS holds it.
  struct coordinate {
    int token;
    int byte;
  };

  MLA_DEVICE static int offset(coordinate at) {
    const int slab = at.byte / slab_bytes;
    const int by_token = gfx942 ? at.token / 2 : 0b01'11'10'00 >> (at.token / 4 % 4 * 2);
    // Expanded values are written with neighbouring lanes in different slabs.
    const int by_slab = !Ops::latent::expanded ? 0 : gfx942 ? slab / 2 : slab;
    return (at.token / subtile_tokens * subtile_stride) + (slab * slab_stride) +
           (at.token % subtile_tokens * slab_bytes) +
           ((at.byte % slab_bytes) ^ ((by_token ^ by_slab) * 16 & chunk_bits));
  }

  /// The offset of the sum of two coordinates whose coordinates have no bit in common. Written this way,
  /// `constant` goes into the instruction, and all of a lane's accesses need at most four address registers.
  MLA_DEVICE static int offset(coordinate varying, coordinate constant) {
    return (offset(varying) ^ (offset(constant) & chunk_bits)) + (offset(constant) & ~chunk_bits);
  }
};

template <class Layout>
struct storage {
  /// See output_exchange. A row's last quad holds its LSE, and staggers the rows over the banks.
  using strip_rows = vec<float, 4>[Layout::product_side][(Layout::strip_columns / 4) + 1];

  union {
    typename Layout::tile_type tiles[Layout::held_tiles];
    strip_rows results[wave_group_waves];
  };
  /// The probabilities, each where the lane that multiplies by it expects it.
  fragment<typename Layout::weight> weights[Layout::weight_copies][Layout::row_groups][Layout::spans]
                                           [arch::wave_size];
  /// See direct_loader.
  std::int32_t entries[Layout::held_tiles][Layout::passes][Layout::direct ? wave_group_threads : 1];
  float maxima[Layout::shape.rows];
  float sums[Layout::token_waves][Layout::shape.rows];
};

/// The scheduler needs the rest of LDS.
template <class Layout>
inline constexpr bool fits_in_lds =
    int{sizeof(storage<Layout>)} <= shared_memory_of(Layout::chip) - scheduler_shared_bytes;

}  // namespace mla::detail::cdna
