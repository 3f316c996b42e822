// The main loop for sm_90a. One warpgroup loads tiles of 64 tokens into a ring in shared memory (loader.hpp),
// and the others attend to them: with the tokens on the tall side of the products (narrow.hpp), or the rows
// (wide.hpp).
#pragma once

#include <type_traits>
#include <utility>

#include "mla/mainloop/hopper/loader.hpp"
#include "mla/mainloop/hopper/narrow.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/hopper/wide.hpp"
#include "mla/mainloop/mainloop.hpp"

namespace mla::detail {

template <class Config>
struct tile_rows<Config, target::sm_90a> {
  using choices = std::integer_sequence<int, 16, 32, 64>;
};

namespace hopper {

/// The shared memory of a tile with these rows.
template <class Config, int Rows>
struct memory_plan {
  static constexpr bool wide = Rows == wide_rows && has_wide_loop<Config>;
  using math = std::conditional_t<wide, wide_storage<Config>, narrow_storage<Config, Rows>>;
  using tile = cache_tile<Config, wide>;

  /// For the pieces and the scheduler; at 16 rows also for the reduce kernel.
  static constexpr int reserved_bytes = Rows == 16 ? 3072 : 1024;
  static constexpr int fitting_stages =
      (arch::max_shared_bytes - reserved_bytes - static_cast<int>(sizeof(math))) /
      static_cast<int>(sizeof(tile) + sizeof(tile_notes<Config>));
};

/// MXFP4, and an fp16 q over a narrow cache, leave room for fewer rows than the others.
template <class Config>
constexpr int fitting_rows(int rows) {
  if (rows >= 64 && memory_plan<Config, 64>::fitting_stages >= 2) return 64;
  return rows >= 32 && memory_plan<Config, 32>::fitting_stages >= 2 ? 32 : 16;
}

/// Registers per thread for each job. They add up to what the launch bound gives.
struct register_plan {
  int loader;
  int math;
  int scorer;
  int launch_threads;
};

constexpr register_plan plan_registers(int rows, bool wide) {
  if (wide) return {.loader = 96, .math = 160, .scorer = 96, .launch_threads = 512};
  // At 16 rows a quarter of the SM's registers stays free, so that the reduce kernel can wait beside this
  // one.
  if (rows == 16) return {.loader = 80, .math = 152, .scorer = 0, .launch_threads = 512};
  return {.loader = 72, .math = 216, .scorer = 0, .launch_threads = 384};
}

}  // namespace hopper

template <class Config, int Rows>
struct mainloop<Config, target::sm_90a, Rows> {
 private:
  static constexpr tile requested = Config::sm_90a_tile;
  static constexpr int rows = hopper::fitting_rows<Config>(Rows);
  using memory = hopper::memory_plan<Config, rows>;
  static constexpr bool wide = memory::wide;
  static constexpr int math_waves = 8;  // they come first, and the loader's last
  static constexpr int waves = wide ? 16 : 12;
  static constexpr int stages =
      requested.stages != automatic ? requested.stages : min(memory::fitting_stages, 6);
  static constexpr hopper::register_plan registers = hopper::plan_registers(rows, wide);

  static_assert(Rows == 16 || Rows == 32 || Rows == 64, "An sm_90a tile must have 16, 32 or 64 rows.");
  static_assert(requested.tokens == automatic || requested.tokens == hopper::tile_tokens,
                "An sm_90a tile must have 64 tokens, the height of a warpgroup's matrix product.");
  static_assert(
      requested.waves == automatic || requested.waves == waves,
      "An sm_90a tile must have 12 waves, or 16 where it has 64 rows over a cache without block scales.");
  static_assert(
      stages >= 2 && stages <= memory::fitting_stages,
      "An sm_90a tile must have at least two stages, and its stages must fit in 227 KiB of shared memory.");

 public:
  static constexpr tile shape{.tokens = hopper::tile_tokens, .rows = rows, .waves = waves, .stages = stages};
  static constexpr int threads = waves * arch::wave_size;
  static constexpr int launch_threads = registers.launch_threads;
  static constexpr int workgroups_per_cu = 1;
  /// A piece and a cut each cost a few microseconds, more with more rows, whatever a token's size.
  static constexpr loop_costs costs{.granule_log2 = 4,
                                    .piece = row_layout<Config>::bytes > 1000 && rows == 16 ? 96 : 160,
                                    .cut = 4 * rows,
                                    .least_share = rows == 64 ? 128 : 64};

  using storage = hopper::shared_storage<Config, typename memory::tile, typename memory::math, stages>;
  using loader = hopper::loader<Config, storage>;
  using math = std::conditional_t<wide, hopper::wide_accumulator<Config, storage>,
                                  hopper::narrow_math<Config, storage, rows>>;

  MLA_DEVICE static void prepare(storage& shared) {
    const int thread = arch::thread_index();
    if (thread < stages) {
      MLA_UNROLL
      for (int section = 0; section < memory::tile::sections; ++section)
        shared.notes[thread].filled[section].init(loader::arrivals(section));
      shared.notes[thread].drained.init(math::arrivals);
    }
    if (thread < hopper::piece_slots) {
      shared.pieces[thread].filled.init(arch::wave_size);
      shared.pieces[thread].drained.init(threads);
    }
    if (thread == 0) shared.math.prepare();
  }

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, Pieces& pieces, Body body) {
    const int wave = arch::wave_index();
    if (wave >= waves - 4) {
      arch::shrink_registers<registers.loader>();
      loader(shared).run(pieces, body);
    } else if (!wide || wave < math_waves) {
      arch::grow_registers<registers.math>();
      follow<math>(shared, pieces.first(), body);
    } else if constexpr (wide) {
      arch::shrink_registers<registers.scorer>();
      follow<hopper::wide_scorer<Config, storage>>(shared, pieces.first(), body);
    }
  }

  template <class State>
  MLA_DEVICE static void attend(State& state, const decode_args<Config>& args, const piece& piece) {
    state.attend(args, piece);
  }

  template <class State, class Visit>
  MLA_DEVICE static void for_each_output(State& state, const decode_args<Config>& /*args*/,
                                         const piece& piece, Visit visit) {
    state.for_each_output(piece, visit);
  }

 private:
  /// Goes through the pieces behind the loader.
  template <class State, class Body>
  MLA_DEVICE static void follow(storage& shared, const piece* first, Body& body) {
    State state(shared);
    hopper::piece_reader reader(shared.pieces, first);
    if (first == nullptr && !reader.advance()) return;
    MLA_NO_UNROLL
    do body(state, *reader.current());
    while (reader.advance());
  }
};

}  // namespace mla::detail
