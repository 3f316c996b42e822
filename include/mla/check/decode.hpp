// The rules that the host can check without reading device memory. Every back end applies them first.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "mla/core/args.hpp"
#include "mla/core/rules.hpp"
#include "mla/format/formats.hpp"
#include "mla/paging/tables.hpp"
#include "mla/work/request.hpp"

namespace mla::detail {

inline constexpr int max_output_rows = 1 << 30;
inline constexpr int max_partial_rows = 1 << 25;  // 64 GiB of workspace

/// The fields that describe the cache.
template <class Config>
constexpr void check_row_config() {
  static_assert(cache_format<typename Config::cache>,
                "Config::cache must be a format with every member that format/format.hpp lists.");
  static_assert(
      value_row_of<typename Config::cache>.rotated == 0 || (Config::latent == 512 && Config::rope == 0),
      "A cache of V4 or V4.1 needs Config::latent = 512 and Config::rope = 0: the value is the whole row.");
  static_assert(Config::latent == 256 || Config::latent == 512, "Config::latent must be 256 or 512.");
  static_assert(Config::rope == 0 || Config::rope == 32 || Config::rope == 64,
                "Config::rope must be 0, 32 or 64.");
  static_assert(Config::page_size == dynamic || Config::page_size >= 1,
                "Config::page_size must be mla::dynamic or at least 1.");
}

/// Its result type is deduced, so that a compiler gives these sentences before any other error.
template <class Config>
constexpr auto check_config() {
  using query = typename Config::query;
  using cache = typename format<typename Config::cache>::latent_type;
  static_assert(half_float<query> || fp8_float<query>, "Config::query must be bf16, fp16 or an fp8 type.");
  static_assert(wide_float<typename Config::output>, "Config::output must be bf16, fp16 or float.");
  static_assert(!(half_float<query> && half_float<cache>) || std::is_same_v<query, cache>,
                "A 16-bit query and a 16-bit cache must have the same type.");
  check_row_config<Config>();
  static_assert(page_table<typename Config::paging>,
                "Config::paging must be page_list, block_table, top_k or top_k_positions.");
  static_assert(!Config::sliding_window || !paging_of<Config>::per_query_token,
                "Config::sliding_window needs page_list or block_table: a sparse list is its own window.");
  static_assert(!has_extra<Config> || std::is_same_v<typename Config::paging, top_k>,
                "Config::extra_cache needs top_k paging: for other tables, merge the results of two calls.");
  static_assert(
      !has_extra<Config> || joins<typename Config::cache, typename Config::extra_cache>,
      "Config::extra_cache must be void, Config::cache, ds_v4 beside ds_v4_fnuz, or ds_v41_fp4 beside "
      "ds_v41.");
  static_assert(!has_two_formats<Config> || !std::is_same_v<query, fp16>,
                "Caches of two formats need a bf16 or fp8 query.");
  static_assert(Config::shard_interleave == dynamic || Config::shard_interleave >= 1,
                "Config::shard_interleave must be mla::dynamic or at least 1.");
  static_assert(Config::heads == dynamic || (Config::heads >= 1 && Config::heads <= max_heads),
                "Config::heads must be mla::dynamic or from 1 to 256.");
  static_assert(Config::splits >= dynamic && Config::splits <= max_splits,
                "Config::splits must be mla::dynamic, mla::automatic or from 1 to 1024.");
}

/// A stride over a dimension of size 1 is never used, and frameworks put anything there.
template <class T>
bool strides_are_multiples(const tensor<T>& view, std::int64_t outer, std::int64_t inner,
                           std::int64_t bytes) {
  constexpr auto size = static_cast<std::int64_t>(sizeof(T));
  return (outer <= 1 || view.outer_stride % (bytes / size) == 0) &&
         (inner <= 1 || view.inner_stride % (bytes / size) == 0);
}

/// One stride of 0 broadcasts. With two, they were left out.
template <class T>
status check_strides_set(const tensor<T>& view, std::int64_t rows, const char* name) {
  return require(rows <= 1 || view.outer_stride != 0 || view.inner_stride != 0, name,
                 "must have a stride that is not 0");
}

template <class T>
status check_rows(const tensor<T>& view, std::int64_t outer, std::int64_t inner, const char* name) {
  if (outer == 0) return {};
  return first_failure({require(view.data != nullptr, name, "must not be null"),
                        require(is_aligned(view.data, 16), name, "must be aligned to 16 bytes"),
                        require(strides_are_multiples(view, outer, inner, 16), name,
                                "must have strides that are multiples of 16 bytes"),
                        check_strides_set(view, outer * inner, name)});
}

/// Whether no two rows of `width` elements share memory, for tensors laid out in either order of dimensions.
template <class T>
bool rows_are_disjoint(const tensor<T>& view, std::int64_t outer, std::int64_t inner, std::int64_t width) {
  const auto nests = [width](std::int64_t count, std::int64_t stride, std::int64_t repeats,
                             std::int64_t step) {
    const std::int64_t span = ((count - 1) * std::abs(stride)) + width;
    return (count <= 1 || std::abs(stride) >= width) && (repeats <= 1 || std::abs(step) >= span);
  };
  return outer == 0 || nests(inner, view.inner_stride, outer, view.outer_stride) ||
         nests(outer, view.outer_stride, inner, view.inner_stride);
}

template <class Config, access Access>
status check_cache(const cache_view<typename Config::cache, Access>& cache) {
  using layout = row_layout<Config>;
  const bool has_scales = layout::scale_count > 0 && cache.pages > 0;
  return first_failure({
      require(cache.pages >= 0, "cache.pages", "must not be negative"),
      require(cache.page_size >= 1, "cache.page_size", "must be at least 1"),
      require(Config::page_size == dynamic || cache.page_size == Config::page_size, "cache.page_size",
              "must equal Config::page_size"),
      check_rows(cache.latent, cache.pages, cache.page_size, "cache.latent"),
      check_rows(cache.rope, Config::rope == 0 ? 0 : cache.pages, cache.page_size, "cache.rope"),
      check_array(has_scales ? cache.block_scales.data : nullptr, has_scales, "cache.block_scales"),
      check_strides_set(cache.block_scales, has_scales ? std::int64_t{cache.pages} * cache.page_size : 0,
                        "cache.block_scales"),
      // Kernels load such scales by words.
      require(!has_scales || value_row_of<typename Config::cache>.rotated == 0 ||
                  strides_are_multiples(cache.block_scales, cache.pages, cache.page_size, 4),
              "cache.block_scales", "must have strides that are multiples of 4 bytes"),
      check_array(cache.scale, false, "cache.scale"),
  });
}

/// All that the size of the workspace depends on.
template <class Config>
constexpr status check_sizes(const decode_args<Config>& args) {
  check_config<Config>();
  const int most_parts = own_parts_limit(args);
  return first_failure({
      require(args.batch >= 0 && args.batch <= max_output_rows, "batch", "must be from 0 to 2^30"),
      require(args.tokens >= 0, "tokens", "must not be negative"),
      require(args.heads >= 1 && args.heads <= max_heads, "heads", "must be from 1 to 256"),
      require(Config::heads == dynamic || args.heads == Config::heads, "heads", "must equal Config::heads"),
      require(std::int64_t{args.tokens} * args.heads <= max_output_rows, "tokens",
              "times heads must be at most 2^30"),
      require(args.splits >= 0 && args.splits <= max_splits, "splits",
              "must be mla::automatic or from 1 to 1024"),
      require(
          std::int64_t{args.tokens} * args.heads <= max_partial_rows / max(most_parts, 1) || most_parts <= 1,
          "splits", "times tokens times heads must be at most 2^25"),
      require(Config::splits == dynamic || args.splits == Config::splits, "splits",
              "must equal Config::splits"),
  });
}

/// Tokens with no request do not count as padding, or a forgotten `batch` would give zeros and success.
template <class Config>
constexpr bool shares_tokens_evenly(const decode_args<Config>& args) {
  return args.batch == 0 ? args.tokens == 0 : args.tokens % args.batch == 0;
}

template <class Config>
status check_queries(const decode_args<Config>& args) {
  constexpr bool sparse = paging_of<Config>::per_query_token;
  return first_failure({
      require(!sparse || args.batch == args.tokens, "batch", "must equal tokens with top_k paging"),
      require(!sparse || args.qo_indptr == nullptr, "qo_indptr", "must be null with top_k paging"),
      require(shares_tokens_evenly(args) || args.qo_indptr != nullptr, "tokens",
              "must be a multiple of batch where qo_indptr is null"),
      check_array(args.qo_indptr, false, "qo_indptr"),
      check_rows(args.q.latent, args.tokens, args.heads, "q.latent"),
      check_rows(args.q.rope, Config::rope == 0 ? 0 : args.tokens, args.heads, "q.rope"),
      check_array(args.q.scale, false, "q.scale"),
  });
}

template <class Config>
status check_options(const decode_args<Config>& args) {
  const context_shard& shard = args.shard;
  const bool masks = args.causal && !paging_of<Config>::per_query_token;
  return first_failure({
      require(std::isfinite(args.sm_scale), "sm_scale", "must be set to a finite value"),
      require(Config::logit_cap || args.logit_cap == 0, "logit_cap", "needs a config with logit_cap = true"),
      require(!Config::logit_cap || (args.logit_cap > 0 && std::isfinite(args.logit_cap)), "logit_cap",
              "must be positive and finite in a config with logit_cap = true"),
      require(args.lse_base == lse_base::e || args.lse_base == lse_base::two, "lse_base", "must be e or two"),
      check_array(args.sinks, false, "sinks"),
      require(shard.ranks >= 1 && shard.ranks <= max_length, "shard.ranks", "must be from 1 to 2^30"),
      require(shard.rank >= 0 && shard.rank < shard.ranks, "shard.rank", "must be from 0 to shard.ranks - 1"),
      check_array(shard.lengths, masks && shard.ranks > 1 && args.batch > 0, "shard.lengths"),
      require(shard.interleave >= 1 && std::int64_t{shard.interleave} * shard.ranks <= max_length,
              "shard.interleave", "must be at least 1, and times shard.ranks at most 2^30"),
      require(Config::shard_interleave == dynamic || shard.interleave == Config::shard_interleave ||
                  shard.ranks == 1,
              "shard.interleave", "must equal Config::shard_interleave"),
  });
}

template <class Config>
status check_window(const decode_args<Config>& args) {
  if (args.window == 0) return {};
  return first_failure({
      require(Config::sliding_window, "window", "needs a config with sliding_window = true"),
      require(args.window > 0 && args.window <= max_length, "window", "must be from 0 to 2^30"),
      require(args.causal, "window", "needs the causal mask"),
      require(args.shard.ranks == 1, "window", "cannot be used with a shard"),
  });
}

/// The second cache and its lists pass the checks of the first, and a failure then takes their name.
inline status of_extra(status result) {
  constexpr std::string_view prefix = "extra.";
  for (const char* name :
       {"extra.cache.pages", "extra.cache.page_size", "extra.cache.latent", "extra.cache.rope",
        "extra.cache.block_scales", "extra.cache.scale", "extra.pages.slots", "extra.pages.k",
        "extra.pages.stride", "extra.pages.lengths"}) {
    if (std::string_view(name).substr(prefix.size()) == result.argument) result.argument = name;
  }
  return result;
}

template <class Config>
status check_extra([[maybe_unused]] const decode_args<Config>& args) {
  if constexpr (has_extra<Config>) {
    const auto& [cache, pages] = args.extra;
    return first_failure({
        of_extra(check_cache<extra_config<Config>>(cache)),
        of_extra(paging_of<Config>::check(pages, args.batch)),
        require(cache.scale == args.cache.scale, "extra.cache.scale",
                "must be the same pointer as cache.scale"),
        require(std::int64_t{args.pages.k} + pages.k <= max_length, "extra.pages.k",
                "plus pages.k must be at most 2^30"),
    });
  } else {
    return {};
  }
}

/// Everything but the workspace and the device.
template <class Config>
status check_arguments(const decode_args<Config>& args) {
  check_config<Config>();
  if (const status sizes = check_sizes(args); !sizes.ok()) return sizes;
  return first_failure({
      check_queries(args),
      check_cache<Config>(args.cache),
      paging_of<Config>::check(args.pages, args.batch),
      require(!paging_of<Config>::has_positions ||
                  std::int64_t{args.cache.pages} * args.cache.page_size <= max_int,
              "cache.pages", "times cache.page_size must be below 2^31 with top_k_positions"),
      check_rows(args.out, args.tokens, args.heads, "out"),
      require(rows_are_disjoint(args.out, args.tokens, args.heads, Config::latent), "out",
              "must have strides that keep its rows apart"),
      check_array(args.lse, false, "lse"),
      check_options(args),
      check_window(args),
      check_extra(args),
  });
}

template <class Args>
status check_workspace(const Args& args, std::size_t needed) {
  if (needed == 0) return {};
  if (args.workspace_bytes < needed) {
    return {status_code::workspace_too_small, "workspace_bytes",
            "must be at least what workspace_size reports"};
  }
  return first_failure({require(args.workspace != nullptr, "workspace", "must not be null"),
                        require(is_aligned(args.workspace, 16), "workspace", "must be aligned to 16 bytes")});
}

}  // namespace mla::detail
