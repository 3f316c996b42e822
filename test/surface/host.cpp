// Every public name that a host compiler sees. Fields are given by name and in order, which pins both.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <mla/mla.hpp>
#include <mla/reference.hpp>
#include <mla/version.hpp>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace {

static_assert(MLA_VERSION == (MLA_VERSION_MAJOR * 10000) + (MLA_VERSION_MINOR * 100) + MLA_VERSION_PATCH);
static_assert(MLA_GPU + MLA_HIP + MLA_CUDA == 0);
static_assert(mla::automatic == 0 && mla::dynamic == -1);

using defaults = mla::default_config;
static_assert(std::is_same_v<std::tuple<defaults::query, defaults::cache, defaults::output, defaults::paging>,
                             std::tuple<mla::bf16, mla::bf16, mla::bf16, mla::page_list>>);
static_assert(defaults::latent == 512 && defaults::rope == 64 && defaults::heads == mla::dynamic &&
              defaults::page_size == mla::dynamic && defaults::splits == mla::dynamic &&
              defaults::precision == mla::precision::accurate && !defaults::logit_cap);

constexpr mla::decode_args<> unset;
static_assert(unset.causal && !unset.batch_invariant && unset.splits == mla::automatic &&
              unset.lse_base == mla::lse_base::e && unset.shard.ranks == 1 && unset.logit_cap == 0);
static_assert(mla::merge_args<float>{}.width == 512 && mla::merge_args<float>{}.lses.head_stride == 1);
static_assert(std::is_same_v<mla::append_args<>, mla::append_args<defaults, mla::bf16>>);
static_assert(mla::append_args<>{}.rotary.pairing == mla::rope_pairing::none);

static_assert(sizeof(mla::bf16) == 2 && sizeof(mla::fp16) == 2 && sizeof(mla::fp8_e4m3fn) == 1 &&
              sizeof(mla::fp8_e4m3fnuz) == 1 && sizeof(mla::fp4_e2m1x2) == 1 && sizeof(mla::e8m0) == 1);
static_assert(
    std::is_same_v<decltype(mla::cache_view<mla::mxfp4>::latent), mla::tensor<const mla::fp4_e2m1x2>>);
static_assert(std::is_convertible_v<mla::cache_view<mla::ds_v32, mla::access::write>,
                                    mla::cache_view<mla::ds_v32, mla::access::read>>);
static_assert(std::is_same_v<decltype(mla::pointer_cast<mla::bf16>(std::declval<const std::uint16_t*>())),
                             const mla::bf16*>);
static_assert(std::is_same_v<decltype(mla::pointer_cast<mla::fp16>(std::declval<void*>())), mla::fp16*>);

constexpr mla::top_k sparse{.slots = nullptr, .k = 1, .stride = 2};
constexpr mla::page_list list{
    .indptr = nullptr, .indices = nullptr, .index_count = 3, .last_page_len = nullptr};
static_assert(sparse.stride + list.index_count == 5);

// A field that came before the last would pass where fields are named, and break these.
constexpr float number = 0;
constexpr std::int32_t entry = 0;
static_assert(mla::tile{1, 2, 3, 4}.stages == 4 && mla::tensor<float>{nullptr, 1, 2}.inner_stride == 2 &&
              mla::matrix<float>{nullptr, 1}.stride == 1 && mla::top_k{nullptr, 1, 2}.stride == 2 &&
              mla::part_lses{nullptr, 1, 2, 3}.head_stride == 3 && mla::status{{}, "", "", 1, 2}.entry == 2 &&
              mla::rotary_embedding{{}, {}, {}, {}, 1}.table_rows == 1);
static_assert(mla::page_list{nullptr, nullptr, 1, &entry}.last_page_len == &entry &&
              mla::block_table{nullptr, 1, 2, &entry}.lengths == &entry &&
              mla::context_shard{0, 1, &entry}.lengths == &entry &&
              mla::query_view<mla::bf16>{{}, {}, &number}.scale == &number &&
              mla::cache_view<mla::bf16>{{}, {}, {}, 1, 2, &number}.scale == &number);
static_assert(
    mla::decode_args<>{
        1, 1, 1, {}, nullptr, {}, {}, {}, {}, nullptr, {}, 1, true, 0, nullptr, 1, false, nullptr, 7}
        .workspace_bytes == 7);
static_assert(mla::append_args<>{1, {}, {}, {}, {}, {.table_rows = 7}}.rotary.table_rows == 7);
static_assert(mla::quantize_args<float, mla::fp8_e4m3fn>{nullptr, nullptr, 1, nullptr, nullptr, nullptr, 7}
                  .workspace_bytes == 7);
static_assert([] {
  float lse = 0;
  return mla::merge_args<float>{1, 1, 1, 8, {}, 0, {}, {}, {}, &lse}.lse == &lse;
}());

// Programs pass the arguments to kernels, and keep them in C structs.
static_assert(std::is_trivially_copyable_v<mla::decode_args<>> &&
              std::is_trivially_copyable_v<mla::append_args<>> &&
              std::is_trivially_copyable_v<mla::merge_args<float>> &&
              std::is_trivially_copyable_v<mla::status>);
static_assert(std::is_convertible_v<mla::tensor<float>, mla::tensor<const float>>);
static_assert(mla::matrix<const float>{&number, 1}.row(0) == &number);
static_assert(mla::index_array(&entry).data() == &entry && mla::index_array(&entry).element_bytes() == 4 &&
              mla::index_array(nullptr).data() == nullptr);

struct every_field : mla::default_config {
  using query = mla::fp16;
  using cache = mla::fp16;
  using output = mla::fp16;
  using paging = mla::block_table;
  static constexpr int latent = 256;
  static constexpr int rope = 32;
  static constexpr int heads = 1;
  static constexpr int page_size = 1;
  static constexpr int splits = 2;
  static constexpr mla::precision precision = mla::precision::fast;
  static constexpr bool logit_cap = true;
  [[maybe_unused]] static constexpr mla::tile gfx942_tile{.tokens = 32, .rows = 16, .waves = 4, .stages = 2};
  [[maybe_unused]] static constexpr mla::tile gfx950_tile{};
  [[maybe_unused]] static constexpr mla::tile sm_90a_tile{.rows = mla::automatic};
};

TEST(Surface, NumbersAndStatus) {
  EXPECT_EQ(mla::to_float(mla::bf16{.bits = 0x4040}), 3);
  EXPECT_EQ(mla::to_float(mla::e8m0{.bits = 128}), 2);
  EXPECT_EQ(mla::from_float<mla::fp8_e4m3fnuz>(240).bits, 0x7F);

  const mla::status status{
      .code = mla::status_code::invalid_table, .argument = "a", .rule = "b", .request = 1, .entry = 2};
  EXPECT_EQ(status.message(), "a[2] of request 1: b");
  // Programs log these, and pass them through C interfaces.
  using enum mla::status_code;
  int value = 0;
  for (const auto code :
       {success, invalid_argument, workspace_too_small, invalid_table, unsupported_device, runtime_error}) {
    EXPECT_EQ(static_cast<int>(code), value++);
  }
}

TEST(Surface, AppendThenDecode) {
  const std::vector<float> token(288, 3);
  std::vector<mla::fp16> rows(288);
  const float one = 1;
  const std::array<float, 16> cos{1};
  const std::array<float, 16> sin{};
  const std::int32_t zero = 0;
  const std::int64_t wide_zero = 0;
  const mla::append_args<every_field, float> appended{
      .tokens = 1,
      .latent = mla::matrix<const float>{.data = token.data(), .stride = 288},
      .rope = {&token[256], 288},
      .slots = mla::index_array(&wide_zero),
      .cache = {.latent = {.data = rows.data(), .outer_stride = 288, .inner_stride = 288},
                .rope = {&rows[256], 288, 288},
                .block_scales = {},
                .pages = 1,
                .page_size = 1,
                .scale = &one},
      .rotary = mla::rotary_embedding{.pairing = mla::rope_pairing::interleaved,
                                      .positions = &zero,
                                      .cos = {cos.data(), 16},
                                      .sin = {sin.data(), 16},
                                      .table_rows = 1}};
  ASSERT_TRUE(mla::cpu::append(appended).ok() && mla::cpu::append(appended, 1).ok());
  EXPECT_EQ(appended.slots[0], 0);
  static_assert(mla::rope_pairing::halves != mla::rope_pairing::interleaved);

  const std::vector<mla::fp16> q(288);
  std::vector<mla::fp16> out(256);
  std::vector<float> workspace(4096);
  const std::int32_t offsets[] = {0, 1};
  const float sink = 0;
  float lse = 7;
  const mla::decode_args<every_field> args{
      .batch = 1,
      .tokens = 1,
      .heads = 1,
      .q = mla::query_view<mla::fp16>{.latent = mla::packed_query<every_field>(q.data(), 1).latent,
                                      .rope = {&q[256], 288, 288},
                                      .scale = &one},
      .qo_indptr = offsets,
      .cache = appended.cache,
      .pages = {.table = &zero, .width = 1, .stride = 1, .lengths = &offsets[1]},
      .shard = mla::context_shard{.rank = 0, .ranks = 1, .lengths = nullptr},
      .out = mla::packed_output<every_field>(out.data(), 1),
      .lse = &lse,
      .lse_base = mla::lse_base::two,
      .sm_scale = 0.1352F,
      .causal = true,
      .logit_cap = 30,
      .sinks = &sink,
      .splits = 2,
      .batch_invariant = true,
      .workspace = workspace.data(),
      .workspace_bytes = workspace.size() * sizeof(float)};
  std::size_t bytes = 0;
  ASSERT_TRUE(mla::cpu::workspace_size(args, bytes).ok() && mla::cpu::check(args).ok());
  ASSERT_TRUE(mla::cpu::validate(args).ok() && mla::cpu::validate(args, 1).ok());
  ASSERT_TRUE(mla::cpu::decode_partials(args).ok() && mla::cpu::reduce(args).ok() &&
              mla::cpu::decode(args).ok());
  ASSERT_TRUE(mla::cpu::decode_partials(args, 1).ok() && mla::cpu::reduce(args, 1).ok() &&
              mla::cpu::decode(args, 1).ok());
  EXPECT_EQ(mla::to_float(args.out.row(0, 0)[255]), 1.5F);  // the sink weighs as much as the token
  EXPECT_EQ(lse, 0);

  const mla::reference::row row = mla::reference::attend(args, 0).at(0);
  EXPECT_EQ(row.out.at(0), 1.5);
  EXPECT_EQ(row.magnitude.size(), row.out.size());
  EXPECT_EQ(row.lse + row.max_logit, 0);
  const mla::reference::verdict verdict =
      mla::reference::judge(args, mla::reference::data::normal, std::array{0});
  EXPECT_EQ(verdict.failure, "");
  EXPECT_EQ(verdict.relative_error + verdict.element_error + verdict.lse_error, 0);
  EXPECT_TRUE(mla::reference::judge(args, mla::reference::data::any).ok());
}

TEST(Surface, Quantize) {
  const float input = 896;
  mla::fp8_e4m3fn output{};
  float scale = 0;
  const mla::quantize_args<float, mla::fp8_e4m3fn> args{.input = &input,
                                                        .output = &output,
                                                        .count = 1,
                                                        .scale = nullptr,
                                                        .dynamic_scale = &scale,
                                                        .workspace = nullptr,
                                                        .workspace_bytes = 0};
  std::size_t bytes = 1;
  ASSERT_TRUE(mla::cpu::workspace_size(args, bytes).ok() && mla::cpu::quantize(args).ok() &&
              mla::cpu::quantize(args, 1).ok());
  EXPECT_EQ(bytes, 0U);
  EXPECT_EQ(scale, 2);
  EXPECT_EQ(mla::to_float(output), 448);
}

TEST(Surface, Merge) {
  const mla::vec<float, 16> outs{{2, 0, 0, 0, 0, 0, 0, 0, 4}};
  mla::vec<float, 8> out{};
  const float lses[] = {5, 5};
  float lse = 0;
  const mla::merge_args<float> args{
      .parts = 2,
      .tokens = 1,
      .heads = 1,
      .width = 8,
      .outs = {outs.values, 8, 8},
      .part_stride = 8,
      .lses = mla::part_lses{.data = lses, .part_stride = 1, .token_stride = 1, .head_stride = 1},
      .lse_base = mla::lse_base::two,
      .out = {out.values, 8, 8},
      .lse = &lse};
  ASSERT_TRUE(mla::cpu::merge(args).ok() && mla::cpu::merge(args, 1).ok());
  EXPECT_EQ(out[0], 3);
  EXPECT_EQ(lse, 6);
}

}  // namespace
