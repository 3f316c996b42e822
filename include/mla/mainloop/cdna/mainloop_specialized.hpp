// The loop of two wave groups, for tiles of many rows: one scores while the other accumulates the tile
// before. A SIMD has a wave of each, so its matrix unit works for one while the other is at its softmax or
// waits for LDS.
//
//                  first half: tile i can be read            second half: it is replaced
//   scoring        logits of tile i, raise the maxima        probabilities of tile i
//   accumulating   probabilities of tile i - 1 and values    most of the products of tile i - 1, which
//                  of tile i into registers                  need no LDS
//
// A barrier ends each half. The loads go to the wave group that has the registers for them: the accumulating
// one if they go straight to LDS, and otherwise the scoring one.
#pragma once

#include <type_traits>
#include <utility>

#include "mla/mainloop/cdna/direct_loader.hpp"
#include "mla/mainloop/cdna/scores.hpp"
#include "mla/mainloop/cdna/staged_loader.hpp"
#include "mla/mainloop/cdna/values.hpp"

namespace mla::detail::cdna {

/// Of the two waves of a SIMD, the one with the MFMAs that the next barrier waits for goes first.
enum class priority { filling_in, scoring, accumulating };

template <priority Level>
MLA_DEVICE void take_priority() {
  arch::hold_order();
  arch::set_priority<static_cast<int>(Level)>();
  arch::hold_order();
}

/// Stands in for the loader in the wave group that does not load.
template <class Layout>
class stage_follower {
 public:
  static constexpr int phases = 1;

  MLA_DEVICE stage_follower(typename Layout::storage& shared,
                            const decode_args<typename Layout::config>& /*args*/, const piece& /*piece*/,
                            thread_id /*id*/)
      : shared_(shared) {}

  [[nodiscard]] MLA_DEVICE const auto& current() const { return shared_.tiles[stage_]; }
  MLA_DEVICE void advance(int /*phase*/) { stage_ = Layout::stage_after(stage_); }

  MLA_DEVICE void start() const {}
  MLA_DEVICE void wait_for_first() const {}
  MLA_DEVICE void aim(int /*phase*/) const {}
  MLA_DEVICE void wait() const {}
  MLA_DEVICE void finish() const {}

 private:
  typename Layout::storage& shared_;
  int stage_ = 0;
};

/// The scoring wave group's pass over the tokens of a piece that is not empty.
template <class Layout>
MLA_DEVICE void score_piece(typename Layout::storage& shared,
                            const decode_args<typename Layout::config>& args, const piece& piece) {
  using loader_type = std::conditional_t<Layout::direct, stage_follower<Layout>,
                                         staged_loader<Layout, Layout::first_tile_apart ? 1 : 0>>;
  constexpr bool loads_first_tile = !Layout::direct && !Layout::first_tile_apart;
  const thread_id id = thread_id::find();
  const used_end<typename Layout::config> used(args, piece);
  loader_type loader(shared, args, piece, id);
  scorer<Layout> scoring(shared, args, piece, id);
  // The first barrier is passed when the results of the piece before have left the tiles' place.
  if constexpr (!loads_first_tile) arch::sync_workgroup();
  const int end = used.find(args, piece);
  if constexpr (loads_first_tile) loader.start();
  scoring.find_visible(args, piece);
  scoring.wait();
  scoring.prepare();
  if constexpr (loads_first_tile) {
    arch::sync_workgroup();
  } else {
    loader.start();
  }
  loader.wait_for_first();
  arch::sync_workgroup();

  const auto step = [&](int phase, int first) {
    auto scores = scoring.score(loader.current());
    loader.aim(phase);
    scoring.raise_maxima(scores, first);
    arch::sync_workgroup();

    take_priority<priority::scoring>();
    const auto maxima = scoring.read_maxima();
    arch::hold_order();
    loader.advance(phase);
    scoring.publish(scores, maxima);
    arch::sync_workgroup();
    arch::mark_step();
  };
  for_each_tile<Layout::tokens>(piece.begin, end, std::make_integer_sequence<int, loader_type::phases>{},
                                step);
  take_priority<priority::filling_in>();
  scoring.finish();
  arch::sync_workgroup();
}

/// The accumulating wave group's pass over the same piece.
template <class Layout>
MLA_DEVICE void accumulate_piece(typename Layout::storage& shared,
                                 const decode_args<typename Layout::config>& args, const piece& piece,
                                 output_strip<Layout>& output) {
  using loader_type = std::conditional_t<Layout::direct, direct_loader<Layout>, stage_follower<Layout>>;
  const used_end<typename Layout::config> used(args, piece);
  loader_type loader(shared, args, piece, output.id());
  int end = 0;
  if constexpr (Layout::first_tile_apart) {
    staged_loader<Layout> first(shared, args, piece, output.id());
    end = used.find(args, piece);
    first.start();
    arch::sync_workgroup();
    first.hand_over_first();
  } else {
    end = used.find(args, piece);
    arch::sync_workgroup();
  }
  loader.start();
  loader.wait_for_first();
  arch::sync_workgroup();

  // The first step has no tile before it.
  auto values = output.read_values(loader.current());
  loader.aim(0);
  arch::sync_workgroup();
  output.start_from(output.read_maxima(shared));
  loader.advance(0);
  loader.wait();
  arch::sync_workgroup();

  for (int left = end - piece.begin - Layout::tokens; left > 0; left -= Layout::tokens) {
    const auto rest = output.accumulate_early(shared, values, loader.current());
    loader.aim(0);
    arch::hold_order();
    arch::sync_workgroup();

    take_priority<priority::accumulating>();
    const auto maxima = output.read_maxima(shared);
    arch::hold_order();
    output.accumulate_late(rest, 0, Layout::strip_products - Layout::carried_products);
    loader.advance(0);
    loader.wait();
    arch::hold_order();
    arch::sync_workgroup();
    arch::mark_step();

    // These run while the scoring wave group waits for its first keys.
    arch::hold_order();
    output.accumulate_late(rest, Layout::strip_products - Layout::carried_products, Layout::strip_products);
    take_priority<priority::filling_in>();
    output.rescale(maxima);
  }
  output.accumulate(shared, values);
  loader.finish();
  arch::sync_workgroup();
  output.finish(shared);
}

}  // namespace mla::detail::cdna
