// The main loop for sm_90a. One warpgroup loads tiles of 64 tokens into a ring in shared memory, and two
// others attend to them: to every other tile with all the query rows, or at 64 rows to every tile with half
// of them.
#pragma once

#include <utility>

#include "mla/mainloop/hopper/loader.hpp"
#include "mla/mainloop/hopper/math.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/mainloop.hpp"

namespace mla::detail {

template <class Config>
struct tile_rows<Config, target::sm_90a> {
  using choices = std::integer_sequence<int, 16, 32, 64>;
};

namespace hopper {

/// The stages that fit beside the math warps' memory. Two kilobytes stay free for the scheduler and the
/// pieces.
template <class Config, int Rows>
inline constexpr int fitting_stages =
    (arch::max_shared_bytes - 2048 - static_cast<int>(sizeof(math_storage<Config, Rows>))) /
    static_cast<int>(sizeof(cache_tile<Config>) + sizeof(tile_notes<Config>));

/// MXFP4, and an fp16 q over a narrow cache, leave room for fewer rows than the others.
template <class Config>
constexpr int fitting_rows(int rows) {
  if (rows >= 64 && fitting_stages<Config, 64> >= 2) return 64;
  return rows >= 32 && fitting_stages<Config, 32> >= 2 ? 32 : 16;
}

}  // namespace hopper

template <class Config, int Rows>
struct mainloop<Config, target::sm_90a, Rows> {
 private:
  static constexpr tile requested = Config::sm_90a_tile;
  static constexpr int waves = 12;
  static constexpr int math_waves = 8;
  static constexpr int rows = hopper::fitting_rows<Config>(Rows);
  static constexpr int fitting_stages = hopper::fitting_stages<Config, rows>;
  static constexpr int stages = requested.stages != automatic ? requested.stages : min(fitting_stages, 6);

  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "An sm_90a tile must have 16, 32 or 64 rows.");
  static_assert(requested.tokens == automatic || requested.tokens == hopper::tile_tokens,
                "An sm_90a tile must have 64 tokens, the height of a warpgroup's matrix product.");
  static_assert(requested.waves == automatic || requested.waves == waves,
                "An sm_90a tile must have 12 waves: 4 that load and 8 that compute.");
  static_assert(
      stages >= 2 && stages <= fitting_stages,
      "An sm_90a tile must have at least two stages, and its stages must fit in 227 KiB of shared memory.");

  // At 16 rows a quarter of the SM's registers stays free, so that the reduce kernel can wait beside this
  // one.
  static constexpr int loader_registers = rows == 16 ? 80 : 72;
  static constexpr int math_registers = rows == 16 ? 152 : 216;

 public:
  static constexpr tile shape{.tokens = hopper::tile_tokens, .rows = rows, .waves = waves, .stages = stages};
  static constexpr int threads = waves * arch::wave_size;
  static constexpr int launch_threads = rows == 16 ? 512 : threads;
  static constexpr int workgroups_per_cu = 1;
  static constexpr loop_costs costs{
      .granule_log2 = 4, .piece = row_layout<Config>::bytes > 1000 ? 96 : 160, .cut = 64, .least_share = 64};

  using storage = hopper::shared_storage<Config, hopper::math_storage<Config, rows>, stages>;
  using math = hopper::math_group<Config, storage, rows>;
  using loader = hopper::loader<Config, storage>;

  MLA_DEVICE static void prepare(storage& shared) {
    const int thread = arch::thread_index();
    if (thread < stages) {
      shared.notes[thread].filled.init(hopper::loader_arrivals);
      shared.notes[thread].drained.init(math::arrivals);
    }
    if (thread < hopper::piece_slots) {
      shared.pieces[thread].filled.init(1);
      shared.pieces[thread].drained.init(waves);
    }
  }

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, Pieces& pieces, Body body) {
    if (arch::wave_index() >= math_waves) {
      arch::shrink_registers<loader_registers>();
      loader(shared).run(pieces, body);
    } else {
      arch::grow_registers<math_registers>();
      math state(shared);
      hopper::ring_position<hopper::piece_slots> ring;
      MLA_NO_UNROLL
      while (const piece* current = shared.pieces[ring.slot].take(ring.lap)) {
        body(state, *current);
        shared.pieces[ring.slot].drained.arrive_as_wave();
        ring.advance();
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
  MLA_DEVICE static void for_each_output(math& state, const decode_args<Config>& /*args*/, const piece& piece,
                                         Visit visit) {
    state.for_each_output(piece, visit);
  }
};

}  // namespace mla::detail
