// What the host decides about a call, from sizes alone: the launch, and the layout of the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/core/args.hpp"
#include "mla/schedule/thresholds.hpp"

namespace mla {
namespace detail {

/// How query rows are given to workgroups, and what that costs.
///
/// Workgroups form teams. A team takes a range of the batch's cached tokens, and each of its members takes
/// one tile of query rows, so that the members' reads of the cache meet in L2. A request with more rows than
/// a team holds takes several passes.
struct tiling {
  int tile_rows = 0;
  int team_size = 1;
  int teams = 0;
  int piece_cost = 0;  // these three are loop_costs in granules
  int cut_cost = 0;
  int least_range = 0;
  int headroom = least_headroom;  // as in loop_costs
  bool folds = false;             // whether a cell is a run of parts

  bool operator==(const tiling&) const = default;
};

/// The requests that a launch attends to, by their query rows.
struct served_rows {
  int least = 1;
  int most = max_int;

  [[nodiscard]] MLA_HOST_DEVICE bool holds(int rows) const { return rows >= least && rows <= most; }
  bool operator==(const served_rows&) const = default;
};

struct schedule_plan {
  int workgroups = 0;
  int granule_log2 = 0;
  served_rows served;

  // The host knows only the mean number of query tokens. The kernel checks these against the real ones.
  int expected_rows = 0;  // of a request, in whole small tiles
  int expected_tiles = 0;
  tiling expected;
  bool is_one_pass = false;  // whether a team then holds a request's rows, with none of its members idle

  // For a granule of a pass: with the expected teams, and with teams of 1, 2 and so on.
  float expected_time = 0;
  float team_times[weighed_teams] = {};

  // The aligned layout, if every request were on the line: teams to a request, and requests to a team.
  int guessed_parts = 1;
  int guessed_requests = 1;

  tiling small;          // see suits_small_tile()
  int small_length = 0;  // 0 if there is no small tile

  int max_parts = 0;  // of a request that is cut by its own length; 0 if ranges may cut anywhere
  bool batch_invariant = false;
  bool may_fold = false;

  // The workspace; see schedule/workspace.hpp.
  int lists = 0;
  std::int64_t partial_rows = 0;
  std::uint32_t first_slot = 0;
  std::size_t first_lse = 0;

  bool operator==(const schedule_plan&) const = default;
};

/// The merge is quickest over a power of two, which is worth a few idle CUs.
MLA_HOST_DEVICE int quickest_parts(int most) {
  const auto round = static_cast<int>(bit_cast<float>(bit_cast<int>(static_cast<float>(most)) & ~0x7FFFFF));
  return most - round <= round >> 4 ? round : most;
}

/// What the scheduler needs to know of a kernel.
struct kernel_traits {
  int tile_rows;
  loop_costs costs;
  loop_costs small_costs;
  int small_tokens;           // as in `costs`, but 0 if it has no small tile
  float memory_ratio;         // see memory_over_products()
  int workgroups;             // that are resident at once
  int most_parts;             // that the merge can join
  bool has_headroom = false;  // whether the device leaves the loop that of its `costs`
};

/// What a granule of a pass adds to the time of a call: that of its products, or of its bytes.
constexpr float team_time(const kernel_traits& kernel, int workgroups, int team_size) {
  const int teams = workgroups / team_size;
  if (teams == 0) return infinity;
  return max(1.0F / static_cast<float>(teams), kernel.memory_ratio / static_cast<float>(workgroups));
}

/// The quickest for requests that all have so many tiles. Of equals the largest, which reads the least.
constexpr int best_team_size(const kernel_traits& kernel, int workgroups, int tiles) {
  const auto time = [&](int size) {
    return static_cast<float>(ceil_div(tiles, size)) * team_time(kernel, workgroups, size);
  };
  int best = 1;
  for (int size = 2; size <= min(largest_team, tiles); ++size) {
    if (time(size) <= time(best) * 1.02F) best = size;
  }
  return best;
}

constexpr tiling tiling_for(const schedule_plan& plan, int tile_rows, loop_costs costs, int team_size) {
  const int granule = 1 << plan.granule_log2;
  return {.tile_rows = tile_rows,
          .team_size = team_size,
          .teams = plan.workgroups / team_size,
          .piece_cost = max(ceil_div(costs.piece, granule), 1),
          .cut_cost = ceil_div(costs.cut, granule),
          .least_range = ceil_div(costs.least_share, granule)};
}

/// Fills in the tilings for requests of `rows`.
constexpr void plan_tiles(schedule_plan& plan, const kernel_traits& kernel, int rows) {
  plan.expected_rows = round_up(rows, small_tile_rows);
  plan.expected_tiles = ceil_div(rows, kernel.tile_rows);
  const int team_size = best_team_size(kernel, plan.workgroups, plan.expected_tiles);
  plan.expected = tiling_for(plan, kernel.tile_rows, kernel.costs, team_size);
  // The members of a team share their rows, so memory does not hold them back.
  if (kernel.has_headroom && team_size == 1) plan.expected.headroom = kernel.costs.headroom;
  plan.is_one_pass = team_size == plan.expected_tiles;
  plan.expected_time = team_time(kernel, plan.workgroups, team_size);
  for (int i = 0; i < weighed_teams; ++i) plan.team_times[i] = team_time(kernel, plan.workgroups, i + 1);

  // A small team holds the rows of a pass. Which tile a request meets must not depend on its neighbours.
  const int small_team = min(plan.expected_rows, team_size * kernel.tile_rows) / small_tile_rows;
  if (plan.batch_invariant || small_team == 0 || small_team > plan.workgroups) return;
  plan.small = tiling_for(plan, small_tile_rows, kernel.small_costs, small_team);
  plan.small_length = (kernel.small_tokens * plan.small.teams) >> plan.granule_log2;
}

template <class Config>
schedule_plan plan_schedule(const decode_args<Config>& args, const kernel_traits& kernel,
                            served_rows served) {
  const std::int64_t output_rows = std::int64_t{args.tokens} * args.heads;
  schedule_plan plan;
  plan.workgroups = min(kernel.workgroups, kernel.most_parts);
  plan.may_fold = args.batch_invariant && kernel.costs.folds;
  plan.granule_log2 = kernel.costs.granule_log2;
  plan.served = served;
  plan.max_parts = min(own_parts_limit(args), kernel.most_parts);
  plan.batch_invariant = args.batch_invariant;
  const int mean_rows = ceil_div(args.tokens, max(args.batch, 1)) * args.heads;
  plan_tiles(plan, kernel, min(mean_rows, served.most));
  plan.expected.folds = plan.may_fold && args.batch >= plan.expected.teams / 4;
  plan.guessed_parts = quickest_parts(max(plan.expected.teams / max(args.batch, 1), 1));
  plan.guessed_requests = ceil_div(max(args.batch, 1), plan.expected.teams);

  if (plan.max_parts == 0) {
    // Only a range's first and last piece can be cut.
    plan.partial_rows = std::int64_t{2} * plan.workgroups * kernel.tile_rows;
  } else {
    plan.partial_rows = plan.max_parts == 1 ? 0 : max(plan.max_parts, args.splits) * output_rows;
  }
  plan.lists = plan.max_parts == 1 ? 0 : plan.workgroups;
  return plan;
}

}  // namespace detail

/// How to launch a kernel made of the block/ functions. It depends on the sizes and options in the arguments,
/// never on lengths, and goes to the kernel by value.
struct decode_plan {
  int workgroups = 0;
  int threads = 0;
  int shared_bytes = 0;  ///< of dynamic shared memory
  std::size_t workspace_bytes = 0;
  int reduce_workgroups = 0;  ///< 0 if no request can be cut; otherwise `reduce` must follow

  detail::schedule_plan schedule;  ///< private

  bool operator==(const decode_plan&) const = default;
};

}  // namespace mla
