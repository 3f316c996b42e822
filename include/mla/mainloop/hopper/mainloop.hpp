// The main loop for sm_90a. One warpgroup loads tiles of 64 tokens into a ring in shared memory, and one or
// two others each attend their own query rows to every tile.
#pragma once

#include <utility>

#include "mla/mainloop/hopper/layout.hpp"
#include "mla/mainloop/hopper/loader.hpp"
#include "mla/mainloop/hopper/math.hpp"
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
  static_assert(requested.tokens == automatic || requested.tokens == hopper::tile_tokens,
                "An sm_90a tile must have 64 tokens, the height of a warpgroup's matrix product.");

  static constexpr int waves = requested.waves != automatic ? requested.waves : Rows <= 32 ? 8 : 12;
  static_assert(
      (waves == 8 && Rows <= 32) || (waves == 12 && Rows >= 32),
      "An sm_90a tile must have 4 waves that load and 4 more for each 16 or 32 rows: 8 or 12 in all.");
  static constexpr int groups = waves == 8 ? 1 : 2;
  static constexpr int group_rows = clamp(Rows / groups, 16, 32);

  // Two kilobytes stay free for the scheduler and the pieces.
  static constexpr int stage_bytes = sizeof(hopper::cache_tile<Config>) + sizeof(hopper::tile_notes<Config>);
  static constexpr int group_bytes =
      sizeof(hopper::group_operands<Config, group_rows>) + sizeof(hopper::group_exchange<Config, group_rows>);
  static constexpr int fitting_stages =
      (arch::max_shared_bytes - 2048 - (groups * group_bytes)) / stage_bytes;
  static constexpr int stages =
      requested.stages != automatic ? requested.stages : clamp(fitting_stages, 1, 6);
  static_assert(
      stages >= 1 && stages <= fitting_stages,
      "An sm_90a tile must have at least one stage, and its stages must fit in 227 KiB of shared memory.");

 public:
  static constexpr tile shape{.tokens = hopper::tile_tokens, .rows = Rows, .waves = waves, .stages = stages};
  static constexpr int threads = waves * arch::wave_size;
  // A narrow tile takes half of the SM's registers, which lets the reduce kernel wait beside it.
  static constexpr int workgroups_per_cu = Rows == 16 ? 2 : 1;
  static constexpr int grid_per_cu = 1;
  static constexpr loop_costs costs{.granule_log2 = 4, .piece = 48, .cut = 64, .least_share = MLA_X_LEAST};

  using storage = hopper::shared_storage<Config, groups, group_rows, stages>;
  using loader = hopper::loader<Config, storage, stages>;
  using math_group = hopper::math_group<Config, storage, stages, group_rows>;

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, Pieces& pieces, Body body) {
    const int thread = arch::thread_index();
    if (thread < stages) {
      shared.notes[thread].filled.init(loader::arrivals);
      shared.notes[thread].drained.init(groups * math_group::arrivals);
    }
    if (thread < hopper::piece_slots) {
      shared.pieces[thread].filled.init(1);
      shared.pieces[thread].drained.init(groups * math_group::arrivals);
    }
    arch::sync_workgroup();

    const int warpgroup = arch::uniform(thread / arch::warpgroup_size);
    hopper::ring_position<hopper::piece_slots> ring;
    if (warpgroup == groups) {
      if constexpr (Rows != 32 || groups == 2) arch::shrink_registers<groups == 1 ? 80 : 72>();
      loader state(shared);
      MLA_NO_UNROLL
      for (piece current;; ring.advance()) {
        if (!pieces.next(current)) current.rows = 0;
        if (thread % arch::warpgroup_size == 0) {
          hopper::piece_slot& slot = shared.pieces[ring.stage];
          slot.drained.wait(ring.lap ^ 1);
          slot.piece = current;
          slot.filled.arrive();
        }
        if (current.rows == 0) break;
        body(state, current);
      }
      arch::wait_for_copies();
    } else {
      if constexpr (Rows != 32 || groups == 2) arch::grow_registers<groups == 1 ? 176 : 216>();
      math_group state(shared, groups == 1 ? 0 : warpgroup);
      MLA_NO_UNROLL
      for (;; ring.advance()) {
        hopper::piece_slot& slot = shared.pieces[ring.stage];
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

  MLA_DEVICE static void attend(math_group& state, const decode_args<Config>& args, const piece& piece) {
    state.attend(args, piece);
  }

  template <class Visit>
  MLA_DEVICE static void for_each_output(loader& /*state*/, const decode_args<Config>& /*args*/,
                                         const piece& /*piece*/, Visit /*visit*/) {}

  template <class Visit>
  MLA_DEVICE static void for_each_output(math_group& state, const decode_args<Config>& /*args*/,
                                         const piece& piece, Visit visit) {
    state.for_each_output(piece, visit);
  }
};

}  // namespace mla::detail
