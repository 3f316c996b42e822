// Kernels of a user's own, made of mla::block, and the entry points that take their plan.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "mla/mla.hpp"
#include "sim/control.hpp"

namespace mla::sim {
namespace {

struct narrow_rows : default_config {
  using paging = block_table;
  static constexpr int latent = 256;
  static constexpr int rope = 0;
  static constexpr int heads = 2;
};

using arguments = decode_args<narrow_rows>;
using decoder = block::decode<narrow_rows>;
using reducer = block::reduce<narrow_rows>;

MLA_DEVICE void store_scaled(const arguments& args, block::result result, float factor) {
  for (float& value : result.values.values) value *= factor;
  block::store(args, result);
}

enum class pads { never, first, last };

MLA_KERNEL(decoder::max_threads, decoder::workgroups_per_cu) void doubling_decode(const arguments args,
                                                                                  const decode_plan plan,
                                                                                  pads when) {
  decoder workgroup(args, plan);
  workgroup.schedule();
  if (when == pads::first) workgroup.store_padding();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    if (piece.is_whole()) {
      workgroup.for_each_result(state, piece,
                                [&](const block::result& result) { store_scaled(args, result, 2); });
    } else {
      workgroup.store_partial(state, piece);
    }
  });
  if (when == pads::last) workgroup.store_padding();
}

MLA_KERNEL(reducer::max_threads, reducer::workgroups_per_cu) void doubling_reduce(const arguments args,
                                                                                  const decode_plan plan) {
  reducer(args, plan).for_each_result([&](const block::result& result) { store_scaled(args, result, 2); });
}

using tall_decoder = block::decode<narrow_rows, 32>;

MLA_KERNEL(tall_decoder::max_threads, tall_decoder::workgroups_per_cu) void scaling_decode(
    const block::parameters<narrow_rows, 32> call, float factor) {
  tall_decoder workgroup(call);
  workgroup.schedule();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    if (piece.is_whole()) {
      workgroup.for_each_result(
          state, piece, [&](const block::result& result) { store_scaled(workgroup.args(), result, factor); });
    } else {
      workgroup.store_partial(state, piece);
    }
  });
}

MLA_KERNEL(reducer::max_threads, reducer::workgroups_per_cu) void scaling_reduce(
    const block::parameters<narrow_rows> call, float factor) {
  const reducer workgroup(call);
  workgroup.for_each_result(
      [&](const block::result& result) { store_scaled(workgroup.args(), result, factor); });
}

/// Stores 1 where the lane has the place in its wave that lets a store fill whole lines, and otherwise 0.
MLA_KERNEL(decoder::max_threads, decoder::workgroups_per_cu) void placing_decode(const arguments args,
                                                                                 const decode_plan plan) {
  decoder workgroup(args, plan);
  workgroup.schedule();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    workgroup.for_each_result(state, piece, [&](block::result result) {
      const bool in_place = result.column / 4 % 16 == lane() % 16 && result.head % 4 == lane() / 16;
      std::ranges::fill(result.values.values, in_place ? 1.0F : 0.0F);
      block::store(args, result);
    });
  });
}

/// q is 0. Page 0 holds ones and page 1 fives. The first request has both and is cut; the second has one
/// token.
class OwnKernel : public testing::Test {
 protected:
  static constexpr int page_size = 64;
  static constexpr std::ptrdiff_t token_values = std::ptrdiff_t{narrow_rows::heads} * narrow_rows::latent;
  static constexpr std::ptrdiff_t page_values = std::ptrdiff_t{page_size} * narrow_rows::latent;

  void SetUp() override {
    std::fill_n(rows.begin(), page_values, from_float<bf16>(1));
    args = {.batch = 2,
            .tokens = 2,
            .q = packed_query<narrow_rows>(q.data(), narrow_rows::heads),
            .cache = packed_cache<narrow_rows>(rows.data(), 2, page_size),
            .pages = {table.data(), 2, 2, lengths.data()},
            .out = packed_output<narrow_rows>(out.data(), narrow_rows::heads),
            .sm_scale = 1,
            .splits = 2};
    ASSERT_EQ(make_plan(args, plan).message(), "success");
    workspace.resize(plan.workspace_bytes);
    args.workspace = workspace.data();
    args.workspace_bytes = workspace.size();
    ASSERT_EQ(check(args, plan).message(), "success");
  }

  [[nodiscard]] status launch_first(pads when = pads::never) const {
    return detail::arch::launch(doubling_decode, {plan.workgroups, plan.threads, plan.shared_bytes}, nullptr,
                                args, plan, when);
  }

  /// How many of a query token's outputs have this value.
  [[nodiscard]] std::ptrdiff_t count(int token, float value) const {
    const auto first = out.begin() + (token * token_values);
    return std::count_if(first, first + token_values, [=](bf16 x) { return to_float(x) == value; });
  }

  std::vector<bf16> q = std::vector<bf16>(2 * token_values);
  std::vector<bf16> rows = std::vector(2 * page_values, from_float<bf16>(5));
  std::vector<bf16> out = std::vector(2 * token_values, from_float<bf16>(-1));
  std::array<std::int32_t, 4> table{0, 1, 1, -1};
  std::array<std::int32_t, 2> lengths{2 * page_size, 1};
  std::vector<std::byte> workspace;
  arguments args;
  decode_plan plan;
};

TEST_F(OwnKernel, EachEpilogueFinishesItsOwnRequests) {
  ASSERT_TRUE(launch_first().ok());
  EXPECT_EQ(count(0, -1), token_values);
  EXPECT_EQ(count(1, 10), token_values);
  ASSERT_TRUE(
      detail::arch::launch(doubling_reduce, {plan.reduce_workgroups, reducer::threads}, nullptr, args, plan)
          .ok());
  EXPECT_EQ(count(0, 6), token_values);
  EXPECT_EQ(count(1, 10), token_values);
}

TEST_F(OwnKernel, SixteenLanesHoldNeighbouringColumnsOfOneRow) {
  args.splits = 1;
  ASSERT_TRUE(make_plan(args, plan).ok());
  ASSERT_TRUE(detail::arch::launch(placing_decode, {plan.workgroups, plan.threads, plan.shared_bytes},
                                   nullptr, args, plan)
                  .ok());
  EXPECT_EQ(count(0, 1), token_values);
}

TEST_F(OwnKernel, TheLibrarysReduceMayFollow) {
  ASSERT_TRUE(launch_first().ok());
  ASSERT_TRUE(reduce(args, plan).ok());
  EXPECT_EQ(count(0, 3), token_values);
}

TEST_F(OwnKernel, AnEmptyRequestReachesTheEpilogue) {
  lengths[1] = 0;
  ASSERT_TRUE(launch_first().ok());
  EXPECT_EQ(count(1, 0), token_values);
}

TEST_F(OwnKernel, PaddingIsStoredIfAskedForBeforeOrAfterThePieces) {
  static constexpr std::array<std::int32_t, 3> offsets{0, 1, 1};
  args.qo_indptr = offsets.data();
  for (const pads when : {pads::never, pads::first, pads::last}) {
    std::ranges::fill(out, from_float<bf16>(-1));
    ASSERT_TRUE(launch_first(when).ok());
    EXPECT_EQ(count(1, when == pads::never ? -1 : 0), token_values);
  }
}

TEST_F(OwnKernel, TheLauncherRunsBothKernelsWithAnyTile) {
  ASSERT_EQ(make_plan<32>(args, plan).message(), "success");
  EXPECT_EQ(plan.schedule.expected.tile_rows, 32);
  workspace.resize(plan.workspace_bytes);
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size() - 1;
  EXPECT_STREQ(launch(scaling_decode, scaling_reduce, args, nullptr, 3).argument, "workspace_bytes");
  EXPECT_EQ(count(1, -1), token_values);

  args.workspace_bytes = workspace.size();
  ASSERT_EQ(launch(scaling_decode, scaling_reduce, args, nullptr, 3).message(), "success");
  EXPECT_EQ(count(0, 9), token_values);
  EXPECT_EQ(count(1, 15), token_values);
}

TEST_F(OwnKernel, BadArgumentsAreRefusedAndNothingIsWritten) {
  ASSERT_TRUE(launch_first().ok());
  const auto expect_refusal = [&](const char* argument, void (*spoil)(arguments&)) {
    arguments spoilt = args;
    spoil(spoilt);
    EXPECT_STREQ(check(spoilt, plan).argument, argument);
    EXPECT_STREQ(reduce(spoilt, plan).argument, argument);
  };
  expect_refusal("out", [](arguments& a) { a.out.data = nullptr; });
  expect_refusal("workspace_bytes", [](arguments& a) { --a.workspace_bytes; });
  expect_refusal("plan", [](arguments& a) { a.splits = 3; });
  expect_refusal("plan", [](arguments& a) { a.batch = a.tokens = 3; });
  decode_plan unmade;
  EXPECT_STREQ(reduce(args, unmade).argument, "plan");
  EXPECT_EQ(count(0, -1), token_values);

  args.splits = -1;
  EXPECT_STREQ(make_plan(args, unmade).argument, "splits");
  EXPECT_EQ(unmade.workgroups, 0);
}

struct sparse_rows : narrow_rows {
  using paging = top_k;
};

MLA_KERNEL(decoder::max_threads, decoder::workgroups_per_cu) void attending_decode(
    const decode_args<sparse_rows> args, const decode_plan plan) {
  block::decode<sparse_rows> workgroup(args, plan);
  workgroup.schedule();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    workgroup.store_result(state, piece);
  });
}

/// The scheduler leaves those of a workgroup's first piece to the main loop.
TEST_F(OwnKernel, HolesAtTheEndOfAListCostNoProducts) {
  std::vector<std::int32_t> slots(2048, -1);
  std::fill_n(slots.begin(), 200, page_size);
  const auto products = [&](int k) {
    const decode_args<sparse_rows> sparse{.batch = 1,
                                          .tokens = 1,
                                          .q = args.q,
                                          .cache = args.cache,
                                          .pages = {slots.data(), k, k},
                                          .out = args.out,
                                          .sm_scale = 1,
                                          .workspace = workspace.data()};
    const decode_plan alone =
        detail::plan_decode<detail::arch::compiled_target, 16>(sparse, {.compute_units = 1});
    reset_counters();
    const bool counted = std::exchange(settings().counting, true);
    EXPECT_TRUE(
        detail::arch::launch(attending_decode, {1, alone.threads, alone.shared_bytes}, nullptr, sparse, alone)
            .ok());
    settings().counting = counted;
    EXPECT_EQ(count(0, 5), token_values);
    return counters().mfma;
  };
  workspace.resize(1 << 20);
  const std::int64_t of_short_list = products(200);
  EXPECT_GT(of_short_list, 0);
  EXPECT_EQ(products(2048), of_short_list);
}

}  // namespace
}  // namespace mla::sim
