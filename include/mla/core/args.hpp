// The run-time arguments of a decode call, the same for every back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/core/cache.hpp"
#include "mla/core/config.hpp"
#include "mla/core/tensor.hpp"

namespace mla {

enum class lse_base { e, two };

/// q as [tokens, heads, latent] and [tokens, heads, rope].
template <class T>
struct query_view {
  tensor<const T> latent{};
  tensor<const T> rope{};
  const float* scale = nullptr;  ///< one value, read on the device; null means 1
};

/// Context parallelism: token t of each request is cached on rank t / interleave % ranks, and the page table
/// lists only this rank's tokens. Only the causal mask needs to know.
struct context_shard {
  int rank = 0;
  int ranks = 1;
  const std::int32_t* lengths = nullptr;  ///< [batch]: tokens on all ranks together
  int interleave = 1;  ///< tokens that go to a rank in one turn; see Config::shard_interleave
};

namespace detail {

/// A second cache, with a list of its rows for each query token. One softmax spans the rows of both caches.
template <class Format, class Paging>
struct extra_rows {
  cache_view<Format> cache{};  ///< its `scale` must be the first cache's pointer; its page size is its own
  Paging pages{};
};

template <class Paging>
struct extra_rows<void, Paging> {};

}  // namespace detail

/// Pointers are in the memory of the back end that is called. The rows of q, out and the cache's latent and
/// rope planes start on 16-byte boundaries.
template <class Config = default_config>
struct decode_args {
  int batch = 0;   ///< requests. With top_k paging each query token is a request, so batch == tokens.
  int tokens = 0;  ///< query tokens in q, out and lse, padding included
  int heads = Config::heads;

  query_view<typename Config::query> q{};
  /// [batch + 1]: request b owns query tokens qo_indptr[b] to qo_indptr[b + 1] - 1, and those from
  /// qo_indptr[batch] on are padding. Null means that each request owns tokens / batch of them.
  const std::int32_t* qo_indptr = nullptr;
  cache_view<typename Config::cache> cache{};
  typename Config::paging pages{};
  context_shard shard{};

  tensor<typename Config::output> out{};  ///< [tokens, heads, latent]
  float* lse = nullptr;                   ///< [tokens, heads], contiguous; optional
  mla::lse_base lse_base = mla::lse_base::e;

  float sm_scale = detail::not_a_number;  ///< must be set: a wrong default would be silent
  bool causal = true;                     ///< of Q query tokens and L cached, query i sees tokens 0 to L-Q+i
  float logit_cap = 0;                    ///< with Config::logit_cap: s becomes cap * tanh(s / cap)
  /// [heads], optional: out is scaled by 1 / (1 + exp(sink - lse)), and lse is not.
  const float* sinks = nullptr;

  /// The most parts that a request is cut into, or `automatic` to balance the batch over the device.
  int splits = Config::splits == dynamic ? automatic : Config::splits;
  bool batch_invariant = false;  ///< a request's bits do not depend on the rest of the batch

  void* workspace = nullptr;  ///< 16-byte aligned; needs no initialisation and keeps nothing between calls
  std::size_t workspace_bytes = 0;

  /// With Config::sliding_window: a query token sees its last so many tokens, itself included, or with 0 all.
  /// The table's entries for pages that no query token sees are never followed.
  int window = 0;

  // Not [[no_unique_address]]: with that, nvcc 13.0 doubles the size of an empty one's struct on the device.
  detail::extra_rows<typename Config::extra_cache, typename Config::paging> extra{};
};

namespace detail {

template <class Config>
MLA_HOST_DEVICE constexpr int heads_of(const decode_args<Config>& args) {
  return constant_or<Config::heads>(args.heads);
}

/// The most parts that a request has if it is cut by its own length alone, or else `automatic`.
template <class Config>
constexpr int own_parts_limit(const decode_args<Config>& args) {
  return args.batch_invariant && args.splits == automatic ? default_invariant_parts : args.splits;
}

MLA_HOST_DEVICE float scale_or_one(const float* scale) { return scale != nullptr ? *scale : 1.0F; }

}  // namespace detail
}  // namespace mla
