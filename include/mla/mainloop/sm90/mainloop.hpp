// Chooses the main loop for sm_90a, by the number of query rows and the cache's format.
#pragma once

#include <type_traits>
#include <utility>

#include "mla/mainloop/mainloop.hpp"
#include "mla/mainloop/sm90/mma/mainloop.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/mainloop.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/mainloop.hpp"

namespace mla::detail {

namespace sm90 {

/// Stands in where no loop reads the format, so that the sentence below is the only error.
template <class Config>
struct no_loop : mainloop<Config, target::none, 16> {
  static constexpr tile shape{.rows = 16};
};

/// The tallest loop that reads the format and has room for it. The mma loop reads all that the others do.
template <class Config, int Rows>
constexpr auto choose_loop() {
  static_assert(
      mma::reads<Config>(),
      "On sm_90a a cache must hold the query's 16-bit type or one 8-bit type with no block scales, "
      "one 8-bit type with a float scale for each token, an 8-bit latent part with a float scale for "
      "each multiple of 128 values and a bf16 rope part, MXFP4, or the rows of V4 or V4.1.");
  // Over rows that it widens, the wgmma_16bit loop is the quicker even with half of its rows empty.
  constexpr bool rounds_up = wgmma_16bit::operands<Config>::widened && Config::sm_90a_tile.rows == automatic;
  if constexpr (!mma::reads<Config>()) {
    return std::type_identity<no_loop<Config>>{};
  } else if constexpr (Rows >= (rounds_up ? 32 : 64) && wgmma_16bit::reads<Config>()) {
    return std::type_identity<wgmma_16bit::loop<Config>>{};
  } else if constexpr (Rows >= 64 && wgmma_fp8::serves<Config, 64>()) {
    return std::type_identity<wgmma_fp8::loop<Config, 64>>{};
  } else if constexpr (Rows >= 32 && wgmma_fp8::serves<Config, 32>()) {
    return std::type_identity<wgmma_fp8::loop<Config, 32>>{};
  } else if constexpr (Rows >= 32 && mma::fits<Config, 32>) {
    return std::type_identity<mma::loop<Config, 32>>{};
  } else {
    return std::type_identity<mma::loop<Config, 16>>{};
  }
}

template <class Config, int Rows>
using chosen_loop = typename decltype(choose_loop<Config, Rows>())::type;

}  // namespace sm90

template <class Config, int Rows>
struct mainloop<Config, target::sm_90a, Rows> : sm90::chosen_loop<Config, Rows> {
  using small = sm90::mma::small_loop<Config>;

 private:
  static constexpr tile requested = Config::sm_90a_tile;

  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "An sm_90a tile must have 16, 32 or 64 rows.");
  static_assert(requested.tokens == automatic || requested.tokens == sm90::tile_tokens,
                "An sm_90a tile must have 64 tokens, the height of a warpgroup's matrix product.");
  static_assert(requested.waves == automatic,
                "An sm_90a tile must have automatic waves: their roles fix the number.");
};

}  // namespace mla::detail
