// Picks the main loop for a config and a target.
#pragma once

#include <type_traits>

#include "mla/format/formats.hpp"
#include "mla/mainloop/mainloop.hpp"

#if MLA_HIP
#include "mla/mainloop/cdna/mainloop.hpp"
#else
#include "mla/mainloop/sm90/mainloop.hpp"
#endif

namespace mla::detail {

/// The rows that a config fixes for a target, or else `Rows`, or else those that hold one query token.
template <class Config, target Target, int Rows>
constexpr int tile_rows_of() {
  if (requested_tile<Config, Target>.rows != automatic) return requested_tile<Config, Target>.rows;
  return Rows != automatic ? Rows : kernel_rows(1, 1, Config::heads == dynamic ? 1 : Config::heads, false);
}

template <class Config, target Target, int Rows>
using select_mainloop = mainloop<Config, Target, tile_rows_of<Config, Target, Rows>()>;

/// The loops of one kernel. Unless the config fixes its tile, it falls back on the main loop's `small` one
/// for a small batch.
template <class Config, target Target, int Rows>
struct kernel_loops {
  using config = Config;
  static constexpr tile requested = requested_tile<Config, Target>;
  using main = select_mainloop<Config, Target, Rows>;
  static constexpr bool has_small = is_automatic(requested) && main::shape.rows > small_tile_rows;
  using small = std::conditional_t<has_small, typename main::small, main>;
  static_assert(main_loop<main> && main_loop<small>);
  static_assert(small::threads == main::threads && small::costs.granule_log2 == main::costs.granule_log2);
};

}  // namespace mla::detail
