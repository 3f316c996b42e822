// What a target's main loop must define.
//
// `mainloop<Config, Target, Rows>` attends `Rows` query rows at a time. It refuses a format that it cannot
// read, and a tile that cannot work, with a static_assert. Its constants serve the host too:
//
//   shape                   the tile, with no `automatic` left
//   threads, workgroups_per_cu
//   costs                   what the scheduler needs to know
//   small                   a loop of small_tile_rows with the same threads, to share a kernel with
//   storage                 its shared memory
//
//   prepare(storage, lane)  one wave's set-up, which reads no input. A barrier follows.
//   run(storage, pieces, body)
//                           calls body(state, piece) in each thread for each piece of a piece_source
//                           (schedule/pieces.hpp). Waves with different roles may be given different types of
//                           state, and run at their own pace.
//   attend(state, args, piece)
//                           starts afresh, and leaves the piece's attention in `state`. Only a loop whose
//                           costs say that it folds is given a piece with `fold_tokens`.
//   for_each_output(state, args, piece, visit)
//                           calls visit(row, lse)(column, vec<float, 4>) once, in some thread, for each four
//                           columns of each row below piece.rows; one visit(row, lse) may serve several.
//                           Values are normalised and scaled, and `lse` is in base 2. A row that saw no token
//                           has zeros and -inf; a piece with a corrupt entry has NaN in both.
#pragma once

#include <concepts>

#include "mla/core/config.hpp"
#include "mla/schedule/thresholds.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail {

/// What a loop's storage must leave for the scheduler.
inline constexpr int scheduler_shared_bytes = MLA_CUDA ? 1024 : 512;

template <class Config, target Target, int Rows>
struct mainloop;

/// The last two functions take a state that only run() knows, so their callers are their check.
template <class Loop>
concept main_loop = requires(typename Loop::storage& shared, int lane) {
  { Loop::shape } -> std::convertible_to<tile>;
  { Loop::threads } -> std::convertible_to<int>;
  { Loop::workgroups_per_cu } -> std::convertible_to<int>;
  { Loop::costs } -> std::convertible_to<loop_costs>;
  Loop::prepare(shared, lane);
  Loop::run(shared, lane, lane);
};

/// The host pass of a GPU compiler, and passes for other GPUs, compile empty kernels. Their launch bound of
/// one thread is how the host finds out that the program was not compiled for its device.
template <class Config, int Rows>
struct mainloop<Config, target::none, Rows> {
  static constexpr tile shape{};
  static constexpr int threads = 1;
  static constexpr int workgroups_per_cu = 1;
  static constexpr loop_costs costs{};
  struct storage {};
  using small = mainloop;

  MLA_DEVICE static void prepare(storage& /*shared*/, int /*lane*/) {}

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& /*shared*/, Pieces& /*pieces*/, Body /*body*/) {}
};

}  // namespace mla::detail
