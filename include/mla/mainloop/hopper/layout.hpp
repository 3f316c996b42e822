// The tile of the Hopper main loop and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/core/config.hpp"
#include "mla/format/format.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

inline constexpr int tile_tokens = 64;   // the M of a product
inline constexpr int step = 16;          // its K
inline constexpr int block_values = 64;  // 16-bit values in a row of a block
inline constexpr int cache_block_bytes = tile_tokens * arch::block_row_bytes;

/// How a config's values meet in the matrix units.
template <class Config>
struct operands : row_layout<Config> {
  using row = row_layout<Config>;

  /// Narrow formats are widened to bf16, because probabilities need its range.
  using type = std::conditional_t<std::is_same_v<typename Config::cache, fp16>, fp16, bf16>;

  /// An fp16 q does not fit in bf16, but is the exact sum of two.
  static constexpr int query_terms =
      std::is_same_v<typename Config::query, fp16> && std::is_same_v<type, bf16> ? 2 : 1;

  /// Scales that are powers of two go into the widened values. Others go into the scores and probabilities.
  static constexpr bool scales_values = row::scale_count > 0 && sizeof(typename row::scale_type) == 1;
  static constexpr bool scales_sums = row::scale_count > 0 && !scales_values;

  /// The products see an element of type T times 2^cache_exponent<T>, which is near the end of fp32's range.
  /// So q and the probabilities are scaled up to meet it. fp16 probabilities use the top of their own range.
  template <class T>
  static constexpr int cache_exponent = scales_values ? 0 : element<T>::widened_exponent;
  template <class T>
  static constexpr int query_exponent = cache_exponent<T> == 0 ? 0 : 64;
  template <class T>
  static constexpr int score_exponent = cache_exponent<T> + query_exponent<T>;
  static constexpr int weight_exponent = std::is_same_v<type, fp16>                       ? 15
                                         : cache_exponent<typename row::latent_type> == 0 ? 0
                                         : scales_sums                                    ? 88
                                                                                          : 112;
  static constexpr int output_exponent = cache_exponent<typename row::latent_type> + weight_exponent;

  static constexpr int latent_blocks = row::latent_bytes / arch::block_row_bytes;
  static constexpr int cache_blocks = latent_blocks + (Config::rope > 0 ? 1 : 0);
  static constexpr int query_blocks = ceil_div(Config::latent + Config::rope, block_values);

  /// A token's scales are copied as the aligned words that cover them.
  static constexpr int scale_words = ceil_div(row::scale_bytes + (scales_values ? 3 : 0), 4);
};

/// Placeholder for an array that a format does not need.
struct nothing {};
template <bool Needed, class T>
using only_if = std::conditional_t<Needed, T, nothing>;

/// The rows of one tile of tokens: the latent part's blocks, then one for the rope part.
template <class Config>
struct alignas(1024) cache_tile {
  unsigned char blocks[operands<Config>::cache_blocks][cache_block_bytes];
};

/// What goes with a cache tile.
template <class Config>
struct alignas(16) tile_notes {
  using ops = operands<Config>;
  float mask[tile_tokens];  // see token_mask()
  only_if<(ops::scale_count > 0), std::uint32_t[tile_tokens][max(ops::scale_words, 1)]> scales;
  only_if<ops::scales_values, std::uint8_t[tile_tokens]> scale_offset;  // of the first, in its word
  arch::mbarrier filled;
  arch::mbarrier drained;
};

/// The B operands of one math warpgroup with `Rows` query rows. Each is [Rows, 64] blocks.
template <class Config, int Rows>
struct alignas(1024) group_operands {
  using ops = operands<Config>;
  static constexpr int block_bytes = Rows * arch::block_row_bytes;
  union {
    unsigned char query[ops::query_terms][ops::query_blocks][block_bytes];
    float staged_output[Rows / 2][Config::latent];  // once q is done with
  };
  unsigned char weights[ops::scales_sums ? ops::scale_count : 1][block_bytes];
};

/// What the warps of a math warpgroup tell one another.
template <class Config, int Rows>
struct group_exchange {
  using ops = operands<Config>;
  vec<float, 4> by_wave[Rows];  // each warp's maximum or sum of a row
  float row_max[Rows];
  /// The scales as bf16. A warp may be a tile ahead of another, hence two copies.
  only_if<ops::scales_values, std::uint16_t[2][max(ops::scale_count, 1)][tile_tokens]> scales;
};

/// The loader works out the pieces and passes them on through a ring of these. Keeping the schedule out of
/// the math warps leaves their registers to the sums.
struct piece_slot {
  detail::piece piece;  // with no rows, the end
  arch::mbarrier filled;
  arch::mbarrier drained;
};
inline constexpr int piece_slots = 4;

template <class Config, int Groups, int GroupRows, int Stages>
struct shared_storage {
  cache_tile<Config> tiles[Stages];
  group_operands<Config, GroupRows> operands[Groups];
  tile_notes<Config> notes[Stages];
  group_exchange<Config, GroupRows> exchange[Groups];
  piece_slot pieces[piece_slots];
};

/// A place in a ring.
template <int Stages>
struct ring_position {
  int stage = 0;
  int lap = 0;  // its parity

  MLA_DEVICE void advance() {
    if (++stage == Stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

}  // namespace mla::detail::hopper
