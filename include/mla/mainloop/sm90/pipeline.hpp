// What the mma and the wgmma_fp8 loop share: the last warpgroup loads tiles into a ring in shared memory, and
// the waves before it do the math. `Roles` describes those:
//
//   rows, waves             of the tile; the waves include the producer's four, or eight if it widens rows
//   storage                 what the consumers keep for themselves
//   reserved_bytes          shared memory to leave for the pieces, the scheduler and any other kernel
//   arrivals                at a tile's `empty`
//   producer_registers      0 if every role keeps the registers of the launch
//   costs, start            see schedule/thresholds.hpp
//   is_bound_by_products    whether more rows in flight would only hold the consumers up
//   run(shared, wave, pieces, body)  in a consumer: takes its registers and calls follow()
#pragma once

#include <type_traits>

#include "mla/mainloop/mainloop.hpp"
#include "mla/mainloop/sm90/producer.hpp"
#include "mla/mainloop/sm90/ring.hpp"
#include "mla/mainloop/sm90/widening_producer.hpp"

namespace mla::detail::sm90 {

template <class Config, class Roles>
inline constexpr int fitting_stages =
    (shared_memory_of(target::sm_90a) - Roles::reserved_bytes -
     static_cast<int>(sizeof(typename Roles::storage) +
                      (operands<Config>::widened ? sizeof(staged_rows) : 0))) /
    static_cast<int>(sizeof(cache_tile<Config>) + sizeof(stage_header<Config>));

/// Goes through the pieces that another wave posts, with a State(shared, more...).
template <class State, class Storage, class Pieces, class Body, class... More>
MLA_DEVICE void follow(Storage& shared, const Pieces& pieces, Body& body, const More&... more) {
  State state(shared, more...);
  piece_reader reader(shared.pieces, pieces.assigned.first);
  MLA_NO_UNROLL
  do body(state, reader.current());
  while (reader.advance());
}

/// The part of a main loop that each role does in its own way.
template <class Config>
struct by_role {
  template <class State>
  MLA_DEVICE static void attend(State& state, const decode_args<Config>& args, const piece& piece) {
    state.attend(args, piece);
  }

  template <class State, class Visit>
  MLA_DEVICE static void for_each_output(State& state, const decode_args<Config>& /*args*/,
                                         const piece& piece, Visit visit) {
    state.for_each_output(piece, visit);
  }
};

template <class Config, class Roles>
struct pipeline : by_role<Config> {
 private:
  static constexpr tile requested = Config::sm_90a_tile;
  static constexpr int stages =
      requested.stages != automatic ? requested.stages : min(fitting_stages<Config, Roles>, 6);

  static_assert(
      stages >= 2 && stages <= fitting_stages<Config, Roles>,
      "An sm_90a tile must have at least two stages, and its stages must fit in 227 KiB of shared memory.");

  /// Widening takes two warpgroups where the consumers leave room for them.
  static constexpr int producer_waves = Roles::waves % 8 == 0 ? 8 : 4;
  /// Consumers that only accumulate have nothing to do until the first tile is scored.
  static constexpr bool has_idle_waves = Roles::waves > 12;

 public:
  static constexpr tile shape{
      .tokens = tile_tokens, .rows = Roles::rows, .waves = Roles::waves, .stages = stages};
  static constexpr int threads = Roles::waves * arch::wave_size;
  static constexpr int workgroups_per_cu = 1;
  static constexpr loop_costs costs = Roles::costs;

  using storage = shared_storage<Config, typename Roles::storage, stages>;
  using loader =
      std::conditional_t<operands<Config>::widened, widening_producer<Config, storage, producer_waves>,
                         producer<Config, storage, Roles::start, Roles::is_bound_by_products>>;

  MLA_DEVICE static void prepare(storage& shared, int lane) {
    if (lane != 0) return;
    MLA_UNROLL
    for (auto& header : shared.headers) {
      header.full.init(loader::arrivals);
      header.empty.init(Roles::arrivals);
    }
    prepare_pieces(shared.pieces, threads);
    shared.consumers.prepare();
  }

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, const Pieces& pieces, Body body) {
    const int wave = arch::wave_index();
    if constexpr (operands<Config>::widened) {
      if (wave >= Roles::waves - producer_waves) {
        if constexpr (Roles::producer_registers != 0) arch::setmaxnreg_dec<Roles::producer_registers>();
        return loader(shared).run(pieces, body);
      }
      auto after_posting = [&, posts = 0U](auto& state, const piece& current) mutable {
        if (wave == 0) post_piece(shared.pieces, posts++, pieces);
        body(state, current);
      };
      Roles::run(shared, wave, pieces, after_posting);
    } else if (wave >= Roles::waves - producer_waves) {
      if constexpr (Roles::producer_registers != 0) arch::setmaxnreg_dec<Roles::producer_registers>();
      loader(shared).template run<!has_idle_waves>(pieces, body);
    } else {
      if (has_idle_waves && wave == 0) post_piece_apart(shared.pieces, 0, pieces);
      Roles::run(shared, wave, pieces, body);
    }
  }
};

}  // namespace mla::detail::sm90
