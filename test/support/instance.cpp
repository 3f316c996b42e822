// Instantiates the entry points of one config for the back end of this compiler, and registers them.
// The TEST_ macros hold one line of configs.cmake. A translation unit may include this for several lines.
#include "mla/check/decode.hpp"
#include "support/config.hpp"
#include "support/values.hpp"

#ifdef TEST_OWN_FORMAT
#include TEST_OWN_FORMAT
#include "support/own_format.hpp"
#endif

#if MLA_GPU
#include "mla/device/decode.hpp"
#include "mla/device/validate.hpp"
#else
#include "mla/cpu/decode.hpp"
#include "mla/cpu/validate.hpp"
#endif

#define TEST_QUOTE(name) #name
#define TEST_STRING(name) TEST_QUOTE(name)
#define TEST_PASTE(first, second) first##second
#define TEST_JOIN(first, second) TEST_PASTE(first, second)
#define TEST_NAMESPACE TEST_JOIN(of_, TEST_NAME)

namespace mla::test {

using fp32 = float;

// Outside the unnamed namespace, so that profilers and sanitizers show a kernel's config by name.
struct TEST_NAME : default_config {
  using query = mla::TEST_QUERY;
  using cache = TEST_CACHE;
  using output = TEST_OUTPUT;
  using paging = mla::TEST_PAGING;
  static constexpr int latent = TEST_LATENT;
  static constexpr int rope = TEST_ROPE;
  static constexpr int heads = TEST_HEADS;
  static constexpr int page_size = TEST_PAGE_SIZE;
  static constexpr int splits = TEST_SPLITS;
  static constexpr mla::precision precision = mla::precision::TEST_PRECISION;
  static constexpr bool logit_cap = TEST_LOGIT_CAP;
  static constexpr bool sliding_window = TEST_ANY_MASK;
  static constexpr int shard_interleave = sliding_window ? dynamic : 1;
#ifdef TEST_EXTRA
  using extra_cache = TEST_EXTRA;
#endif
  static constexpr tile gfx942_tile{TEST_TOKENS, TEST_ROWS, TEST_WAVES, TEST_STAGES};
  static constexpr tile gfx950_tile = gfx942_tile;
  static constexpr tile sm_90a_tile{.rows = TEST_ROWS, .stages = TEST_STAGES == automatic ? automatic : 2};
};

namespace TEST_NAMESPACE {
namespace {

using this_config = TEST_NAME;

template <class T>
void assign(tensor<T>& to, const plane& from) {
  to = {static_cast<T*>(from.data), from.outer_stride, from.inner_stride};
}

decode_args<this_config> typed(const arguments& from) {
  decode_args<this_config> to;
  to.batch = from.batch;
  to.tokens = from.tokens;
  to.heads = from.heads;
  assign(to.q.latent, from.q_latent);
  assign(to.q.rope, from.q_rope);
  to.q.scale = from.q_scale;
  to.qo_indptr = from.qo_indptr;
  assign(to.cache.latent, from.latent);
  assign(to.cache.rope, from.rope);
  assign(to.cache.block_scales, from.block_scales);
  to.cache.pages = from.pages;
  to.cache.page_size = from.page_size;
  to.cache.scale = from.cache_scale;
  to.pages = from.TEST_PAGING;
  to.shard = from.shard;
  assign(to.out, from.out);
  to.lse = from.lse;
  to.lse_base = from.lse_base;
  to.sm_scale = from.sm_scale;
  to.causal = from.causal;
  to.logit_cap = from.logit_cap;
  to.sinks = from.sinks;
  to.splits = from.splits;
  to.batch_invariant = from.batch_invariant;
  to.workspace = from.workspace;
  to.workspace_bytes = from.workspace_bytes;
  to.window = from.window;
#ifdef TEST_EXTRA
  assign(to.extra.cache.latent, from.extra.latent);
  assign(to.extra.cache.rope, from.extra.rope);
  assign(to.extra.cache.block_scales, from.extra.block_scales);
  to.extra.cache.pages = from.extra.pages;
  to.extra.cache.page_size = from.extra.page_size;
  to.extra.cache.scale = from.extra.drops_scale ? nullptr : from.cache_scale;
  to.extra.pages = from.extra.top_k;
#endif
  return to;
}

#if MLA_GPU
namespace api = mla;
mla::stream where(const backend::stream& queue) { return static_cast<mla::stream>(queue.handle()); }
#else
namespace api = mla::cpu;
int where(const backend::stream& queue) { return queue.threads(); }
#endif

status call(entry which, const arguments& untyped, const backend::stream& queue) {
  const decode_args<this_config> args = typed(untyped);
  switch (which) {
    case entry::decode:
      return api::decode(args, where(queue));
    case entry::decode_partials:
      return api::decode_partials(args, where(queue));
    case entry::reduce:
      return api::reduce(args, where(queue));
    case entry::check:
      return api::check(args);
    default:
      return api::validate(args, where(queue));
  }
}

status size_workspace(const arguments& args, std::size_t& bytes) {
  return api::workspace_size(typed(args), bytes);
}

detail::oracle::call for_reference(const arguments& args) { return detail::oracle::describe(typed(args)); }

bool enrol() noexcept {
#ifdef TEST_OWN_FORMAT
  constexpr format cache = format::own;
  const row_format cache_row = describe_own<this_config>();
#else
  constexpr format cache = format::TEST_CACHE;
  const row_format cache_row = describe_shipped(cache, this_config::latent, this_config::rope);
#endif
#ifdef TEST_EXTRA
  constexpr format extra_cache = format::TEST_EXTRA;
#else
  constexpr std::nullopt_t extra_cache = std::nullopt;
#endif
  static const config entry_points{TEST_STRING(TEST_NAME),
                                   format::TEST_QUERY,
                                   cache,
                                   format::TEST_OUTPUT,
                                   table::TEST_PAGING,
                                   this_config::latent,
                                   this_config::rope,
                                   this_config::heads,
                                   this_config::page_size,
                                   this_config::splits,
                                   this_config::precision == precision::fast,
                                   this_config::logit_cap,
                                   this_config::sliding_window,
                                   cache_row,
                                   known_type<detail::row_layout<this_config>::latent_type>(),
                                   call,
                                   size_workspace,
                                   for_reference,
                                   extra_cache};
  configs().push_back(&entry_points);
  return true;
}

[[maybe_unused]] const bool enrolled = enrol();

}  // namespace
}  // namespace TEST_NAMESPACE
}  // namespace mla::test
