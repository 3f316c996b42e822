// The main loop for sm_90a. One warpgroup loads tiles of 64 tokens into a ring in shared memory, and one or
// two others each attend their own query rows to every tile.
#pragma once

#include <utility>

#include "mla/mainloop/hopper/loader.hpp"
#include "mla/mainloop/hopper/narrow.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/hopper/wide.hpp"
#include "mla/mainloop/mainloop.hpp"

#ifndef MLA_X_LEAST
#define MLA_X_LEAST 64
#endif

namespace mla::detail {

template <class Config>
struct tile_rows<Config, target::sm_90a> {
  using choices = std::integer_sequence<int, 16, 32, 64>;
};

template <class Config, int Rows>
struct mainloop<Config, target::sm_90a, Rows> {
 private:
  static constexpr tile requested = Config::sm_90a_tile;
  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "An sm_90a tile must have 16, 32 or 64 rows.");
  static constexpr bool narrow = Rows == 16;
  static constexpr int tokens = requested.tokens != automatic ? requested.tokens : narrow ? 16 : 64;
  static_assert(narrow ? tokens == 16 || tokens == 32 : tokens == 64,
                "An sm_90a tile must step by 16 or 32 tokens if it has 16 rows, and by 64 if it has more.");
  static constexpr int waves = 12;
  static_assert(requested.waves == automatic || requested.waves == waves,
                "An sm_90a tile must have 12 waves: 4 that load and 8 that compute.");
  static constexpr int math_waves = 8;

  static constexpr int step_slices = clamp(tokens / hopper::slice_tokens, 1, 2);
  static constexpr int group_rows = Rows == 64 ? 32 : 16;
  using math_storage = std::conditional_t<narrow, hopper::narrow_storage<Config, step_slices>,
                                          hopper::wide_storage<Config, group_rows>>;

  // Two kilobytes stay free for the scheduler and the pieces.
  static constexpr int stage_bytes = sizeof(hopper::cache_tile<Config>) + sizeof(hopper::tile_notes<Config>);
  static constexpr int fitting_stages =
      (arch::max_shared_bytes - 2048 - static_cast<int>(sizeof(math_storage))) / stage_bytes;
  static constexpr int stages =
      requested.stages != automatic ? requested.stages : clamp(fitting_stages, 1, 6);
  static_assert(
      stages >= 1 && stages <= fitting_stages,
      "An sm_90a tile must have at least one stage, and its stages must fit in 227 KiB of shared memory.");

  static constexpr bool lean = narrow && step_slices == 1 && hopper::operands<Config>::query_terms == 1;

 public:
  static constexpr tile shape{.tokens = tokens, .rows = Rows, .waves = waves, .stages = stages};
  static constexpr int threads = waves * arch::wave_size;
  static constexpr int launch_threads = lean ? 512 : threads;
  static constexpr int workgroups_per_cu = 1;
  static constexpr loop_costs costs{.granule_log2 = 4, .piece = 48, .cut = 64, .least_share = MLA_X_LEAST};

  using storage = hopper::shared_storage<Config, math_storage, stages>;
  using loader = hopper::loader<Config, storage>;
  using math = std::conditional_t<narrow, hopper::narrow_math<Config, storage, step_slices>,
                                  hopper::wide_math<Config, storage, group_rows>>;

  MLA_DEVICE static void prepare(storage& shared) {
    const int thread = arch::thread_index();
    if (thread < stages * hopper::tile_slices) {
      auto& notes = shared.notes[thread / hopper::tile_slices];
      notes.filled[thread % hopper::tile_slices].init(loader::arrivals);
      notes.drained[thread % hopper::tile_slices].init(math::arrivals);
    }
    if (thread < hopper::piece_slots) {
      shared.pieces[thread].filled.init(1);
      shared.pieces[thread].drained.init(waves);
    }
  }

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, Pieces& pieces, Body body) {
    const int thread = arch::thread_index();
    hopper::ring_position<hopper::piece_slots> ring;
    if (arch::wave_index() >= math_waves) {
      arch::shrink_registers<lean ? 64 : 72>();
      loader state(shared);
      MLA_NO_UNROLL
      for (;; ring.advance()) {
        hopper::piece_slot& slot = shared.pieces[ring.slot];
        if (arch::wave_index() == math_waves) {
          piece next;
          if (!pieces.next(next)) next.rows = 0;
          slot.drained.wait(ring.lap ^ 1);
          if (thread % arch::wave_size == 0) slot.piece = next;
          slot.filled.arrive_as_wave();
        }
        slot.filled.wait(ring.lap);
        if (arch::uniform(slot.piece.rows) == 0) break;
        body(state, slot.piece);
        slot.drained.arrive_as_wave();
      }
      arch::wait_for_copies();
    } else {
      arch::grow_registers<lean ? 160 : 216>();
      math state(shared);
      MLA_NO_UNROLL
      for (;; ring.advance()) {
        hopper::piece_slot& slot = shared.pieces[ring.slot];
        slot.filled.wait(ring.lap);
        if (arch::uniform(slot.piece.rows) == 0) break;
        body(state, slot.piece);
        slot.drained.arrive_as_wave();
      }
    }
  }

  MLA_DEVICE static void attend(loader& state, const decode_args<Config>& args, const piece& piece) {
    state.load(args, piece);
  }

  MLA_DEVICE static void attend(math& state, const decode_args<Config>& args, const piece& piece) {
    state.attend(args, piece);
  }

  template <class Visit>
  MLA_DEVICE static void for_each_output(loader& /*state*/, const decode_args<Config>& /*args*/,
                                         const piece& /*piece*/, Visit /*visit*/) {}

  template <class Visit>
  MLA_DEVICE static void for_each_output(math& state, const decode_args<Config>& args, const piece& piece,
                                         Visit visit) {
    state.for_each_output(args, piece, visit);
  }
};

}  // namespace mla::detail
