// mla.decode and mla.validate.
#pragma once

#include <cstdint>

#include "cache.hpp"
#include "mla/schedule/thresholds.hpp"

namespace mla::python {

/// Reads three arguments: the rows, their rope part unless they hold it, and the scale.
template <class Config>
void read_query(call& from, decode_args<Config>& args) {
  using type = const typename Config::query;
  const argument q = from.tensor("q");
  const argument rope = from.optional_tensor("q.rope");
  q.expect<type>({any, any, Config::latent + (rope ? 0 : Config::rope)},
                 rope ? "tokens, heads, latent" : "tokens, heads, latent + rope");
  args.tokens = q.size(0);
  args.heads = q.size(1);
  if (rope) rope.expect<type>({args.tokens, args.heads, Config::rope}, "tokens, heads, rope");
  args.q.latent = q.rows<type>();
  args.q.rope = rope ? rope.rows<type>() : q.rows<type>(Config::latent * sizeof(type));
  args.q.scale = from.optional_tensor("q_scale").scalar();
}

/// Two dimensions, with contiguous rows.
inline argument read_table(call& from, const char* name, std::int64_t rows, const char* layout) {
  const argument table = from.table(name);
  table.expect<std::int32_t>({rows, any}, layout);
  table.expect_rows(sizeof(std::int32_t));
  return table;
}

/// Reads two arguments: the lists and their lengths.
inline top_k read_lists(call& from, int tokens, const cache_names& names = {}) {
  const argument slots = read_table(from, names.slots, tokens, "tokens, k");
  return {slots.data<std::int32_t>(), slots.size(1), slots.strides()[0],
          from.optional_table(names.lengths).array<std::int32_t>({tokens}, "tokens")};
}

// Each kind of table reads four arguments and returns the number of requests.

inline int read_pages(call& from, page_list& pages, int /*tokens*/) {
  const argument indptr = from.table("pages.indptr");
  pages.indptr = indptr.array<std::int32_t>({any}, "batch + 1");
  const int batch = indptr.size(0) - 1;
  if (batch < 0) indptr.refuse("batch + 1 offsets", "none");
  const argument indices = from.table("pages.indices");
  pages.indices = indices.array<std::int32_t>({any}, "page ids");
  pages.index_count = indices.count();
  if (pages.index_count == 0) pages.indices = nullptr;
  pages.last_page_len = from.optional_table("pages.last_page_len").array<std::int32_t>({batch}, "batch");
  from.optional_tensor("unused");
  return batch;
}

inline int read_pages(call& from, block_table& pages, int /*tokens*/) {
  const argument table = read_table(from, "pages.table", any, "batch, pages");
  pages.table = table.data<std::int32_t>();
  pages.width = table.size(1);
  pages.stride = table.strides()[0];
  pages.lengths = from.table("pages.lengths").array<std::int32_t>({table.size(0)}, "batch");
  from.optional_tensor("unused");
  from.optional_tensor("unused");
  return table.size(0);
}

inline int read_pages(call& from, top_k& pages, int tokens) {
  pages = read_lists(from, tokens);
  from.optional_tensor("unused");
  from.optional_tensor("unused");
  return tokens;
}

inline int read_pages(call& from, top_k_positions& pages, int tokens) {
  const top_k lists = read_lists(from, tokens);
  const argument table = read_table(from, "pages.table", any, "requests, pages");
  pages = {.positions = lists.slots,
           .k = lists.k,
           .stride = lists.stride,
           .lengths = lists.lengths,
           .table = table.data<std::int32_t>(),
           .table_rows = table.size(0),
           .table_width = table.size(1),
           .table_stride = table.strides()[0],
           .requests = from.optional_table("pages.requests").array<std::int32_t>({tokens}, "tokens")};
  return tokens;
}

/// `Rows` names the one GPU kernel that this library holds, unless the config's tile does.
template <int Rows, class Config>
status attend(const decode_args<Config>& args, const call& from) {
#if MLA_GPU
  if constexpr (Rows == automatic) {
    return mla::decode(args, from.executor());
  } else {
    // With no token, any library will do.
    return args.tokens == 0 ? mla::check(args) : detail::decode_with_rows<Rows>(args, from.executor());
  }
#else
  return cpu::decode(args, from.executor());
#endif
}

/// Reads the `values` of `decode` in _api.py.
template <class Config, int Rows = automatic>
void decode(call& from) {
  decode_args<Config> args;
  read_query(from, args);
  args.cache = read_cache<Config, access::read>(from);
  args.batch = read_pages(from, args.pages, args.tokens);
  args.qo_indptr = from.optional_table("qo_indptr").array<std::int32_t>({args.batch + 1}, "batch + 1");
  if (args.qo_indptr == nullptr && !detail::shares_tokens_evenly(args)) {
    throw error{"ValueError", "q: expected the same number of tokens for each of " +
                                  std::to_string(args.batch) + " requests, or else qo_indptr, got " +
                                  std::to_string(args.tokens) + " tokens"};
  }
  args.shard.lengths = from.optional_table("shard.lengths").array<std::int32_t>({args.batch}, "batch");
  args.sinks = from.optional_tensor("sinks").array<float>({args.heads}, "heads");
  if constexpr (detail::has_extra<Config>) {
    args.extra.cache = read_cache<detail::extra_config<Config>, access::read>(from, extra_names);
    args.extra.pages = read_lists(from, args.tokens, extra_names);
  }

  using output = typename Config::output;
  const argument out = from.tensor("out");
  out.expect<output>({args.tokens, args.heads, Config::latent}, "tokens, heads, latent");
  args.out = out.rows<output>();
  args.lse = from.optional_tensor("lse").array<float>({args.tokens, args.heads}, "tokens, heads");

  args.shard.rank = from.integer("shard.rank");
  args.shard.ranks = from.integer("shard.ranks");
  args.shard.interleave = from.integer("shard.interleave");
  args.window = from.integer("window");
  args.sm_scale = from.real("sm_scale");
  args.logit_cap = from.real("logit_cap");
  args.causal = from.flag("causal");
  args.splits = from.integer("num_splits");
  args.batch_invariant = from.flag("batch_invariant");
  args.lse_base = from.flag("lse_base") ? lse_base::two : lse_base::e;

  if (from.flag("validate")) {
    raise_unless_ok(backend::validate(args, from.executor()));
    return;
  }
  from.provide_workspace(args);
  raise_unless_ok(attend<Rows>(args, from));
}

}  // namespace mla::python
