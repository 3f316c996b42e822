// The number types that a config's values take on their way from the cache to the matrix units.
//
//   stored   in the cache
//   held     in LDS: as stored, if the chip can read that, or else expanded to bf16, with any block scales
//            that leave it exact
//   key      what meets q, and
//   weight   what meets the probabilities: as held, except that the accurate precision widens fp8 to 16 bits
#pragma once

#include <bit>
#include <type_traits>

#include "mla/core/config.hpp"
#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/cdna/convert.hpp"

namespace mla::detail::cdna {

/// A row lies in LDS as slabs of this size: what four lanes move with one instruction.
inline constexpr int slab_bytes = 64;

/// The formats that the loop reads, on both chips and in every tile.
template <class Config>
constexpr bool supports() {
  using row = row_layout<Config>;
  const auto reads = []<class T>(std::type_identity<T>, bool scaled) {
    if (element<T>::bits == 4 || element<T>::bits == 8) return true;
    // q takes the keys' type, and fp16 lacks the range of bf16.
    return half_float<T> && !scaled &&
           !(std::is_same_v<T, fp16> && std::is_same_v<typename Config::query, bf16>);
  };
  const bool rope_scaled = row::scaled_values > row::latent_width && row::scale_count > 0;
  if (!reads(std::type_identity<typename row::latent_type>{}, row::scale_count > 0)) return false;
  if (row::rope_width > 0 && !reads(std::type_identity<typename row::rope_type>{}, rope_scaled)) return false;
  switch (row::scales) {
    case scale_kind::exact:  // a load has one E8M0 scale or two of e4m3, found by a shift
      if (fp8_float<typename row::scale_type>) {
        return std::is_same_v<typename row::latent_type, fp4_e2m1x2> && row::scale_block == 16 &&
               row::latent_width == 512 && !rope_scaled;
      }
      return row::scale_count == 1 ||
             (row::scale_block >= 32 && std::has_single_bit(unsigned{row::scale_block}));
    case scale_kind::arbitrary:  // a run of keys has one scale, and so has a wave's strip of values
      return std::is_same_v<typename row::scale_type, float> &&
             (row::scale_count == 1 || (row::scale_block % 128 == 0 && !rope_scaled));
    default:
      return true;
  }
}

/// Gives its sentence once, however many tiles a config has.
template <class Config>
struct supported_row : row_layout<Config> {
  static_assert(
      supports<Config>(),
      "On CDNA a cache must hold bf16, fp16 (unless q is bf16) or elements of 4 or 8 bits, which alone may "
      "have block scales: E8M0 for each 32, 64, 128, 256 or 512 values, a float for each 128, 256 or 512 of "
      "the latent part, one of either for the whole row, or e4m3fn for each 16 of 512 E2M1 values.");
};

/// The latent or the rope part of a row: columns [FirstColumn, FirstColumn + Columns), from slab FirstSlab
/// on.
template <class Config, target Target, class Stored, int Columns, int FirstColumn, int FirstSlab,
          bool Specialized>
struct plane {
  using query = typename Config::query;
  using fp8 = arch::native_fp8<Target>;
  using stored = Stored;
  using row = row_layout<Config>;
  static constexpr target chip = Target;
  static constexpr bool specialized = Specialized;

  /// Whether its block scales go into the held values.
  static constexpr bool prescaled = row::scales == scale_kind::exact && FirstColumn < row::scaled_values;

  /// gfx942 reads e4m3fn as half its value, once -0 is cleared.
  static constexpr bool halved = std::is_same_v<Stored, fp8_e4m3fn> && Target == target::gfx942 && !prescaled;
  static constexpr bool readable_fp8 = (std::is_same_v<Stored, fp8> && !prescaled) || halved;

  /// The fast precision scales all of q for fp8, so it needs the same type in both planes.
  static constexpr bool one_type =
      row::rope_width == 0 || std::is_same_v<typename row::latent_type, typename row::rope_type>;
  static constexpr bool all_fp8 =
      Config::precision == precision::fast && readable_fp8 && one_type && row::scales == scale_kind::none;

  /// gfx950 reads e4m3fnuz as twice its value, but for the largest code. So that is expanded too.
  static constexpr bool doubled =
      std::is_same_v<Stored, fp8_e4m3fnuz> && Target == target::gfx950 && !prescaled;

  /// Widening costs gfx942 twice what it does gfx950, so with specialized waves it is done once, on the way
  /// to LDS. Not for an fp16 q, which would then need two terms.
  static constexpr bool widened_once =
      Specialized && Target == target::gfx942 && readable_fp8 && !all_fp8 && !std::is_same_v<query, fp16>;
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
  static constexpr int growth = int{8 * sizeof(held)} / element<Stored>::bits;
  static constexpr int first_slab = FirstSlab;
  static constexpr int slabs = ceil_div(held_bytes, slab_bytes);

  /// Dot products go by runs of 128 columns, the depth of the deepest instruction. Specialized waves save
  /// registers with shorter ones where they can.
  static constexpr int run_columns = Specialized && (!all_fp8 || Target != target::gfx950) ? 64 : 128;
  static constexpr int runs = ceil_div(Columns, run_columns);
  static constexpr int run_fragments = clamp(Columns, 32, run_columns) / 32;
  using run = vec<fragment<key>, run_fragments>;
};

/// Stands in for the registers of a rope part that a config does not have.
struct no_plane {};

template <class Config, target Target, bool Specialized>
struct operands {
  using config = Config;
  using row = supported_row<Config>;
  using latent = plane<Config, Target, typename row::latent_type, row::latent_width, 0, 0, Specialized>;
  using rope = plane<Config, Target, typename row::rope_type, row::rope_width, row::latent_width,
                     latent::slabs, Specialized>;
  using weight = typename latent::weight;

  /// The latent plane as it is loaded. Its codes are expanded, so LDS holds one type throughout.
  using codes = plane<Config, Target, typename row::latent_type, row::coded_width, 0, 0, Specialized>;
  using tail = plane<Config, Target, bf16, row::tail_width, row::coded_width, codes::slabs, Specialized>;

  static constexpr target chip = Target;
  static constexpr bool non_temporal = requested_tile<Config, Target>.non_temporal;
  static constexpr bool has_rope = row::rope_width > 0;
  static constexpr bool any_expanded = latent::expanded || (has_rope && rope::expanded);
  static constexpr int slabs = latent::slabs + rope::slabs;

  /// What a lane needs for one row group.
  static constexpr int query_registers = latent::query_registers + rope::query_registers;

  /// Of the probabilities: see scales.hpp.
  static constexpr int weight_copies = row::scales == scale_kind::arbitrary ? row::scale_count : 1;

  /// Probabilities are multiplied by 2^weight_exponent, to use the top of a narrow type's range.
  static constexpr int weight_exponent = fp8_float<weight> ? 7 : std::is_same_v<weight, fp16> ? 15 : 0;

  /// For rescale_threshold(). Only bf16 has range to spare. Specialized waves take more of it, since among
  /// their many rows one is always about to rise.
  static constexpr float spare_range = !std::is_same_v<weight, bf16> ? 0.0F : Specialized ? 16.0F : 8.0F;
};

}  // namespace mla::detail::cdna
