// A config and its arguments as run-time values. instance.cpp, compiled once for each line of configs.cmake,
// turns them back into types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "mla/core/status.hpp"
#include "mla/reference/call.hpp"
#include "support/backend.hpp"

namespace mla::test {

/// `own` is any under test/formats/.
enum class format {
  bf16,
  fp16,
  fp32,
  fp8_e4m3fn,
  fp8_e4m3fnuz,
  mxfp4,
  ds_v32,
  ds_v4,
  ds_v4_fnuz,
  ds_v41,
  ds_v41_fp4,
  own
};
enum class table { page_list, block_table, top_k, top_k_positions };
enum class entry { decode, decode_partials, reduce, check, validate };

/// mla::tensor without its type. Strides count elements, as there.
struct plane {
  void* data = nullptr;
  std::int64_t outer_stride = 0;
  std::int64_t inner_stride = 0;
  std::int64_t element_bytes = 1;

  [[nodiscard]] std::uint8_t* row(std::int64_t outer, std::int64_t inner) const {
    return static_cast<std::uint8_t*>(data) +
           (((outer * outer_stride) + (inner * inner_stride)) * element_bytes);
  }
};

/// decode_args::extra. Its scale is the first cache's.
struct extra_arguments {
  plane latent;
  plane rope;
  plane block_scales;
  int pages = 0;
  int page_size = 1;
  mla::top_k top_k;
  bool drops_scale = false;
};

/// decode_args of any config. Only the config's own kind of table is used.
struct arguments {
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  plane q_latent;
  plane q_rope;
  const float* q_scale = nullptr;
  const std::int32_t* qo_indptr = nullptr;

  plane latent;
  plane rope;
  plane block_scales;
  int pages = 0;
  int page_size = 0;
  const float* cache_scale = nullptr;
  mla::page_list page_list;
  mla::block_table block_table;
  mla::top_k top_k;
  mla::top_k_positions top_k_positions;
  context_shard shard;

  plane out;
  float* lse = nullptr;
  mla::lse_base lse_base = mla::lse_base::e;
  float sm_scale = 0;
  bool causal = true;
  float logit_cap = 0;
  const float* sinks = nullptr;
  int splits = automatic;
  bool batch_invariant = false;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  int window = 0;
  extra_arguments extra;
};

/// One of the up to three parts of a row.
struct row_part {
  std::int64_t bytes = 0;
  std::int64_t element_bytes = 1;
};

struct row_parts {
  row_part latent;
  row_part rope;
  row_part scales;
};

struct row_bytes {
  std::uint8_t* latent;
  std::uint8_t* rope;
  std::uint8_t* scales;
};

/// How the suite stores a row of q, of the cache or of the output.
struct row_format {
  row_parts parts;
  bool scales_apart = false;  ///< in a tensor of their own, even in a packed cache
  std::uint8_t poison = 0;    ///< a byte that reads as NaN, or makes its row NaN, if the format has one
  /// Rounds the latent and then the rope values. With `exact`, every block scale is a power of two.
  std::function<void(std::span<const float> values, bool exact, row_bytes to)> encode;
};

struct config {
  const char* name;
  format query;
  format cache;
  format output;
  table paging;
  int latent;
  int rope;
  int heads;  // these three may be mla::dynamic
  int page_size;
  int splits;
  bool fast;
  bool logit_cap;
  bool any_mask;  // whether it takes a window, and shards of any interleave
  row_format cache_row;
  std::optional<detail::oracle::number> cache_element;  // of the latent part, unless it is a format's own

  status (*call)(entry which, const arguments& args, const backend::stream& queue);
  status (*workspace_size)(const arguments& args, std::size_t& bytes);
  detail::oracle::call (*for_reference)(const arguments& args);
  std::optional<format> extra_cache{};

  [[nodiscard]] int width() const { return latent + rope; }
  [[nodiscard]] bool block_scaled() const { return cache_row.parts.scales.bytes > 0; }
  [[nodiscard]] bool sparse() const { return paging == table::top_k || positions(); }
  [[nodiscard]] bool positions() const { return paging == table::top_k_positions; }
  /// The values of the latent part that have the type `cache_element`.
  [[nodiscard]] int coded() const {
    return cache == format::ds_v4 || cache == format::ds_v4_fnuz ? 448 : latent;
  }
};

/// Those that are linked into this program. Complete once main() has begun.
inline std::vector<const config*>& configs() {
  static std::vector<const config*> all;
  return all;
}

}  // namespace mla::test
