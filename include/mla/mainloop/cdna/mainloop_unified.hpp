// The loop of one wave group, for tiles of few rows: each wave scores and then accumulates. Memory sets its
// pace.
#pragma once

#include <type_traits>
#include <utility>

#include "mla/mainloop/cdna/direct_loader.hpp"
#include "mla/mainloop/cdna/scores.hpp"
#include "mla/mainloop/cdna/staged_loader.hpp"
#include "mla/mainloop/cdna/values.hpp"

namespace mla::detail::cdna {

/// One pass over the tokens of a piece that is not empty. The table and q are read side by side, and q is
/// converted while the first rows are on their way.
template <class Layout>
MLA_DEVICE void score_and_accumulate(typename Layout::storage& shared,
                                     const decode_args<typename Layout::config>& args, const piece& piece,
                                     output_strip<Layout>& output) {
  using loader_type = std::conditional_t<Layout::direct, direct_loader<Layout>, staged_loader<Layout>>;
  const used_end<typename Layout::config> used(args, piece);
  loader_type loader(shared, args, piece, output.id());
  scorer<Layout> scoring(shared, args, piece, output.id());
  // A shard's mask takes a load, which must not queue behind the rows.
  const bool is_shard = mask_of<typename Layout::config>::can_hide && args.shard.ranks != 1;
  if (is_shard) {
    arch::rare_path<rare::shard>();
    scoring.find_visible(args, piece);
  }
  const int end = used.find(args, piece);
  if constexpr (Layout::direct) {
    // The compiler does not count the copies, so after them its wait for q would be for every stage.
    scoring.wait();
    arch::sync_workgroup();  // the results of the piece before have left the tiles' place
    loader.start();
    scoring.prepare();
  } else {
    loader.start();
    scoring.wait();
    scoring.prepare();
    arch::sync_workgroup();  // the same
  }
  if (!is_shard) scoring.find_visible(args, piece);
  loader.wait_for_first();
  arch::sync_workgroup();

  const auto step = [&](int phase, int first) {
    auto scores = scoring.score(loader.current());
    const auto values = output.read_values(loader.current());
    scoring.raise_maxima(scores, first);
    loader.aim(phase);
    arch::sync_workgroup();  // the maxima are raised, and the tile is read

    const auto maxima = output.read_maxima(shared);
    const auto own_maxima = scoring.read_maxima();
    loader.advance(phase);
    scoring.publish(scores, own_maxima);
    output.rescale(maxima);
    loader.wait();
    arch::sync_workgroup();  // the probabilities are written, and so is the next tile

    output.accumulate(shared, values);
  };
  for_each_tile<Layout::tokens>(arch::uniform(piece.begin), end,
                                std::make_integer_sequence<int, loader_type::phases>{}, step);
  loader.finish();
  scoring.finish();
  arch::sync_workgroup();
  output.finish(shared);
}

}  // namespace mla::detail::cdna
