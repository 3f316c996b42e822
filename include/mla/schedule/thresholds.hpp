// The host's choice of a kernel, and every measured threshold of the scheduler. It needs no GPU compiler.
#pragma once

#include <cstdint>

#include "mla/core/math.hpp"

namespace mla::detail {

/// A config that leaves its tile's rows automatic has a kernel for each of these, on every target.
inline constexpr int tallest_kernel_rows = 64;
inline constexpr int kernel_row_choices[] = {16, 32, tallest_kernel_rows};

/// Which of them serves a call: the least that holds a request's query rows, or else the largest.
///
/// The host does not see `qo_indptr`, so it goes by the mean number of query tokens. That depends on a
/// request's neighbours, so batch invariance goes by the heads alone, and leaves the requests that this
/// kernel does not hold to the tallest.
constexpr int kernel_rows(int batch, int tokens, int heads, bool batch_invariant) {
  const std::int64_t rows = std::int64_t{batch_invariant || batch == 0 ? 1 : ceil_div(tokens, batch)} * heads;
  int result = 0;
  for (const int choice : kernel_row_choices) {
    result = choice;
    if (choice >= rows) break;
  }
  return result;
}

/// See loop_costs::headroom. A few idle CUs cost no bandwidth in any loop.
inline constexpr int least_headroom = 1;

/// A main loop's costs, in the time that it spends on one cached token.
struct loop_costs {
  int granule_log2;    // pieces begin at multiples of 2^granule_log2 tokens
  int piece;           // starting and finishing a piece
  int cut;             // writing a partial and merging it
  int least_share;     // fewer tokens than this are not worth another workgroup
  bool folds = false;  // whether it can join batch-invariant parts at a granule's end; see schedule/parts.hpp
  /// The small tile is quicker while it leaves a CU no more than so many tokens, a piece's fixed cost
  /// included. Hopper's loops have measured limits. This one is the low end of an estimate for AMD
  /// (docs/amd.md).
  int small_tokens = 192;
  /// How much quicker a CU goes while others are idle than on its share of an H100's bandwidth, in
  /// sixteenths.
  int headroom = least_headroom;
};

/// How long memory takes to deliver a row, over the time that a tile's products spend on it. From an H100,
/// which reads a byte for each CU in 44 ps, and multiplies a token by a query row in 0.5 ns but by no fewer
/// than 40. The AMD chips' published rates are in much the same ratio.
constexpr float memory_over_products(int row_bytes, int tile_rows) {
  return 0.088F * static_cast<float>(row_bytes) / static_cast<float>(max(tile_rows, 40));
}

/// A team of this many already reads the cache seldom enough for any loop.
inline constexpr int largest_team = 8;

/// Where requests differ in their rows, the kernel weighs teams of 1 to this many against the expected size.
inline constexpr int weighed_teams = 4;

/// A kernel for more rows falls back on a tile of this many while the batch is small; see loop_costs.
inline constexpr int small_tile_rows = 16;

/// What a Hopper CU keeps in flight at least. Less leaves memory idle, and more holds up the consumers.
inline constexpr int bytes_in_flight = 27 * 1024;

/// A sparse call that reads this much is taken for a prefill, whose rows are worth keeping in L2. That saves
/// a third of its time, and costs a decode of this size a few percent.
inline constexpr int least_prefill_bytes = 256 << 20;

/// An instruction that is not cached waits behind the rows in flight. So while a long loop goes through its
/// code for the first time, its producer keeps few of them in flight.
struct slow_start {
  int tiles = 0;    // the launch's first
  int batches = 1;  // in flight, of a quarter of a tile's or a section's rows
};

/// What a workgroup prefetches as it starts. L2 is not much faster than memory, which would be idle while the
/// main loop went through a run of prefetched rows. With others between them, both are at work.
inline constexpr int prefetched_bytes = 54 * 1024;
inline constexpr int widest_prefetch_stride = 3;
/// A taller tile is bound by its products, and gains nothing from that.
inline constexpr int most_prefetching_rows = 32;

/// Batch invariance cuts no part shorter than about this many tokens.
inline constexpr int least_invariant_part = 256;

/// An empty request of up to this many rows has its zeros written by one workgroup, outside the main loop.
inline constexpr int most_blank_rows = 1024;

/// With no more query tokens than this, a causal mask hides less than a tile from any row.
inline constexpr int most_unskipped_queries = 64;

}  // namespace mla::detail
