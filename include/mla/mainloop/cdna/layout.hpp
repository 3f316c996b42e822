// The shape of the CDNA main loop's tile, the waves' shares of it, and the layout of LDS.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/cdna/crew.hpp"
#include "mla/mainloop/cdna/operands.hpp"

namespace mla::detail::cdna {

/// Tokens come in blocks and query rows in groups of 16, the sides of a matrix instruction. A span of two
/// blocks is the depth of a fragment.
inline constexpr int block_tokens = 16;
inline constexpr int group_rows = 16;
inline constexpr int span_tokens = 32;

/// What the main loop may use. The scheduler needs the rest.
constexpr int lds_budget(target chip) { return shared_memory_of(chip) - 512; }

/// One step's cache rows in LDS, as [block][slab][token][64 bytes]. A block's slab is what one instruction of
/// one wave copies.
///
/// The four 16-byte chunks of a token's slab are permuted, and on gfx942 the slabs padded, so that the
/// writes, the reads along rows (keys) and the reads across rows (values) all spread evenly over the banks.
template <class Ops, int Tokens>
struct alignas(256) cache_tile {
  static constexpr bool gfx942 = Ops::chip == target::gfx942;
  static constexpr int slab_stride = (block_tokens * slab_bytes) + (gfx942 ? 64 : 0);
  static constexpr int block_stride = Ops::slabs * slab_stride;

  static constexpr int chunk_bits = 0b11'0000;  // of an offset

  unsigned char bytes[Tokens / block_tokens * block_stride];
  float masks[Tokens];                                  // see token_mask()
  vec<float, 4> scales[Ops::scales_sums ? Tokens : 1];  // with fewer than four to a row, they repeat

  /// A byte of a token's row as LDS holds it.
  struct place {
    int token;
    int byte;
  };

  MLA_DEVICE static int offset(place at) {
    const int slab = at.byte / slab_bytes;
    const int by_token = gfx942 ? at.token / 2 : 0b01'11'10'00 >> (at.token / 4 % 4 * 2);
    // Expanded values are written with neighbouring lanes in different slabs.
    const int by_slab = !Ops::latent::expanded ? 0 : gfx942 ? slab / 2 : slab;
    return (at.token / block_tokens * block_stride) + (slab * slab_stride) +
           (at.token % block_tokens * slab_bytes) +
           ((at.byte % slab_bytes) ^ ((by_token ^ by_slab) * 16 & chunk_bits));
  }

  /// The offset of the sum of two places whose coordinates have no bit in common. Written this way,
  /// `constant` goes into the instruction, and all of a lane's accesses need at most four address registers.
  MLA_DEVICE static int offset(place varying, place constant) {
    return (offset(varying) ^ (offset(constant) & chunk_bits)) + (offset(constant) & ~chunk_bits);
  }
};

/// Whether gfx950 can copy the tile from memory straight to LDS. Otherwise it passes through registers.
/// Each wave must get a block, or half of a block's slabs.
template <class Ops>
constexpr bool copies_directly(int tokens) {
  const bool pairs_of_slabs = Ops::rope::held_bytes % (2 * slab_bytes) == 0 && !Ops::scales_sums;
  return Ops::chip == target::gfx950 && !Ops::latent::expanded &&
         (tokens >= block_tokens * crew_waves || pairs_of_slabs);
}

/// Everything that follows from a tile with no `automatic` field.
template <class Ops, int Tokens, int Rows, int Waves, int Stages>
struct layout : Ops {
  static constexpr tile shape{Tokens, Rows, Waves, Stages};
  static constexpr int tokens = Tokens;
  static constexpr int stages = Stages;
  static constexpr int threads = Waves * arch::wave_size;
  static constexpr int blocks = Tokens / block_tokens;
  static constexpr int spans = Tokens / span_tokens;
  static constexpr int row_groups = Rows / group_rows;
  static constexpr bool two_crews = Waves == 2 * crew_waves;

  /// Loading: a few neighbouring lanes share a cache row, and a lane has one row in each pass.
  static constexpr bool direct = copies_directly<Ops>(Tokens);
  static constexpr int row_lanes = max(crew_threads / Tokens, 4);
  static constexpr int pass_tokens = crew_threads / row_lanes;
  static constexpr int passes = Tokens / pass_tokens;
  static constexpr int held_tiles = direct ? Stages : 1;
  MLA_DEVICE static int stage_after(int stage) {
    return held_tiles == 1 || stage + 1 == held_tiles ? 0 : stage + 1;
  }

  /// Scoring: a wave has one share of the row groups and one of the blocks. Waves beyond that sit it out. Two
  /// groups to a wave halve the reading and widening of keys, if q has the registers and the tile the blocks.
  static constexpr int share_groups =
      Ops::query_registers <= 72 ? clamp((row_groups * blocks) / crew_waves, 1, min(row_groups, 2)) : 1;
  static constexpr int row_shares = row_groups / share_groups;
  static constexpr int token_shares = min(crew_waves / row_shares, blocks);
  static constexpr int share_blocks = blocks / token_shares;
  static constexpr bool all_waves_score = token_shares * row_shares == crew_waves;

  /// For keys that are read ahead. Fewest where a scoring crew also has a stage of loads and scales or 64
  /// tokens.
  static constexpr bool crowded = two_crews && !direct && (Ops::scales_sums || Ops::latent::all_fp8);
  static constexpr int key_registers = crowded ? 8 : two_crews || share_groups > 1 ? 16 : 48;

  /// Accumulating: a wave has a strip of the output's columns, for all rows and tokens.
  static constexpr int strip_columns = Ops::latent::columns / crew_waves;
  static constexpr int strip_products = strip_columns / 16;

  /// With two crews, the last span's products are left for the second half of a step. If there are no others,
  /// they outlast the softmax, and some are carried on into the next step.
  static constexpr int carried_products = spans == 1 || Ops::latent::all_fp8 ? strip_products / 8 : 0;

  using tile_type = cache_tile<Ops, Tokens>;

  struct storage {
    tile_type tiles[held_tiles];
    /// The probabilities, each where the lane that multiplies by it expects it.
    fragment<typename Ops::weight> weights[Ops::weight_copies][row_groups][spans][arch::wave_size];
    std::int32_t entries[held_tiles][passes][direct ? crew_threads : 1];  // see direct_loader
    float maxima[Rows];
    float sums[token_shares][Rows];
  };
  static constexpr bool fits = static_cast<int>(sizeof(storage)) <= lds_budget(Ops::chip);
};

/// The most tokens whose tile fits in LDS, twice on gfx950, and leaves the registers enough for the rest.
template <class Ops, int Rows, int Waves, int Tokens = 128>
constexpr int default_tokens() {
  using latent = typename Ops::latent;
  constexpr int output_registers = Rows * latent::columns / crew_threads;
  constexpr int value_registers = Tokens * latent::held_bytes / (crew_threads * 4);
  constexpr bool roomy =
      value_registers <= 64 && (Ops::query_registers <= 80 || output_registers + value_registers <= 160);
  constexpr bool too_many_scores = Tokens == 128 && output_registers >= 128;
  // Two crews have room for 32 KiB of values, unless gfx942 must widen them in registers too.
  constexpr bool too_many_for_two = Waves > crew_waves && (Tokens * int{sizeof(typename latent::held)} > 64 ||
                                                           (Ops::chip == target::gfx942 && latent::widened));
  if constexpr (Tokens == span_tokens || (roomy && !too_many_scores && !too_many_for_two &&
                                          layout<Ops, Tokens, Rows, Waves, 2>::fits)) {
    return Tokens;
  } else {
    return default_tokens<Ops, Rows, Waves, Tokens / 2>();
  }
}

/// Enough to keep 32 KiB in flight while one stage is being used, within reason.
template <class Ops, int Tokens, int Rows, int Waves>
constexpr int default_stages() {
  if constexpr (copies_directly<Ops>(Tokens)) {
    return layout<Ops, Tokens, Rows, Waves, 3>::fits ? 3 : 2;
  } else if constexpr (Rows == 64 || Waves > crew_waves) {
    return 1;  // the step is long enough to cover a load, and registers are short
  } else {
    return Tokens * Ops::row::bytes >= 32 * 1024 ? 2 : 3;
  }
}

/// Fills in and checks the tile that a config asks for.
template <class Config, target Target, int Rows>
struct choose_layout {
  static constexpr tile asked = requested_tile<Config, Target>;

  static constexpr int waves = asked.waves != automatic ? asked.waves : Rows == 64 ? 8 : 4;
  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "A CDNA tile must have 16, 32 or 64 rows.");
  static_assert(waves == 4 || waves == 8, "A CDNA tile must have 4 or 8 waves.");

  using ops = operands<Config, Target, (waves > crew_waves)>;
  static constexpr int tokens = asked.tokens != automatic ? asked.tokens : default_tokens<ops, Rows, waves>();
  static_assert(tokens == 32 || tokens == 64 || tokens == 128, "A CDNA tile must have 32, 64 or 128 tokens.");

  static constexpr int stages =
      asked.stages != automatic ? asked.stages : default_stages<ops, tokens, Rows, waves>();
  static_assert(stages >= 1 && stages <= 4, "A CDNA tile must have 1 to 4 stages.");

  using type = layout<ops, tokens, Rows, waves, stages>;
  static_assert(type::fits,
                "This tile does not fit in LDS: give it fewer tokens or, on gfx950, fewer stages.");
};

}  // namespace mla::detail::cdna
