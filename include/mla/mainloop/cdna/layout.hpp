// The shape of the CDNA main loop's tile, and each wave's part of it.
#pragma once

#include "mla/mainloop/cdna/storage.hpp"
#include "mla/mainloop/cdna/wave_group.hpp"

namespace mla::detail::cdna {

/// Whether gfx950 can copy the tile from memory straight to LDS. Otherwise it passes through registers.
/// Each wave must get a subtile, or half of a subtile's slabs, and a look-up must be one load.
template <class Ops>
constexpr bool copies_directly(int tokens) {
  const bool pairs_of_slabs =
      Ops::rope::held_bytes % (2 * slab_bytes) == 0 && Ops::row::scales != scale_kind::arbitrary;
  return Ops::chip == target::gfx950 && !Ops::any_expanded &&
         !paging_of<typename Ops::config>::has_positions &&
         (tokens >= subtile_tokens * wave_group_waves || pairs_of_slabs);
}

/// Everything that follows from a tile with no `automatic` field.
template <class Ops, int Tokens, int Rows, int Waves, int Stages>
struct layout : Ops {
  static constexpr tile shape{Tokens, Rows, Waves, Stages, Ops::non_temporal};
  static constexpr int tokens = Tokens;
  static constexpr int stages = Stages;
  static constexpr int threads = Waves * arch::wave_size;
  static constexpr int subtiles = Tokens / subtile_tokens;
  static constexpr int spans = Tokens / span_tokens;
  static constexpr int row_groups = Rows / group_rows;
  static constexpr bool specialized = Waves == 2 * wave_group_waves;

  /// Loading: a few neighbouring lanes load each cache row, and a lane has one row in each pass.
  static constexpr bool direct = copies_directly<Ops>(Tokens);
  static constexpr int row_lanes = max(wave_group_threads / Tokens, 4);
  static constexpr int pass_tokens = wave_group_threads / row_lanes;
  static constexpr int passes = Tokens / pass_tokens;
  static constexpr int held_tiles = direct ? Stages : 1;
  MLA_DEVICE static int stage_after(int stage) {
    return held_tiles == 1 || stage + 1 == held_tiles ? 0 : stage + 1;
  }

  /// With many rows and stages, those lie in the matrix unit's registers. Unless the compiler is told so, it
  /// moves each load there, which is a wait.
  static constexpr bool stages_in_matrix_registers = !specialized && Rows > group_rows&& Stages > 2;

  /// Scoring: the waves form a grid of row_waves by token_waves, and any beyond it sit it out. Two
  /// row groups to a wave halve the reading and widening of keys, if q has the registers and the tile the
  /// subtiles.
  static constexpr int wave_row_groups =
      Ops::query_registers <= 72 ? clamp((row_groups * subtiles) / wave_group_waves, 1, min(row_groups, 2))
                                 : 1;
  static constexpr int row_waves = row_groups / wave_row_groups;
  static constexpr int token_waves = min(wave_group_waves / row_waves, subtiles);
  static constexpr int wave_subtiles = subtiles / token_waves;
  static constexpr bool all_waves_score = token_waves * row_waves == wave_group_waves;

  /// For keys that are read ahead. Fewest where a scoring wave group also has a stage of loads and scales or
  /// 64 tokens.
  static constexpr bool crowded =
      specialized && !direct && (Ops::row::scales == scale_kind::arbitrary || Ops::latent::all_fp8);
  static constexpr int key_registers = crowded ? 8 : specialized || wave_row_groups > 1 ? 16 : 48;

  /// A wave that only scores is short of registers, so it reads masks and scales only as it needs them.
  static constexpr bool reads_late = specialized;

  /// Making two fp8 terms of q leaves such a wave no registers for a stage of loads, so meanwhile the
  /// accumulating wave group brings in the first tile.
  static constexpr bool first_tile_apart =
      specialized && !direct && Ops::latent::all_fp8 && Ops::latent::query_terms == 2;

  /// Accumulating: a wave has a strip of the output's columns, for all rows and tokens. gfx950 reaches its
  /// full rate in fp8 only with 32 values of each operand to a lane, which for 64 tokens takes its products
  /// of 32 x 32.
  static constexpr bool wide_products =
      Ops::chip == target::gfx950 && Ops::latent::all_fp8 && Tokens == 64 && Rows >= 32;
  static constexpr int product_side = wide_products ? 32 : 16;
  static constexpr int strip_columns = Ops::latent::columns / wave_group_waves;
  static constexpr int strip_products = strip_columns / product_side;
  /// A lane's fragments of a tile for one product, each of eight tokens.
  static constexpr int fragment_tokens = 8 * arch::wave_size / product_side;
  static constexpr int fragments = Tokens / fragment_tokens;

  /// With specialized waves, the last span's products are left for the second half of a step. If there are no
  /// others, they outlast the softmax, and some are carried on into the next step.
  static constexpr int carried_products = spans == 1 || Ops::latent::all_fp8 ? strip_products / 8 : 0;

  /// Where storage::weights has a span's tokens from 8 * `octet` on, for a row. A wide product reads two row
  /// groups at once, which must be in different banks.
  MLA_DEVICE static int weight_place(int row, int octet) {
    return ((wide_products ? octet ^ (row / group_rows % 2) : octet) * group_rows) + (row % group_rows);
  }

  using tile_type = cache_tile<Ops, Tokens>;
  using storage = cdna::storage<layout>;
};

/// The most tokens whose tile fits in LDS, twice on gfx950, and leaves the registers enough for the rest.
template <class Ops, int Rows, int Waves, int Tokens = 128>
constexpr int default_tokens() {
  using latent = typename Ops::latent;
  constexpr int output_registers = Rows * latent::columns / wave_group_threads;
  constexpr int value_registers = Tokens * latent::held_bytes / (wave_group_threads * 4);
  constexpr bool roomy =
      value_registers <= 64 && (Ops::query_registers <= 80 || output_registers + value_registers <= 160);
  constexpr bool too_many_scores = Tokens == 128 && output_registers >= 128;
  // Specialized waves have room for 32 KiB of values, unless gfx942 must widen them in registers too.
  constexpr bool too_many_for_two =
      Waves > wave_group_waves &&
      (Tokens * int{sizeof(typename latent::held)} > 64 || (Ops::chip == target::gfx942 && latent::widened));
  if constexpr (Tokens == span_tokens || (roomy && !too_many_scores && !too_many_for_two &&
                                          fits_in_lds<layout<Ops, Tokens, Rows, Waves, 2>>)) {
    return Tokens;
  } else {
    return default_tokens<Ops, Rows, Waves, Tokens / 2>();
  }
}

/// Enough to keep 32 KiB in flight while one stage is being used, within reason.
template <class Ops, int Tokens, int Rows, int Waves>
constexpr int default_stages() {
  if constexpr (copies_directly<Ops>(Tokens)) {
    return fits_in_lds<layout<Ops, Tokens, Rows, Waves, 3>> ? 3 : 2;
  } else if constexpr (Rows == 64 || Waves > wave_group_waves) {
    return 1;  // the step is long enough to cover a load, and registers are short
  } else if constexpr (Rows == 32 && fp8_float<typename Ops::latent::held> &&
                       Tokens * Ops::row::bytes >= 36 * 1024) {
    return 1;  // a stage of 36 KiB that is refilled as it empties; with two, ROCm 6.4 spills
  } else {
    return min(1 + ceil_div(32 * 1024, Tokens * Ops::row::bytes), 5);
  }
}

/// Fills in and checks the tile that a config asks for.
template <class Config, target Target, int Rows, int Waves>
struct choose_layout {
  static constexpr tile asked = requested_tile<Config, Target>;

  static constexpr int waves = Waves != automatic ? Waves : Rows == 64 ? 8 : 4;
  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "A CDNA tile must have 16, 32 or 64 rows.");
  static_assert(waves == 4 || waves == 8, "A CDNA tile must have 4 or 8 waves.");

  using ops = operands<Config, Target, (waves > wave_group_waves)>;
  static constexpr int tokens = asked.tokens != automatic ? asked.tokens : default_tokens<ops, Rows, waves>();
  static_assert(tokens == 32 || tokens == 64 || tokens == 128, "A CDNA tile must have 32, 64 or 128 tokens.");

  static constexpr int stages =
      asked.stages != automatic ? asked.stages : default_stages<ops, tokens, Rows, waves>();
  static_assert(stages >= 1 && stages <= 5, "A CDNA tile must have 1 to 5 stages.");

  using type = layout<ops, tokens, Rows, waves, stages>;
  static_assert(fits_in_lds<type>,
                "This tile does not fit in LDS: give it fewer tokens or, on gfx950, fewer stages.");
};

}  // namespace mla::detail::cdna
