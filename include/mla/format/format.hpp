// What a cache format must define, and what follows from it.
//
// `detail::format<F>` has:
//
//   latent_type, rope_type   the elements of the two planes. Each has a `detail::element<T>`.
//   scale_type               the elements of the block-scale plane; `to_float` reads one
//   scale_block              values per block scale: 0 where there are none, `whole_row` for one a token
//   scaled_rope              whether the block scales go on over the rope part
//   inline_scales            whether a packed row is [latent, scales, rope] rather than [latent, rope]
//   block_scale(largest)     the scale that `append` gives a block whose largest finite
//                            magnitude this is. Infinity stands for a block that holds a NaN.
//
// A format whose output takes in its rotated values also has a `value_row_of<F>`.
//
// `detail::element<T>` has:
//
//   bits                     per value
//   read(row, i)             value i of a row, as a float
//   write(row, i, values)    stores values i to i + 7, saturating and rounding to nearest even
//
// and, for types under 16 bits, which reach the matrix units as bf16:
//
//   widen(word, i)           value i of each 16-bit half of `word`, as two bf16 in the same halves
//   widened_exponent         those bf16 are exactly the values times 2^widened_exponent
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "mla/core/cache.hpp"
#include "mla/core/numbers.hpp"
#include "mla/format/scales.hpp"

namespace mla::detail {

template <class T>
struct element;

/// The scale_block of a format with one scale a token, whatever the config's widths.
inline constexpr int whole_row = max_int;

/// For rows that are a value from end to end. They have no rope plane: their config's `latent` is the whole
/// row, and its `rope` is 0.
struct value_row {
  int rotated = 0;  // the last so many values are what `append` takes as its rope part
  /// The latent plane holds those as bf16 with no scale, straight after the codes of the others. Such a row
  /// has a byte of 0 after its scales, and a packed page has all its scales after all its rows.
  bool bf16_tail = false;
};

template <class F>
inline constexpr value_row value_row_of{};

/// Whether the kernels read a cache of one format beside an extra one of the other. Where those differ, both
/// are value rows with the same tail, and a main loop widens either to bf16.
template <class F, class Extra>
inline constexpr bool joins = std::is_same_v<F, Extra>;

/// What one thread converts at a time. It starts at a multiple of eight values.
using octet = vec<float, 8>;

/// Rounds as `from_float` does, and stores with one aligned access.
template <class T>
MLA_HOST_DEVICE void store_octet(T* first, const octet& values) {
  vec<T, 8> stored;
  MLA_UNROLL
  for (int i = 0; i < 8; ++i) stored[i] = from_float<T>(values[i]);
  *reinterpret_cast<vec<T, 8>*>(first) = stored;
}

template <class T>
concept stored_element = requires(T* row, int i, octet values, std::uint32_t word) {
  { element<T>::bits } -> std::convertible_to<int>;
  { element<T>::read(row, i) } -> std::same_as<float>;
  element<T>::write(row, i, values);
  requires element<T>::bits >= 16 || requires {
    { element<T>::widened_exponent } -> std::convertible_to<int>;
    { element<T>::widen(word, i) } -> std::same_as<std::uint32_t>;
  };
};

template <class F>
concept cache_format = requires(float largest, typename format<F>::scale_type scale) {
  requires stored_element<typename format<F>::latent_type>;
  requires stored_element<typename format<F>::rope_type>;
  { to_float(scale) } -> std::same_as<float>;
  { format<F>::scale_block } -> std::convertible_to<int>;
  { format<F>::scaled_rope } -> std::convertible_to<bool>;
  { format<F>::inline_scales } -> std::convertible_to<bool>;
  { format<F>::block_scale(largest) } -> std::same_as<typename format<F>::scale_type>;
};

/// A format whose planes hold T and nothing else.
template <class T>
struct unscaled_format {
  using latent_type = T;
  using rope_type = T;
  using scale_type = float;
  static constexpr int scale_block = 0;
  static constexpr bool scaled_rope = false;
  static constexpr bool inline_scales = false;

  MLA_HOST_DEVICE static float block_scale(float /*largest*/) { return 1.0F; }
};

/// Whether a T is a byte, a half or a word, and holds a whole number of values, eight at the most.
template <class T>
inline constexpr bool packs_evenly =
    4 % sizeof(T) == 0 && element<T>::bits >= int{sizeof(T)} && int{8 * sizeof(T)} % element<T>::bits == 0;

/// The sizes of one token's row under a config.
template <class Config>
struct row_layout : format<typename Config::cache> {
  using base = format<typename Config::cache>;
  /// The planes, in values.
  static constexpr int latent_width = Config::latent;
  static constexpr int rope_width = Config::rope;
  /// What a query meets, and what the output is a mean of. The latent plane holds the latter.
  static constexpr int key_width = latent_width + rope_width;
  static constexpr int value_width = latent_width;

  /// The two parts of a token for `append` and `gather`.
  static constexpr int rotated_width = rope_width + value_row_of<typename Config::cache>.rotated;
  static constexpr int plain_width = key_width - rotated_width;

  /// The latent plane is `coded_width` values of latent_type, and then `tail_width` of bf16.
  static constexpr bool has_tail = value_row_of<typename Config::cache>.bf16_tail;
  static constexpr int tail_width = has_tail ? value_row_of<typename Config::cache>.rotated : 0;
  static constexpr int coded_width = latent_width - tail_width;

  static constexpr scale_kind scales =
      base::scale_block == 0
          ? scale_kind::none
          : scale_kind_of<typename base::scale_type, element<typename base::latent_type>::bits>;
  static constexpr int scaled_values = base::scaled_rope ? key_width : coded_width;
  static constexpr int scale_block = min<int>(base::scale_block, scaled_values);
  static constexpr int scale_count = scale_block == 0 ? 0 : scaled_values / max(scale_block, 1);

  static_assert(packs_evenly<typename base::latent_type> && packs_evenly<typename base::rope_type> &&
                    4 % sizeof(typename base::scale_type) == 0,
                "A format's types must have 1, 2 or 4 bytes, and an element must hold 1, 2, 4 or 8 values.");
  static_assert(scale_block == 0 ||
                    (scale_block > 0 && scale_block % 8 == 0 && scale_count * scale_block == scaled_values),
                "A format's scale_block must be a multiple of 8 that divides the values which have scales.");

  static constexpr int coded_bytes = coded_width * element<typename base::latent_type>::bits / 8;
  static constexpr int latent_bytes = coded_bytes + (tail_width * int{sizeof(bf16)});
  static constexpr int rope_bytes = rope_width * element<typename base::rope_type>::bits / 8;
  static constexpr int scale_bytes = scale_count * static_cast<int>(sizeof(typename base::scale_type));
  static constexpr int padded_scale_bytes = scale_bytes + (has_tail ? 1 : 0);
  static constexpr int bytes = latent_bytes + rope_bytes + scale_bytes;
  /// Where a packed row's rope part starts. Padding after the scales keeps it on a 16-byte boundary.
  static constexpr int rope_offset = latent_bytes + (base::inline_scales ? round_up(scale_bytes, 16) : 0);

  /// The bf16 values of a row of the latent plane.
  template <class T>
  MLA_HOST_DEVICE static auto* tail_of(T* row) {
    return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const bf16, bf16>*>(
        row + (coded_bytes / sizeof(T)));
  }
};

}  // namespace mla::detail
