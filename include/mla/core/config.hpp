// The compile-time choices of a decode call.
#pragma once

#include <type_traits>

#include "mla/core/numbers.hpp"
#include "mla/core/platform.hpp"

namespace mla {

/// A head count, page size, split count or interleave that the arguments give at run time.
inline constexpr int dynamic = -1;

/// A split count or tile field that the library chooses.
inline constexpr int automatic = 0;

/// `fast` allows the kernels to round q and the probabilities to fp8 where the cache is fp8.
enum class precision { accurate, fast };

/// The shape of one workgroup's main loop.
struct tile {
  int tokens = automatic;  ///< cache tokens per step
  int rows = automatic;    ///< query rows (heads x query tokens) that share one read of the cache
  int waves = automatic;   ///< waves (warps) in the workgroup
  int stages = automatic;  ///< steps in the load pipeline
  /// On AMD, whether loads tell the caches that a row is read once. Hopper decides that for each piece.
  bool non_temporal = false;
};

struct page_list;

/// Derive from this and name the fields that differ:
///
///     struct my_config : mla::default_config {
///       using cache = mla::fp8_e4m3fn;
///       static constexpr int heads = 16;
///     };
struct default_config {
  using query = bf16;        ///< bf16, fp16 or either fp8
  using cache = bf16;        ///< bf16, fp16, either fp8, or a format of format/formats.hpp
  using output = bf16;       ///< bf16, fp16 or float
  using paging = page_list;  ///< page_list, block_table, top_k or top_k_positions

  static constexpr int latent = 512;
  static constexpr int rope = 64;
  static constexpr int heads = dynamic;
  static constexpr int page_size = dynamic;
  static constexpr int splits = dynamic;  ///< also `automatic`

  static constexpr mla::precision precision = mla::precision::accurate;
  static constexpr bool logit_cap = false;       ///< whether the kernels apply decode_args::logit_cap
  static constexpr bool sliding_window = false;  ///< whether the kernels apply decode_args::window
  static constexpr int shard_interleave = 1;     ///< context_shard::interleave, or `dynamic`

  /// The format of decode_args::extra, a second cache in the same softmax, or void for none. It needs top_k.
  using extra_cache = void;

  static constexpr tile gfx942_tile{};
  static constexpr tile gfx950_tile{};
  static constexpr tile sm_90a_tile{};
};

namespace detail {

inline constexpr int max_heads = 256;
inline constexpr int max_splits = 1024;
inline constexpr int default_invariant_parts = 32;
inline constexpr int max_length = 1 << 30;  // of one request, in tokens

template <class Config>
inline constexpr bool has_extra = !std::is_void_v<typename Config::extra_cache>;

/// Whether a row's format depends on the cache that it comes from.
template <class Config>
inline constexpr bool has_two_formats =
    has_extra<Config> && !std::is_same_v<typename Config::extra_cache, typename Config::cache>;

/// Describes the rows of the second cache, or with none those of the first.
template <class Config>
struct extra_config : Config {
  using cache = std::conditional_t<has_extra<Config>, typename Config::extra_cache, typename Config::cache>;
  using extra_cache = void;
  static constexpr int page_size = dynamic;
};

/// The config's constant, or else the run-time value.
template <int Constant>
MLA_HOST_DEVICE constexpr int constant_or(int value) {
  return Constant == dynamic ? value : Constant;
}

/// The tile that a config asks for on a target, `automatic` fields and all.
template <class Config, target Target>
inline constexpr tile requested_tile = Target == target::gfx942   ? Config::gfx942_tile
                                       : Target == target::gfx950 ? Config::gfx950_tile
                                                                  : Config::sm_90a_tile;

constexpr bool is_automatic(tile shape) {
  return shape.tokens == automatic && shape.rows == automatic && shape.waves == automatic &&
         shape.stages == automatic;
}

}  // namespace detail
}  // namespace mla
