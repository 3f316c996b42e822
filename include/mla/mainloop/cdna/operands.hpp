// The number types that a config's values take on their way from the cache to the matrix units.
//
//   stored   in the cache
//   held     in LDS: as stored, if the chip can read that, or else expanded to bf16, with any block scales
//            that are powers of two
//   key      what meets q, and
//   weight   what meets the probabilities: as held, except that the accurate precision widens fp8 to 16 bits
#pragma once

#include <type_traits>

#include "mla/core/config.hpp"
#include "mla/mainloop/cdna/convert.hpp"

namespace mla::detail::cdna {

/// A row lies in LDS as slabs of this size: what four lanes move with one instruction.
inline constexpr int slab_bytes = 64;

/// The latent or the rope part of a row: columns [FirstColumn, FirstColumn + Columns), from slab FirstSlab
/// on.
template <class Config, target Target, class Stored, int Columns, int FirstColumn, int FirstSlab,
          bool TwoCrews>
struct plane {
  using query = typename Config::query;
  using fp8 = arch::native_fp8<Target>;
  using stored = Stored;

  /// gfx942 reads e4m3fn as half its value, once -0 is cleared.
  static constexpr bool halved = std::is_same_v<Stored, fp8_e4m3fn> && Target == target::gfx942;
  static constexpr bool readable_fp8 = std::is_same_v<Stored, fp8> || halved;
  static constexpr bool all_fp8 =
      Config::precision == precision::fast && readable_fp8 && row_layout<Config>::scale_count == 0;

  /// gfx950 reads e4m3fnuz as twice its value, but for the largest code. So that is expanded too.
  static constexpr bool doubled = std::is_same_v<Stored, fp8_e4m3fnuz> && Target == target::gfx950;

  /// Widening costs gfx942 twice what it does gfx950, so with two crews it is done once, on the way to LDS.
  /// Not for an fp16 q, which would then need two terms.
  static constexpr bool widened_once =
      TwoCrews && Target == target::gfx942 && readable_fp8 && !all_fp8 && !std::is_same_v<query, fp16>;
  static constexpr bool expanded = !half_float<Stored> && (!readable_fp8 || widened_once);
  using held = std::conditional_t<half_float<Stored>, Stored, std::conditional_t<expanded, bf16, fp8>>;

  /// Held values are the true ones times 2^exponent.
  static constexpr int exponent = halved ? -1 : doubled ? 1 : 0;

  static constexpr bool widened = fp8_float<held> && !all_fp8;
  using key = std::conditional_t<widened, std::conditional_t<std::is_same_v<query, fp16>, fp16, bf16>, held>;
  using weight = std::conditional_t<widened, bf16, held>;  // small probabilities need the range of bf16

  /// A 16-bit q that meets another type is the sum of two terms: exactly so for fp16 as bf16, and to eight
  /// bits as fp8, where one term would put an error of 0.09 on DeepSeek's logits.
  static constexpr int query_terms = half_float<query> && !std::is_same_v<query, key> ? 2 : 1;

  static constexpr int columns = Columns;
  static constexpr int query_registers = query_terms * Columns * int{sizeof(key)} / 16;
  static constexpr int first_column = FirstColumn;
  static constexpr int stored_bytes = Columns * element<Stored>::bits / 8;
  static constexpr int held_bytes = Columns * static_cast<int>(sizeof(held));
  static constexpr int first_slab = FirstSlab;
  static constexpr int slabs = ceil_div(held_bytes, slab_bytes);

  /// Dot products go by runs of 128 columns, the depth of the deepest instruction. Two crews save registers
  /// with shorter ones where they can.
  static constexpr int run_columns = TwoCrews && (!all_fp8 || Target != target::gfx950) ? 64 : 128;
  static constexpr int runs = ceil_div(Columns, run_columns);
  static constexpr int run_fragments = clamp(Columns, 32, run_columns) / 32;
  using run = vec<fragment<key>, run_fragments>;
};

/// Stands in for the registers of a rope part that a config does not have.
struct no_plane {};

template <class Config, target Target, bool TwoCrews>
struct operands {
  using config = Config;
  using row = row_layout<Config>;
  using latent = plane<Config, Target, typename row::latent_type, Config::latent, 0, 0, TwoCrews>;
  using rope =
      plane<Config, Target, typename row::rope_type, Config::rope, Config::latent, latent::slabs, TwoCrews>;
  using weight = typename latent::weight;

  static constexpr target chip = Target;
  static constexpr bool has_rope = Config::rope > 0;
  static constexpr int slabs = latent::slabs + rope::slabs;

  /// What a lane needs for one group of query rows.
  static constexpr int query_registers = latent::query_registers + rope::query_registers;

  /// Scales that are powers of two go into the expanded values. Others would not fit there, so they go into
  /// the scores and into the probabilities, which then exist once for each scale block.
  static constexpr bool scales_values =
      row::scale_count > 0 && std::is_same_v<typename row::scale_type, e8m0>;
  static constexpr bool scales_sums = row::scale_count > 0 && !scales_values;
  static constexpr int weight_copies = scales_sums ? row::scale_count : 1;

  static_assert(!scales_values || (latent::expanded && row::scale_block >= 32 && row::scaled_rope),
                "On CDNA, E8M0 scales must cover a whole row of 4-bit values in blocks of at least 32.");
  static_assert(!scales_sums || (row::scale_block == 128 && !row::scaled_rope),
                "On CDNA, float scales must cover the latent part in blocks of 128.");
  static_assert(scales_sums || latent::exponent == rope::exponent,
                "On CDNA, a format without float scales must have one element type.");

  /// Probabilities are multiplied by 2^weight_exponent, to use the top of a narrow type's range.
  static constexpr int weight_exponent = fp8_float<weight> ? 7 : std::is_same_v<weight, fp16> ? 15 : 0;

  /// How far a logit may exceed the running maximum before the output is rescaled. Only bf16 has range to
  /// spare. Two crews take more of it, since among their many rows one is always about to rise.
  static constexpr float slack = !std::is_same_v<weight, bf16> ? 0.0F : TwoCrews ? 16.0F : 8.0F;
};

}  // namespace mla::detail::cdna
