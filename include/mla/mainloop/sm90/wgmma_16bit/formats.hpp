// The cache formats that the wgmma_16bit loop reads.
#pragma once

#include <type_traits>

#include "mla/mainloop/sm90/operands.hpp"

namespace mla::detail::sm90::wgmma_16bit {

/// The producer makes a bf16 cache of the rows of V4 and V4.1.
template <class Config>
using operands = sm90::operands<Config, has_scaled_values<row_layout<Config>>()>;

/// The products read both planes where they lie, and q as one term of their type. The softmax has no window.
template <class Config>
constexpr bool reads() {
  using ops = operands<Config>;
  using type = typename ops::type;
  return !Config::sliding_window && ops::scales == scale_kind::none &&
         std::is_same_v<typename ops::latent_type, type> && std::is_same_v<typename ops::rope_type, type> &&
         (std::is_same_v<typename ops::query, type> || fp8_float<typename ops::query>);
}

}  // namespace mla::detail::sm90::wgmma_16bit
