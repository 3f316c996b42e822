// How a config's values become operands of Hopper's matrix units.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/arch/nvidia/sm90.hpp"
#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/core/config.hpp"
#include "mla/format/format.hpp"
#include "mla/format/mxfp4.hpp"

namespace mla::detail::sm90 {

inline constexpr int step = 16;  // the depth of one product

/// A product leaves a lane two neighbouring columns of every eight: `left` of the first eight of sixteen, and
/// `right` of the second. Neighbouring lanes swap pairs, so that each has four, from quad_in_sixteen() on.
MLA_DEVICE vec<float, 4> swap_to_quad(vec<float, 2> left, vec<float, 2> right, bool odd_lane) {
  vec<float, 4> quad;
  MLA_UNROLL
  for (int i = 0; i < 2; ++i) {
    const float first = left[i];
    const float second = right[i];
    const float received = arch::shuffle_xor(odd_lane ? first : second, 1);
    quad[i] = odd_lane ? received : first;
    quad[i + 2] = odd_lane ? second : received;
  }
  return quad;
}

MLA_DEVICE int quad_in_sixteen(int lane) { return (lane % 2 * 8) + (lane % 4 / 2 * 4); }

/// Of a thread's values of a product, in its upper and its lower row.
template <int Count>
MLA_DEVICE vec<float, 2> own_largest(const float (&values)[Count]) {
  vec<float, 2> largest{-infinity, -infinity};
  MLA_UNROLL
  for (int i = 0; i < Count; i += 2) {
    float& own = largest[arch::wgmma_layout::is_lower(i)];
    own = arch::fmax(own, arch::fmax(values[i], values[i + 1]));
  }
  return largest;
}

/// Joins the values of the four lanes that share a row of a product.
template <class Join>
MLA_DEVICE float across_row(float x, Join join) {
  x = join(x, arch::shuffle_xor(x, 1));
  return join(x, arch::shuffle_xor(x, 2));
}

/// The rows of V4 and V4.1: fp8 with an E8M0 for each 32 values, or for each 64 before a bf16 tail, or E2M1
/// with an e4m3 for each 16.
template <class Row>
constexpr bool has_scaled_values() {
  if (Row::scales != scale_kind::exact || Row::latent_width != 512 || Row::rope_width != 0) return false;
  if (fp8_float<typename Row::latent_type>) return Row::scale_block == (Row::has_tail ? 64 : 32);
  return std::is_same_v<typename Row::latent_type, fp4_e2m1x2> && fp8_float<typename Row::scale_type> &&
         Row::scale_block == 16 && !Row::has_tail;
}

/// How the consumers see a cache whose rows the producer widens: see widener.hpp.
template <class Config>
struct as_widened : Config {
  using cache = bf16;
};

/// Whether the mma loop's producer widens the rows, which is quicker than in both products. It leaves room
/// for only 16 query rows of one term, but is the only way to read two formats.
template <class Config>
inline constexpr bool widens_rows =
    has_two_formats<Config> ||
    (has_scaled_values<row_layout<Config>>() && !std::is_same_v<typename Config::query, fp16> &&
     !Config::sliding_window && Config::sm_90a_tile.rows != 32);

template <class Config, bool Widened = widens_rows<Config>>
struct operands : row_layout<std::conditional_t<Widened, as_widened<Config>, Config>> {
  using row = row_layout<std::conditional_t<Widened, as_widened<Config>, Config>>;
  static constexpr bool widened = Widened;
  /// A tile holds the values times 2 to this power, which keeps the factor of any scale below 2^30 finite.
  static constexpr int tile_exponent = Widened ? -24 : 0;
  using query = typename Config::query;

  /// In shared memory, where the latent plane takes whole blocks.
  static constexpr int latent_bytes = round_up(row::latent_bytes, arch::block_row_bytes);

  /// Types under 16 bits are widened to bf16, because probabilities need its range.
  using type = std::conditional_t<std::is_same_v<typename row::latent_type, fp16>, fp16, bf16>;

  /// Probabilities are multiplied by 2^weight_exponent, so that fp16 ones use the top of their range.
  static constexpr int weight_exponent = std::is_same_v<type, fp16> ? 15 : 0;

  /// The mma loop's keys. e4m3fn has conversion units, which are a fifth quicker and give fp16. That
  /// lacks the range to take in a scale.
  template <class T>
  static constexpr bool converts_keys = std::is_same_v<T, fp8_e4m3fn> && row::scales != scale_kind::exact;
  template <class T>
  using key_type = std::conditional_t<converts_keys<T>, fp16, type>;

  /// An fp16 q does not fit in bf16, but is the exact sum of two.
  template <class T>
  static constexpr int terms_for = std::is_same_v<query, fp16> && std::is_same_v<key_type<T>, bf16> ? 2 : 1;
  static constexpr int query_terms =
      max(terms_for<typename row::latent_type>, terms_for<typename row::rope_type>);

  /// Two fp8 bytes of a word as element<T>::widen gives them, in three instructions.
  MLA_DEVICE static std::uint32_t widen_bytes(std::uint32_t word, int low, int high) {
    return (arch::extend_bytes(word, low, high) << 4) & 0x87F087F0U;
  }

  /// element<T>::widen.
  template <class T>
  MLA_DEVICE static std::uint32_t widen(std::uint32_t word, int i) {
    if constexpr (fp8_float<T>) {
      return widen_bytes(word, i, i + 2);
    } else {
      return element<T>::widen(word, i);
    }
  }

  /// `Count` neighbouring values of q, as they are loaded.
  template <int Count>
  using query_words = vec<std::uint32_t, Count * sizeof(query) / 4>;

  /// Values `low` and `high` of those, as one term of an operand that will meet cache elements of type T,
  /// times 2^Exponent. A bf16 q stays bf16.
  template <class T, int Exponent, class Words>
  MLA_DEVICE static std::uint32_t query_pair(const Words& words, int low, int high, int term) {
    if constexpr (std::is_same_v<query, key_type<T>> || std::is_same_v<query, bf16>) {
      const bool as_loaded = low % 2 == 0 && high == low + 1;
      const std::uint32_t pair =
          as_loaded ? words[low / 2]
                    : arch::select_halves(words[low / 2], low % 2, words[high / 2], high % 2);
      if constexpr (Exponent == 0) return pair;
      return arch::multiply_bf16(pair, ((127 + Exponent) << 7) * 0x10001U);
    } else {
      return arch::pack<key_type<T>>(query_term<Exponent>(words, low, term),
                                     query_term<Exponent>(words, high, term));
    }
  }

 private:
  template <int Exponent, class Words>
  MLA_DEVICE static float query_term(const Words& words, int i, int term) {
    const float scale = power_of_two(Exponent);
    if constexpr (fp8_float<query>) {
      const auto widened = bit_cast<float>(widen<query>(words[i / 4] << (24 - (i % 4 * 8)), 1) & 0xFFFF0000U);
      return widened * power_of_two(-element<query>::widened_exponent) * scale;
    } else {
      const float x = arch::widen(fp16{static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16))}) * scale;
      const auto high = bit_cast<float>(bit_cast<std::uint32_t>(x) & 0xFFFF0000U);
      return term == 0 ? high : x - high;
    }
  }
};

}  // namespace mla::detail::sm90
