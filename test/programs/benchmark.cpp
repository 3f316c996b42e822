// The benchmark builds the batch that a case names, and its check catches a kernel that gets it wrong.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <set>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "../../bench/groups.hpp"
#include "../../bench/layers.hpp"
#include "../../bench/measure.hpp"
#include "../../bench/tables.hpp"

namespace {

using bench::batch_layout;
using bench::paging;
using bench::workload;

workload parsed(workload work) {
  work.requests = bench::parse_shape(work.shape, work.queries);
  return work;
}

/// fp8 with a block table: the one that this test is linked with.
const bench::kernel& real_kernel() { return bench::kernels()[0]; }

TEST(Batch, SpareRequestsRepeatTheLastOffset) {
  const batch_layout batch(parsed({.shape = "9+5q3", .queries = 2, .padded_batch = 4, .padding_tokens = 1}),
                           paging::block_table);
  EXPECT_EQ(batch.qo_indptr, (std::vector{0, 2, 5, 5, 5}));
  EXPECT_EQ(batch.lengths, (std::vector{9, 5, 0, 0}));
  EXPECT_EQ(batch.tokens, 10);
  EXPECT_FALSE(batch.even());
  EXPECT_EQ(batch.visible_pairs(true), 8 + 9 + 3 + 4 + 5);
  EXPECT_EQ(batch.visible_pairs(false), (2 * 9) + (3 * 5));
  EXPECT_THROW(batch_layout(parsed({.shape = "3x9", .padded_batch = 2}), paging::page_list),
               std::runtime_error);
}

TEST(Batch, EveryStandardCaseCanRun) {
  for (const char* group : {"grid", "uneven", "rows", "invariant", "top_k", "cliffs", "sweep"}) {
    std::set<std::string> names;
    for (const bench::bench_case& each : bench::standard_cases(group)) {
      EXPECT_NO_THROW(batch_layout(each.work, each.sparse ? paging::top_k : paging::block_table));
      EXPECT_FALSE(each.variant && names.empty());
      EXPECT_TRUE(names.insert(each.work.label() + (each.sparse ? "/sparse" : "")).second)
          << each.work.label();
    }
  }
}

TEST(Tables, AreAnEnginesUnlessTight) {
  for (const bool tight : {false, true}) {
    const auto capacity_and_width = [&](int page_size, paging kind) {
      const workload work = parsed({.shape = "130+7", .tight_table = tight, .page_size = page_size});
      const auto [list, table, slots] = bench::page_tables(work, kind, {work, kind}, 2, 1024).table_of(1);
      return std::tuple(list.index_count, table.width);
    };
    EXPECT_EQ(capacity_and_width(64, paging::block_table), std::tuple(0, tight ? 3 : 2560));
    EXPECT_EQ(capacity_and_width(1, paging::page_list), std::tuple(tight ? 137 : 2 * 163840, 0));
  }
}

TEST(Tables, GiveEachCallItsOwnRowsFromAllOverThePool) {
  const workload work = parsed({.shape = "20q2+3", .padding_tokens = 1, .k = 32});
  const bench::page_tables tables(work, paging::top_k, {work, paging::top_k}, 3, 100000);
  std::set<std::int32_t> live;
  for (int call = 0; call < 3; ++call) {
    const auto list = std::get<mla::top_k>(tables.table_of(call));
    ASSERT_EQ(list.k, 32);
    std::vector<int> counts(4);
    for (int i = 0; i < 4 * 32; ++i) {
      if (list.slots[i] != -1 && live.insert(list.slots[i]).second) ++counts[i / 32];
    }
    EXPECT_EQ(counts, (std::vector{20, 20, 3, 0}));
  }
  EXPECT_LT(*live.begin(), 10000);
  EXPECT_GT(*live.rbegin(), 90000);
  EXPECT_LT(*live.rbegin(), 100000);
}

TEST(Layers, EachWritesAnotherNormalQuery) {
  constexpr int values = 5 * 3 * bench::width;
  const bench::blas blas;
  const bench::layers model(blas, real_kernel(), 2, 5, 3);
  const support::buffer<mla::bf16> q(2 * values);
  model.before_attention(0, reinterpret_cast<std::byte*>(q.data()));
  model.before_attention(1, reinterpret_cast<std::byte*>(q.data() + values));
  double square = 0;
  double product = 0;
  for (int i = 0; i < values; ++i) {
    square += std::pow(mla::to_float(q.data()[i]), 2);
    product += mla::to_float(q.data()[i]) * mla::to_float(q.data()[values + i]);
  }
  EXPECT_NEAR(square / values, 1, 0.1);
  EXPECT_NEAR(product / values, 1.0 * bench::rope / bench::width, 0.05);  // they share only the rope part
}

TEST(Check, CatchesAWrongKernel) {
  const workload work = parsed({.shape = "70q9+30+0", .heads = 2, .padded_batch = 5, .page_size = 16});
  const bench::measurer measure = bench::make_measurer(bench::rows_needed(real_kernel(), work), 1);
  const auto failure_of = [&](void (*decode)(const bench::call&)) {
    bench::kernel kernel = real_kernel();
    kernel.decode = decode;
    return measure(kernel, work).verdict.failure;
  };
  EXPECT_EQ(failure_of(real_kernel().decode), "");

  const auto without_mask = [](const bench::call& call) {
    bench::call changed = call;
    changed.causal = false;
    real_kernel().decode(changed);
  };
  EXPECT_TRUE(failure_of(without_mask).starts_with("in a sample of request 0"));

  const auto skips_padding = [](const bench::call& call) {
    bench::call changed = call;
    --changed.tokens;
    real_kernel().decode(changed);
  };
  EXPECT_TRUE(failure_of(skips_padding).starts_with("the output of token 12 is not finite"));

  const auto fills_empty_request = [](const bench::call& call) {
    real_kernel().decode(call);
    call.out[std::int64_t{10} * 2 * bench::latent] = mla::from_float<mla::bf16>(1.0F);
  };
  EXPECT_TRUE(failure_of(fills_empty_request).starts_with("token 10 sees nothing"));
}

}  // namespace
