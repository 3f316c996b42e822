// What the host refuses: each broken rule has its own message, and nothing is written.
#include <limits>
#include <type_traits>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

template <class T>
void shift(T*& pointer, int bytes) {
  using byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  pointer = reinterpret_cast<T*>(reinterpret_cast<byte*>(pointer) + bytes);
}

class refusal_test : public config_test {
 protected:
  void SetUp() override {
    config_test::SetUp();
    if (IsSkipped()) return;
    sound_.emplace(
        config(),
        spec{
            .lengths = {20, 5}, .queries = {1, 2}, .ranks = 2, .q_scale = 1, .cache_scale = 1, .sinks = {0}});
    sound_->upload();
    ASSERT_TRUE(sound_->enqueue(entry::check));
  }

  void TearDown() override {
    if (sound_) {
      EXPECT_TRUE(sound_->is_untouched());
    }
  }

  void expect_refusal(const std::string& message, void (*spoil)(arguments&),
                      status_code code = status_code::invalid_argument) {
    if (!sound_) return;
    arguments args = sound_->on_device();
    spoil(args);
    for (const entry which :
         {entry::check, entry::decode, entry::decode_partials, entry::reduce, entry::validate}) {
      if (which == entry::validate && message.starts_with("workspace")) continue;
      const status refused = config().call(which, args, sound_->stream());
      EXPECT_EQ(refused.message(), message) << "entry point " << static_cast<int>(which);
      EXPECT_EQ(refused.code, code) << message;
    }
  }

 private:
  std::optional<problem> sound_;
};

MLA_SUITE_OF(refusal_test, Refusals, true);
MLA_SUITE_OF(refusal_test, WorkspaceRefusals, c.splits != 1);

TEST_P(Refusals, Sizes) {
  expect_refusal("batch: must be from 0 to 2^30", [](arguments& a) { a.batch = -1; });
  expect_refusal("batch: must be from 0 to 2^30", [](arguments& a) { a.batch = (1 << 30) + 1; });
  expect_refusal("tokens: must not be negative", [](arguments& a) { a.tokens = -1; });
  expect_refusal("tokens: times heads must be at most 2^30", [](arguments& a) { a.tokens = 1 << 30; });
  expect_refusal("heads: must be from 1 to 256", [](arguments& a) { a.heads = 0; });
  expect_refusal("heads: must be from 1 to 256", [](arguments& a) { a.heads = 257; });
  expect_refusal("splits: must be mla::automatic or from 1 to 1024", [](arguments& a) { a.splits = -1; });
  expect_refusal("splits: must be mla::automatic or from 1 to 1024", [](arguments& a) { a.splits = 1025; });
  if (config().splits == dynamic) {
    expect_refusal("splits: times tokens times heads must be at most 2^25", [](arguments& a) {
      a.tokens = a.batch = 1 << 21;
      a.splits = 1024;
    });
  }
  expect_refusal("cache.pages: must not be negative", [](arguments& a) { a.pages = -1; });
  expect_refusal("cache.page_size: must be at least 1", [](arguments& a) { a.page_size = 0; });
  if (config().heads != dynamic)
    expect_refusal("heads: must equal Config::heads", [](arguments& a) { --a.heads; });
  if (config().splits != dynamic)
    expect_refusal("splits: must equal Config::splits", [](arguments& a) { ++a.splits; });
  if (config().page_size != dynamic) {
    expect_refusal("cache.page_size: must equal Config::page_size", [](arguments& a) { ++a.page_size; });
  }
}

TEST_P(Refusals, WorkspaceSizeOfImpossibleSizes) {
  arguments sizes;
  std::size_t bytes = 77;
  EXPECT_EQ(config().workspace_size(sizes, bytes).message(), "heads: must be from 1 to 256");
  EXPECT_EQ(bytes, 77U);
}

TEST_P(Refusals, Tensors) {
  const std::string null = ": must not be null";
  const std::string aligned = ": must be aligned to 16 bytes";
  const std::string strides = ": must have strides that are multiples of 16 bytes";
  expect_refusal("q.latent" + null, [](arguments& a) { a.q_latent.data = nullptr; });
  expect_refusal("q.latent" + aligned, [](arguments& a) { shift(a.q_latent.data, 8); });
  expect_refusal("q.latent" + strides, [](arguments& a) { a.q_latent.outer_stride += 4; });
  expect_refusal("q.latent" + strides, [](arguments& a) { a.q_latent.inner_stride += 4; });
  expect_refusal("cache.latent" + null, [](arguments& a) { a.latent.data = nullptr; });
  expect_refusal("cache.latent" + aligned, [](arguments& a) { shift(a.latent.data, 8); });
  expect_refusal("cache.latent" + strides, [](arguments& a) { a.latent.outer_stride += 4; });
  expect_refusal("q.latent: must have a stride that is not 0",
                 [](arguments& a) { a.q_latent.outer_stride = a.q_latent.inner_stride = 0; });
  expect_refusal("cache.latent: must have a stride that is not 0",
                 [](arguments& a) { a.latent.outer_stride = a.latent.inner_stride = 0; });
  expect_refusal("out" + null, [](arguments& a) { a.out.data = nullptr; });
  expect_refusal("out" + aligned, [](arguments& a) { shift(a.out.data, 8); });
  expect_refusal("out" + strides, [](arguments& a) { a.out.outer_stride += 8 / a.out.element_bytes; });
  expect_refusal("out: must have strides that keep its rows apart",
                 [](arguments& a) { a.out.outer_stride = 0; });
  expect_refusal("out: must have strides that keep its rows apart",
                 [](arguments& a) { a.out.inner_stride -= 8; });
  if (config().rope > 0) {
    expect_refusal("q.rope" + null, [](arguments& a) { a.q_rope.data = nullptr; });
    expect_refusal("q.rope" + aligned, [](arguments& a) { shift(a.q_rope.data, 8); });
    expect_refusal("q.rope" + strides, [](arguments& a) { a.q_rope.inner_stride += 4; });
    expect_refusal("cache.rope" + null, [](arguments& a) { a.rope.data = nullptr; });
    expect_refusal("cache.rope" + aligned, [](arguments& a) { shift(a.rope.data, 8); });
    expect_refusal("cache.rope" + strides, [](arguments& a) { a.rope.outer_stride += 4; });
  }
  if (config().block_scaled()) {
    expect_refusal("cache.block_scales" + null, [](arguments& a) { a.block_scales.data = nullptr; });
    expect_refusal("cache.block_scales: must be aligned to 4 bytes",
                   [](arguments& a) { shift(a.block_scales.data, 1); });
  }
  if (config().cache >= format::ds_v4 && config().cache <= format::ds_v41_fp4) {
    expect_refusal("cache.block_scales: must have strides that are multiples of 4 bytes",
                   [](arguments& a) { a.block_scales.inner_stride += 2; });
  }
}

TEST_P(Refusals, MisalignedFloats) {
  expect_refusal("q.scale: must be aligned to 4 bytes", [](arguments& a) { shift(a.q_scale, 2); });
  expect_refusal("cache.scale: must be aligned to 4 bytes", [](arguments& a) { shift(a.cache_scale, 2); });
  expect_refusal("lse: must be aligned to 4 bytes", [](arguments& a) { shift(a.lse, 2); });
  expect_refusal("sinks: must be aligned to 4 bytes", [](arguments& a) { shift(a.sinks, 2); });
}

TEST_P(Refusals, Tables) {
  const std::string null = ": must not be null";
  const std::string aligned = ": must be aligned to 4 bytes";
  if (config().paging == table::page_list) {
    expect_refusal("pages.indptr" + null, [](arguments& a) { a.page_list.indptr = nullptr; });
    expect_refusal("pages.indptr" + aligned, [](arguments& a) { shift(a.page_list.indptr, 2); });
    expect_refusal("pages.indices" + null, [](arguments& a) { a.page_list.indices = nullptr; });
    expect_refusal("pages.indices" + aligned, [](arguments& a) { shift(a.page_list.indices, 2); });
    expect_refusal("pages.last_page_len" + aligned,
                   [](arguments& a) { shift(a.page_list.last_page_len, 2); });
    expect_refusal("pages.index_count: must not be negative",
                   [](arguments& a) { a.page_list.index_count = -1; });
    expect_refusal("pages.index_count: must give the number of entries in pages.indices",
                   [](arguments& a) { a.page_list.index_count = 0; });
  } else if (config().paging == table::block_table) {
    expect_refusal("pages.table" + null, [](arguments& a) { a.block_table.table = nullptr; });
    expect_refusal("pages.table" + aligned, [](arguments& a) { shift(a.block_table.table, 2); });
    expect_refusal("pages.lengths" + null, [](arguments& a) { a.block_table.lengths = nullptr; });
    expect_refusal("pages.lengths" + aligned, [](arguments& a) { shift(a.block_table.lengths, 2); });
    expect_refusal("pages.width: must not be negative", [](arguments& a) { a.block_table.width = -1; });
    expect_refusal("pages.stride: must be at least pages.width",
                   [](arguments& a) { --a.block_table.stride; });
  } else if (config().positions()) {
    expect_refusal("pages.positions" + null, [](arguments& a) { a.top_k_positions.positions = nullptr; });
    expect_refusal("pages.k: must be from 0 to 2^30", [](arguments& a) { a.top_k_positions.k = -1; });
    expect_refusal("pages.table" + null, [](arguments& a) { a.top_k_positions.table = nullptr; });
    expect_refusal("pages.table_rows: must not be negative",
                   [](arguments& a) { a.top_k_positions.table_rows = -1; });
    expect_refusal("pages.table_width: must not be negative",
                   [](arguments& a) { a.top_k_positions.table_width = -1; });
    expect_refusal("pages.table_stride: must be at least pages.table_width",
                   [](arguments& a) { --a.top_k_positions.table_stride; });
    expect_refusal("pages.requests" + aligned, [](arguments& a) { shift(a.top_k_positions.requests, 2); });
    expect_refusal("pages.requests: must be given unless the table has a row for each query token",
                   [](arguments& a) { a.top_k_positions.requests = nullptr; });
    expect_refusal("cache.pages: times cache.page_size must be below 2^31 with top_k_positions",
                   [](arguments& a) { a.pages = 1 << 27; });
  } else {
    expect_refusal("pages.lengths" + aligned,
                   [](arguments& a) { shift(a.top_k.lengths = a.top_k.slots, 2); });
    expect_refusal("pages.slots" + null, [](arguments& a) { a.top_k.slots = nullptr; });
    expect_refusal("pages.slots" + aligned, [](arguments& a) { shift(a.top_k.slots, 2); });
    expect_refusal("pages.k: must be from 0 to 2^30", [](arguments& a) { a.top_k.k = -1; });
    expect_refusal("pages.stride: must be at least pages.k", [](arguments& a) { --a.top_k.stride; });
    expect_refusal("batch: must equal tokens with top_k paging", [](arguments& a) { a.batch = 1; });
    expect_refusal("qo_indptr: must be null with top_k paging",
                   [](arguments& a) { a.qo_indptr = a.top_k.slots; });
  }
  if (!config().sparse()) {
    expect_refusal("tokens: must be a multiple of batch where qo_indptr is null",
                   [](arguments& a) { a.qo_indptr = nullptr; });
    expect_refusal("tokens: must be a multiple of batch where qo_indptr is null", [](arguments& a) {
      a.qo_indptr = nullptr;
      a.batch = 0;
    });
    expect_refusal("qo_indptr" + aligned, [](arguments& a) { shift(a.qo_indptr, 2); });
    expect_refusal("shard.lengths" + null, [](arguments& a) { a.shard.lengths = nullptr; });
    expect_refusal("shard.lengths" + aligned, [](arguments& a) { shift(a.shard.lengths, 2); });
  }
}

TEST_P(Refusals, Options) {
  using limits = std::numeric_limits<float>;
  expect_refusal("sm_scale: must be set to a finite value",
                 [](arguments& a) { a.sm_scale = decode_args<>{}.sm_scale; });
  expect_refusal("sm_scale: must be set to a finite value",
                 [](arguments& a) { a.sm_scale = limits::infinity(); });
  expect_refusal("lse_base: must be e or two", [](arguments& a) { a.lse_base = static_cast<lse_base>(2); });
  expect_refusal("shard.ranks: must be from 1 to 2^30", [](arguments& a) { a.shard.ranks = 0; });
  expect_refusal("shard.rank: must be from 0 to shard.ranks - 1", [](arguments& a) { a.shard.rank = -1; });
  expect_refusal("shard.rank: must be from 0 to shard.ranks - 1",
                 [](arguments& a) { a.shard.rank = a.shard.ranks; });
  if (config().logit_cap) {
    const std::string message = "logit_cap: must be positive and finite in a config with logit_cap = true";
    expect_refusal(message, [](arguments& a) { a.logit_cap = 0; });
    expect_refusal(message, [](arguments& a) { a.logit_cap = limits::infinity(); });
    expect_refusal(message, [](arguments& a) { a.logit_cap = limits::quiet_NaN(); });
  } else {
    expect_refusal("logit_cap: needs a config with logit_cap = true", [](arguments& a) { a.logit_cap = 30; });
  }
}

TEST_P(Refusals, InterleaveAndWindow) {
  const std::string range = "shard.interleave: must be at least 1, and times shard.ranks at most 2^30";
  expect_refusal(range, [](arguments& a) { a.shard.interleave = 0; });
  expect_refusal(range, [](arguments& a) { a.shard = {0, 2, a.shard.lengths, (1 << 29) + 1}; });
  if (!config().any_mask) {
    expect_refusal("shard.interleave: must equal Config::shard_interleave",
                   [](arguments& a) { a.shard = {0, 2, a.shard.lengths, 2}; });
    expect_refusal("window: needs a config with sliding_window = true", [](arguments& a) { a.window = 8; });
    return;
  }
  expect_refusal("window: must be from 0 to 2^30", [](arguments& a) { a.window = -1; });
  expect_refusal("window: must be from 0 to 2^30", [](arguments& a) { a.window = (1 << 30) + 1; });
  expect_refusal("window: cannot be used with a shard", [](arguments& a) { a.window = 8; });
  expect_refusal("window: needs the causal mask", [](arguments& a) {
    a.window = 8;
    a.causal = false;
  });
}

TEST_P(WorkspaceRefusals, ShortNullOrMisaligned) {
  expect_refusal(
      "workspace_bytes: must be at least what workspace_size reports",
      [](arguments& a) { --a.workspace_bytes; }, status_code::workspace_too_small);
  expect_refusal("workspace: must not be null", [](arguments& a) { a.workspace = nullptr; });
  expect_refusal("workspace: must be aligned to 16 bytes", [](arguments& a) { shift(a.workspace, 8); });
}

/// Runs only where the tests above cannot.
class NoDevice : public testing::TestWithParam<const config*> {};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(NoDevice);
INSTANTIATE_TEST_SUITE_P(, NoDevice,
                         testing::ValuesIn(machine().absent.empty() ? std::vector<const config*>{}
                                                                    : configs()),
                         testing::PrintToStringParamName());

TEST_P(NoDevice, IsAStatus) {
  arguments sizes;
  sizes.heads = GetParam()->heads == dynamic ? 16 : GetParam()->heads;
  sizes.splits = GetParam()->splits == dynamic ? automatic : GetParam()->splits;
  std::size_t bytes = 0;
  const status refused = GetParam()->workspace_size(sizes, bytes);
  EXPECT_EQ(refused.code, status_code::unsupported_device) << refused.message();
}

}  // namespace
}  // namespace mla::test
