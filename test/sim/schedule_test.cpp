// The work that the scheduler deals out to a whole card, for batches as engines make them. The busiest
// workgroup decides the time of a call, so these tests need no clock.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "deal.hpp"
#include "mla/mla.hpp"

namespace mla::sim {
namespace {

struct dense : default_config {
  using cache = fp8_e4m3fn;
  using paging = block_table;
};

struct sparse : dense {
  using paging = top_k;
};

using ints = std::vector<std::int32_t>;
using pieces = std::vector<dealt_piece>;

struct batch {
  ints lengths;
  ints queries{};  // one each, if empty
  int heads = 16;
  int table_width = 2560;
  bool causal = true;
  bool batch_invariant = false;
  std::optional<detail::loop_costs> loop{};  // the chip's own, if empty
};

constexpr detail::loop_costs folding_loop{
    .granule_log2 = 6, .piece = 128, .cut = 64, .least_share = 64, .folds = true};

template <class Config>
pieces deal_to_card(const decode_args<Config>& args) {
  const int own_units = std::exchange(settings().compute_units, 132);
  pieces dealt;
  const auto deal_with = [&](detail::kernel_choice chosen) {
    constexpr detail::target chip = detail::arch::compiled_target;
    const status planned =
        detail::with_kernel<chip, Config>(chosen, [&](auto rows, detail::served_rows served) {
          constexpr int tile_rows = decltype(rows)::value;
          std::ranges::copy(
              deal<tile_rows>(args, detail::plan_decode<chip, tile_rows>(args, {chip, 132}, served)),
              std::back_inserter(dealt));
          return status{};
        });
    EXPECT_TRUE(planned.ok());
  };
  const detail::kernel_choice last = detail::last_kernel(args);
  if (const auto first = detail::kernel_before(last)) deal_with(*first);
  deal_with(last);
  settings().compute_units = own_units;
  return dealt;
}

/// In place of the chip's own loop, one of 16 rows.
pieces deal_to_loop(const decode_args<dense>& args, const detail::loop_costs& costs) {
  constexpr detail::target chip = detail::arch::compiled_target;
  const int own_units = std::exchange(settings().compute_units, 132);
  decode_plan plan = detail::plan_decode<chip, 16>(args, {chip, 132});
  plan.workgroups = 132;
  plan.schedule = detail::plan_schedule(args, {16, costs, costs, 0, 1.0F, plan.workgroups, 256, true}, {});
  const pieces dealt = deal<16>(args, plan);
  settings().compute_units = own_units;
  return dealt;
}

pieces deal_dense(batch given) {
  given.queries.resize(given.lengths.size(), 1);
  ints offsets(given.queries.size() + 1);
  std::inclusive_scan(given.queries.begin(), given.queries.end(), offsets.begin() + 1);
  const ints table(given.table_width);  // all requests have the same pages
  decode_args<dense> args;
  args.batch = static_cast<int>(given.lengths.size());
  args.tokens = offsets.back();
  args.heads = given.heads;
  args.qo_indptr = offsets.data();
  args.cache.pages = 1;
  args.cache.page_size = 64;
  args.pages = {table.data(), given.table_width, 0, given.lengths.data()};
  args.causal = given.causal;
  args.batch_invariant = given.batch_invariant;
  return given.loop ? deal_to_loop(args, *given.loop) : deal_to_card(args);
}

/// In tokens, with a piece's fixed cost counted as 64.
double busiest(const pieces& dealt) {
  std::map<int, int> work;
  int most = 0;
  for (const auto& [workgroup, piece] : dealt)
    most = std::max(most, work[workgroup] += 64 + piece.end - piece.begin);
  return most;
}

/// Query rows times cached tokens.
std::int64_t scores(const pieces& dealt) {
  std::int64_t sum = 0;
  for (const dealt_piece& each : dealt)
    sum += std::int64_t{each.piece.rows} * (each.piece.end - each.piece.begin);
  return sum;
}

/// Who has which rows and tokens, whatever the requests' numbers.
std::vector<std::tuple<int, int, int, int, int>> outline(const pieces& dealt) {
  std::vector<std::tuple<int, int, int, int, int>> all;
  for (const auto& [workgroup, piece] : dealt)
    all.emplace_back(workgroup, piece.first_row, piece.rows, piece.begin, piece.end);
  std::ranges::sort(all);
  return all;
}

TEST(Deal, RequestsWithoutQueryTokensChangeNothing) {
  const pieces alone = deal_dense({.lengths = {1000, 3000, 70}});
  EXPECT_EQ(scores(alone), 16 * 4070);
  for (const int size : {256, 1024}) {
    for (const int spacing : {1, 100}) {
      batch padded{.lengths = ints(size, 500), .queries = ints(size, 0)};
      for (int i = 0; const int length : {1000, 3000, 70}) {
        padded.lengths[i] = length;
        padded.queries[std::exchange(i, i + spacing)] = 1;
      }
      EXPECT_EQ(outline(deal_dense(padded)), outline(alone)) << size << " requests, " << spacing << " apart";
    }
  }
}

TEST(Deal, HeadroomLeavesCusIdleRatherThanCutRequests) {
  const auto is_cut = [](const ints& lengths, int headroom) {
    const detail::loop_costs costs{
        .granule_log2 = 6, .piece = 128, .cut = 64, .least_share = 64, .headroom = headroom};
    const pieces dealt = deal_dense({.lengths = lengths, .loop = costs});
    EXPECT_EQ(scores(dealt), 16 * std::reduce(lengths.begin(), lengths.end()));
    return dealt.size() > lengths.size();
  };
  EXPECT_TRUE(is_cut(ints(96, 2048), detail::least_headroom));
  EXPECT_FALSE(is_cut(ints(96, 2048), 6));
  EXPECT_TRUE(is_cut(ints(72, 2048), 6));
  ints uneven(96, 2048);
  uneven[5] = 3000;
  EXPECT_TRUE(is_cut(uneven, 6));
}

TEST(Deal, EmptyRequestsChangeNothing) {
  batch padded{.lengths = ints(3, 1000), .heads = 128};
  const pieces alone = deal_dense(padded);
  EXPECT_EQ(scores(alone), 128 * 3000);
  padded.lengths.resize(256, 0);
  EXPECT_EQ(outline(deal_dense(padded)), outline(alone));
}

TEST(Deal, OneMoreQueryTokenCostsItsOwnRows) {
  for (const int heads : {64, 128}) {
    batch even{.lengths = ints(64, 8192), .queries = ints(64, 1), .heads = heads};
    const double before = busiest(deal_dense(even));
    even.queries[7] = 2;
    const pieces after = deal_dense(even);
    EXPECT_EQ(scores(after), 65 * 8192 * heads);
    EXPECT_LE(busiest(after), 1.05 * before) << heads << " heads";
  }
}

TEST(Deal, DraftsCostInProportionToTheirRows) {
  batch drafts{.lengths = ints(64, 8192), .queries = ints(64, 4), .heads = 128};
  const double all_of_four = busiest(deal_dense(drafts));
  for (int i = 0; i < 64; ++i) drafts.queries[i] = 1 + (i % 4);
  EXPECT_LE(busiest(deal_dense(drafts)), 0.66 * all_of_four);  // they have 0.625 of the rows
}

TEST(Deal, TilesNeedNotDivideTheCard) {
  const auto with_queries = [](int queries) {
    return busiest(deal_dense({.lengths = {8192}, .queries = {queries}, .heads = 128}));
  };
  // Of 134 tiles some go to a second piece, and a team may be short of one or two.
  EXPECT_LE(with_queries(67) / 67, 1.08 * with_queries(66) / 66);
}

TEST(Deal, TheTileFollowsTheLengthsAndNotTheTable) {
  const pieces wide = deal_dense({.lengths = ints(3, 200), .heads = 128});
  EXPECT_EQ(outline(wide), outline(deal_dense({.lengths = ints(3, 200), .heads = 128, .table_width = 4})));
  EXPECT_EQ(wide.at(0).piece.rows, 16);
  EXPECT_EQ(deal_dense({.lengths = ints(3, 20000), .heads = 128}).at(0).piece.rows, 64);
}

TEST(Deal, BatchInvarianceGivesDraftsTheTallTile) {
  for (const int queries : {1, 2, 4}) {
    batch drafts{.lengths = ints(64, 4096), .queries = ints(64, queries)};
    const double free = busiest(deal_dense(drafts));
    drafts.batch_invariant = true;
    const pieces invariant = deal_dense(drafts);
    EXPECT_EQ(scores(invariant), 64 * 4096 * 16 * queries);
    for (const dealt_piece& each : invariant) ASSERT_EQ(each.piece.rows, 16 * queries);
    EXPECT_LE(busiest(invariant), 1.15 * free) << queries << " query tokens";
  }
}

TEST(Deal, BatchInvarianceDealsEveryRequestOfAMixedBatchOnce) {
  const pieces dealt =
      deal_dense({.lengths = ints(4, 3000), .queries = {1, 2, 0, 5}, .batch_invariant = true});
  EXPECT_EQ(scores(dealt), 8 * 16 * 3000);
}

pieces deal_invariant(ints lengths, ints queries = {}) {
  return deal_dense({.lengths = std::move(lengths),
                     .queries = std::move(queries),
                     .batch_invariant = true,
                     .loop = folding_loop});
}

/// The tokens of the first request's parts, run by run and in the order in which they are folded.
std::vector<std::vector<std::pair<int, int>>> runs_of_first(pieces dealt) {
  std::erase_if(dealt, [](const dealt_piece& each) { return each.piece.request.index != 0; });
  std::ranges::sort(dealt, {}, [](const dealt_piece& each) { return each.piece.part; });
  std::size_t count = dealt.size();
  if (dealt.at(0).piece.fold_tokens == 0) count = std::bit_ceil((count + 3) / 4);  // as the merge's lanes
  std::vector<std::vector<std::pair<int, int>>> runs(count);
  for (const auto& [workgroup, piece] : dealt) {
    const int step = piece.fold_tokens == 0 ? piece.end - piece.begin : piece.fold_tokens;
    for (int first = piece.begin; first < piece.end; first += step)
      runs[piece.part % count].emplace_back(first, std::min(first + step, piece.end));
  }
  return runs;
}

TEST(Deal, ALoopFoldsThePartsThatTheMergeWould) {
  for (const int length : {300, 1024, 2100, 5000, 20000}) {
    const pieces alone = deal_invariant({length});
    const pieces crowded = deal_invariant(ints(264, length));
    ASSERT_EQ(alone.at(0).piece.fold_tokens, 0) << length;
    ASSERT_NE(crowded.at(0).piece.fold_tokens, 0) << length;
    EXPECT_EQ(runs_of_first(crowded), runs_of_first(alone)) << length;
    EXPECT_EQ(scores(alone), 16 * length);
    EXPECT_EQ(scores(crowded), std::int64_t{16} * 264 * length);
  }
}

TEST(Deal, FoldingLeavesNoMorePiecesThanAFreeSchedule) {
  for (const auto& [size, length] : {std::pair{256, 1024}, {64, 4096}, {32, 8192}}) {
    const pieces invariant = deal_invariant(ints(size, length));
    const pieces free = deal_dense({.lengths = ints(size, length), .loop = folding_loop});
    EXPECT_LE(invariant.size(), free.size()) << size << " x " << length;
    EXPECT_LE(busiest(invariant), 1.05 * busiest(free)) << size << " x " << length;
  }
}

TEST(Deal, SpareRequestsDoNotMakeASmallBatchFold) {
  ints queries(128, 0);
  std::fill_n(queries.begin(), 3, 1);
  EXPECT_EQ(outline(deal_invariant(ints(128, 1000), queries)), outline(deal_invariant(ints(3, 1000))));
}

TEST(Deal, HolesAtTheEndOfAListAreNotDealt) {
  constexpr int k = 2048;
  ints slots(k, -1);
  std::fill_n(slots.begin(), 128, 0);
  decode_args<sparse> args;
  args.batch = args.tokens = 64;
  args.heads = 16;
  args.cache.pages = args.cache.page_size = 1;
  args.pages = {slots.data(), k, 0};
  EXPECT_EQ(scores(deal_to_card(args)), 64 * 16 * 128);
}

TEST(Deal, MaskedTilesAreNotDealt) {
  batch chunk{.lengths = {4096}, .queries = {4096}};
  const pieces causal = deal_dense(chunk);
  chunk.causal = false;
  const pieces full = deal_dense(chunk);
  EXPECT_EQ(scores(full), 16 * 4096 * 4096);
  EXPECT_LE(scores(causal), scores(full) * 51 / 100);
  EXPECT_LE(busiest(causal), 0.6 * busiest(full));
}

}  // namespace
}  // namespace mla::sim
