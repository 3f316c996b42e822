// The cache formats that the mma loop reads.
#pragma once

#include <type_traits>

#include "mla/format/mxfp4.hpp"
#include "mla/mainloop/sm90/operands.hpp"

namespace mla::detail::sm90::mma {

/// In this range, every factor that `exponents` (scales.hpp) leads to is a normal float.
template <class T>
concept widens_from_byte =
    element<T>::bits == 8 && element<T>::widened_exponent >= -126 && element<T>::widened_exponent <= 0;

template <class Config>
constexpr bool is_scaled_value_row() {
  return has_scaled_values<operands<Config>>();
}

template <class Config>
constexpr bool reads() {
  using ops = operands<Config>;
  using latent = typename ops::latent_type;
  // Both planes add to one sum, so with no scale between them they must have the same unit.
  constexpr bool one_type = std::is_same_v<latent, typename ops::rope_type>;
  constexpr bool bytes = widens_from_byte<latent>;

  if constexpr (is_scaled_value_row<Config>() || ops::has_tail) {
    return is_scaled_value_row<Config>();
  } else if constexpr (ops::scales == scale_kind::none) {
    constexpr bool meets_query =
        fp8_float<typename ops::query> || std::is_same_v<typename ops::query, latent>;
    return one_type && (bytes || (half_float<latent> && meets_query));
  } else if constexpr (ops::scales == scale_kind::exact) {
    return one_type && std::is_same_v<latent, fp4_e2m1x2> && std::is_same_v<typename ops::scale_type, e8m0> &&
           ops::scale_block == 32 && ops::scaled_rope;
  } else {
    // A warp's slice of the row, which is at most 128 latent values, must lie within one block.
    constexpr bool by_token = ops::scaled_rope && one_type && ops::scale_count == 1;
    constexpr bool by_block =
        !ops::scaled_rope && std::is_same_v<typename ops::rope_type, bf16> && ops::scale_block % 128 == 0;
    constexpr bool covered = ops::scale_count * ops::scale_block >= ops::scaled_values;
    return bytes && std::is_same_v<typename ops::scale_type, float> && covered && (by_token || by_block);
  }
}

}  // namespace mla::detail::sm90::mma
