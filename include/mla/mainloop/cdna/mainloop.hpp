// The main loop of gfx942 and gfx950. Not yet written: every output is NaN.
#pragma once

#include <utility>

#include "mla/mainloop/mainloop.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail {

template <class Config, target Target>
  requires(Target == target::gfx942 || Target == target::gfx950)
struct tile_rows<Config, Target> {
  using choices = std::integer_sequence<int, 16, 32, 64>;
};

template <class Config, target Target, int Rows>
  requires(Target == target::gfx942 || Target == target::gfx950)
struct mainloop<Config, Target, Rows> {
  static constexpr tile shape{.tokens = 64, .rows = Rows, .waves = 4, .stages = 2};
  static constexpr int threads = 256;
  static constexpr int workgroups_per_cu = 1;
  static constexpr loop_costs costs{.granule_log2 = 6, .piece = 128, .cut = 128, .least_share = 128};
  struct storage {};
  struct state {};

  template <class Body>
  MLA_DEVICE static void run(storage& /*shared*/, Body body) {
    state mine;
    body(mine);
  }

  MLA_DEVICE static void attend(state& /*mine*/, const decode_args<Config>& /*args*/,
                                const piece& /*piece*/) {}

  template <class Visit>
  MLA_DEVICE static void for_each_output(state& /*mine*/, const decode_args<Config>& /*args*/,
                                         const piece& piece, Visit visit) {
    constexpr int quads = Config::latent / 4;
    for (int quad = arch::thread_index(); quad < piece.rows * quads; quad += threads) {
      visit(quad / quads, quad % quads * 4,
            vec<float, 4>{not_a_number, not_a_number, not_a_number, not_a_number}, not_a_number);
    }
  }
};

}  // namespace mla::detail
