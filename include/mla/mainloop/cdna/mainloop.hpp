// The main loop of gfx942 and gfx950.
//
// A workgroup has a CU to itself and keeps one tile of the cache in LDS, with later ones in flight. Both
// products are transposed, so that the query rows lie on the second operand and 16 heads fill an instruction.
// Every wave has a part in both, and the probabilities cross between the waves through LDS:
//
//   scorer         logits[tokens, rows] = tile q^T         a wave has some of the rows and tokens
//   output_strip   out^T[columns, rows] += tile^T weights  a wave has some of the columns
#pragma once

#include <type_traits>
#include <utility>

#include "mla/mainloop/cdna/direct_loader.hpp"
#include "mla/mainloop/cdna/output.hpp"
#include "mla/mainloop/cdna/scorer.hpp"
#include "mla/mainloop/cdna/staged_loader.hpp"
#include "mla/mainloop/mainloop.hpp"

namespace mla::detail {
namespace cdna {

template <target Target>
concept supported = Target == target::gfx942 || Target == target::gfx950;

/// One pass over the tokens of a piece that is not empty. The table and q are read side by side, and q is
/// converted while the first rows are on their way.
template <class Layout>
class pipeline {
  using loader = std::conditional_t<Layout::direct, direct_loader<Layout>, staged_loader<Layout>>;

 public:
  MLA_DEVICE pipeline(typename Layout::storage& shared, const decode_args<typename Layout::config>& args,
                      const piece& piece, output_strip<Layout>& output)
      : shared_(shared),
        output_(output),
        loader_(shared, args, piece),
        scorer_(shared, args, piece),
        first_(arch::uniform(piece.begin)),
        end_(arch::uniform(piece.end)) {}

  MLA_DEVICE void run() {
    loader_.start();
    scorer_.prepare();
    loader_.wait_for_first();
    arch::sync_workgroup();
    // The inner steps have no exit: with one, the compiler loses count of the loads and waits for them all.
    while (end_ - first_ > (loader::phases - 1) * Layout::tokens)
      steps(std::make_integer_sequence<int, loader::phases>{});
    last_steps(std::make_integer_sequence<int, loader::phases - 1>{});
    loader_.finish();
    scorer_.finish();
    arch::sync_workgroup();
    output_.finish(shared_);
  }

 private:
  MLA_DEVICE void step(int phase) {
    auto scores = scorer_.score(loader_.current());
    const auto values = output_.read_values(loader_.current());
    scorer_.raise_maxima(scores, first_);
    arch::sync_workgroup();  // the maxima are raised, and the tile is read

    const auto maxima = output_.read_maxima(shared_);
    scorer_.publish(scores);
    loader_.advance(phase);
    output_.rescale(maxima);
    loader_.wait();
    arch::sync_workgroup();  // the probabilities are written, and so is the next tile

    output_.accumulate(shared_, values);
    first_ += Layout::tokens;
  }

  template <int... Phase>
  MLA_DEVICE void steps(std::integer_sequence<int, Phase...> /*phases*/) {
    (step(Phase), ...);
  }

  template <int... Phase>
  MLA_DEVICE void last_steps(std::integer_sequence<int, Phase...> /*phases*/) {
    ((first_ < end_ ? step(Phase) : void()), ...);
  }

  typename Layout::storage& shared_;
  output_strip<Layout>& output_;
  loader loader_;
  scorer<Layout> scorer_;
  int first_;  // of the current tile
  int end_;
};

}  // namespace cdna

template <class Config, target Target>
  requires cdna::supported<Target>
struct tile_rows<Config, Target> {
  using choices = std::integer_sequence<int, 16, 32, 64>;
};

template <class Config, target Target, int Rows>
  requires cdna::supported<Target>
struct mainloop<Config, Target, Rows> {
  using layout = typename cdna::choose_layout<Config, Target, Rows>::type;
  using storage = typename layout::storage;

  static constexpr tile shape = layout::shape;
  static constexpr int threads = layout::threads;
  static constexpr int workgroups_per_cu = 1;

  /// Estimates, not measurements. A token takes as long as its bytes do to arrive, or in a wide tile as its
  /// products do. A piece costs three round trips to memory, about as long as a CU needs to read 72 KiB, and
  /// a partial is written once and read once.
  static constexpr int token_bytes = max(layout::row::bytes, Rows* Config::latent / 32);
  static constexpr loop_costs costs{.granule_log2 = 5,
                                    .piece = 72 * 1024 / token_bytes,
                                    .cut = 2 * Rows * Config::latent * int{sizeof(float)} / token_bytes,
                                    .least_share = max(72 * 1024 / token_bytes, shape.tokens)};

  struct state {
    storage& shared;
    cdna::output_strip<layout> output;
  };

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, Pieces& pieces, Body body) {
    state mine{shared, {}};
    for (piece current; pieces.next(current);) body(mine, current);
  }

  MLA_DEVICE static void attend(state& mine, const decode_args<Config>& args, const piece& piece) {
    mine.output = {};
    if (arch::uniform(piece.end - piece.begin) > 0) {
      cdna::pipeline<layout>(mine.shared, args, piece, mine.output).run();
    }
  }

  template <class Visit>
  MLA_DEVICE static void for_each_output(state& mine, const decode_args<Config>& args, const piece& piece,
                                         Visit visit) {
    mine.output.for_each(piece.rows, scale_or_one(args.cache.scale), visit);
  }
};

}  // namespace mla::detail
