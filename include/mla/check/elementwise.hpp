// The rules that the host can check for quantize, append, gather and merge. Every back end applies them
// first.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "mla/check/decode.hpp"
#include "mla/core/append_args.hpp"
#include "mla/core/gather_args.hpp"
#include "mla/core/merge_args.hpp"
#include "mla/core/quantize_args.hpp"
#include "mla/core/quantize_output_args.hpp"

namespace mla::detail {

inline status check_elements(const void* pointer, std::size_t element_bytes, bool needed, const char* name) {
  return first_failure(
      {require(!needed || pointer != nullptr, name, "must not be null"),
       require(is_aligned(pointer, element_bytes), name, "must be aligned to its element type")});
}

inline status check_indices(const index_array& indices, bool needed, const char* name) {
  return check_elements(indices.data(), indices.element_bytes(), needed, name);
}

/// All that the size of the workspace depends on.
template <class In, class Out>
constexpr status check_sizes(const quantize_args<In, Out>& args) {
  return require(args.count >= 0 && args.count <= std::int64_t{1} << 48, "count", "must be from 0 to 2^48");
}

template <class In, class Out>
status check_arguments(const quantize_args<In, Out>& args) {
  if (const status sizes = check_sizes(args); !sizes.ok()) return sizes;
  const auto input = reinterpret_cast<std::uintptr_t>(args.input);
  const auto output = reinterpret_cast<std::uintptr_t>(args.output);
  const auto count = static_cast<std::uintptr_t>(args.count);
  return first_failure({
      check_elements(args.input, sizeof(In), count > 0, "input"),
      check_elements(args.output, sizeof(Out), count > 0, "output"),
      require(output + count <= input || input + (count * sizeof(In)) <= output, "output",
              "must not overlap input"),
      require((args.scale == nullptr) != (args.dynamic_scale == nullptr), "scale",
              "must be set if dynamic_scale is null, and only then"),
      check_array(args.scale, false, "scale"),
      check_array(args.dynamic_scale, false, "dynamic_scale"),
  });
}

template <class T>
status check_matrix(const matrix<T>& view, int rows, const char* name) {
  return check_rows(tensor<T>{view.data, view.stride, 0}, rows, 1, name);
}

/// For a rope part of `width` values.
inline status check_rotary(const rotary_embedding& rotary, int tokens, int width) {
  if (rotary.pairing == rope_pairing::none) {
    return require(rotary.cos.data == nullptr && rotary.sin.data == nullptr, "rotary.pairing",
                   "must be interleaved or halves where rotary.cos and rotary.sin are given");
  }
  const auto check_table = [&](const matrix<const float>& table, const char* name) {
    return first_failure({check_array(table.data, true, name),
                          require(rotary.table_rows == 1 || table.stride >= width / 2, name,
                                  "must have a stride of at least half the rope width")});
  };
  return first_failure({
      require(rotary.pairing == rope_pairing::interleaved || rotary.pairing == rope_pairing::halves,
              "rotary.pairing", "must be none, interleaved or halves"),
      require(width != 0, "rotary.pairing", "must be none in a config with no rope part"),
      check_indices(rotary.positions, tokens > 0, "rotary.positions"),
      require(rotary.table_rows >= 1, "rotary.table_rows", "must be at least 1"),
      check_table(rotary.cos, "rotary.cos"),
      check_table(rotary.sin, "rotary.sin"),
  });
}

template <class Config, class Input>
status check_arguments(const append_args<Config, Input>& args) {
  check_row_config<Config>();
  using layout = row_layout<Config>;
  const auto& cache = args.cache;
  const auto check_apart = [&]<class T>(const tensor<T>& plane, int bytes, const char* name) {
    const int width = bytes / static_cast<int>(sizeof(T));
    return require(rows_are_disjoint(plane, width == 0 ? 0 : cache.pages, cache.page_size, width), name,
                   "must have strides that keep its rows apart");
  };
  return first_failure({
      require(args.tokens >= 0 && args.tokens <= max_length, "tokens", "must be from 0 to 2^30"),
      check_matrix(args.latent, args.tokens, "latent"),
      check_matrix(args.rope, layout::rotated_width == 0 ? 0 : args.tokens, "rope"),
      check_indices(args.slots, args.tokens > 0, "slots"),
      check_cache<Config>(cache),
      check_apart(cache.latent, layout::latent_bytes, "cache.latent"),
      check_apart(cache.rope, layout::rope_bytes, "cache.rope"),
      check_apart(cache.block_scales, layout::padded_scale_bytes, "cache.block_scales"),
      check_rotary(args.rotary, args.tokens, layout::rotated_width),
  });
}

template <class Config, class Output>
status check_arguments(const gather_args<Config, Output>& args) {
  check_row_config<Config>();
  using layout = row_layout<Config>;
  const auto check_written = [&](const matrix<Output>& part, int width, const char* name) {
    const int rows = width == 0 ? 0 : args.tokens;
    return first_failure(
        {check_matrix(part, rows, name),
         require(rows_are_disjoint(tensor<Output>{part.data, part.stride, 0}, rows, 1, width), name,
                 "must have a stride that keeps its rows apart")});
  };
  return first_failure({
      require(args.tokens >= 0 && args.tokens <= max_length, "tokens", "must be from 0 to 2^30"),
      check_written(args.latent, layout::plain_width, "latent"),
      check_written(args.rope, layout::rotated_width, "rope"),
      check_indices(args.slots, args.tokens > 0, "slots"),
      check_cache<Config>(args.cache),
  });
}

/// Whether no two scales of [tokens, groups, blocks] share memory, for any order of the dimensions.
inline bool scales_are_disjoint(const group_scales& scales, int tokens, int groups, int blocks) {
  std::array<std::pair<std::int64_t, int>, 3> dimensions{{{std::abs(scales.token_stride), tokens},
                                                          {std::abs(scales.group_stride), groups},
                                                          {std::abs(scales.block_stride), blocks}}};
  std::sort(dimensions.begin(), dimensions.end());
  std::int64_t span = 1;
  for (const auto& [stride, count] : dimensions) {
    if (count > 1 && stride < span) return tokens == 0;
    span += stride * (count - 1);
  }
  return true;
}

template <class In, class Out>
status check_arguments(const quantize_output_args<In, Out>& args) {
  using sizes = quantize_output_args<In, Out>;
  const status shaped = first_failure({
      require(args.tokens >= 0, "tokens", "must not be negative"),
      require(args.heads >= 1 && args.heads <= max_heads, "heads", "must be from 1 to 256"),
      require(std::int64_t{args.tokens} * args.heads <= max_output_rows, "tokens",
              "times heads must be at most 2^30"),
      require(args.groups >= 1 && args.heads % max(args.groups, 1) == 0, "groups", "must divide heads"),
      require(args.block == 32 || args.block == 128, "block", "must be 32 or 128"),
  });
  if (!shaped.ok()) return shaped;
  const int group_width = args.heads / args.groups * sizes::width;
  return first_failure({
      check_rows(args.input, args.tokens, args.heads, "input"),
      check_rotary(args.rotary, args.tokens, sizes::rotated_width),
      check_rows(args.codes, args.tokens, args.groups, "codes"),
      require(rows_are_disjoint(args.codes, args.tokens, args.groups, group_width), "codes",
              "must have strides that keep its rows apart"),
      check_array(args.scales.data, args.tokens > 0, "scales"),
      require(scales_are_disjoint(args.scales, args.tokens, args.groups, group_width / args.block), "scales",
              "must have strides that keep its elements apart"),
  });
}

template <class T, class Out>
status check_arguments(const merge_args<T, Out>& args) {
  const std::int64_t rows = std::int64_t{args.tokens} * args.heads;
  const bool reads = args.parts > 0 && rows > 0;
  return first_failure({
      require(args.parts >= 0, "parts", "must not be negative"),
      require(args.tokens >= 0, "tokens", "must not be negative"),
      require(args.heads >= 1, "heads", "must be at least 1"),
      require(rows <= max_output_rows, "tokens", "times heads must be at most 2^30"),
      require(args.width > 0 && args.width % 8 == 0, "width", "must be a positive multiple of 8"),
      check_rows(args.outs, reads ? args.tokens : 0, args.heads, "outs"),
      require(!reads || args.parts == 1 ||
                  (args.part_stride != 0 && args.part_stride % std::int64_t{16 / sizeof(T)} == 0),
              "part_stride", "must be a multiple of 16 bytes, and not 0"),
      check_array(args.lses.data, reads, "lses"),
      require(!reads || args.parts == 1 || args.lses.part_stride != 0, "lses.part_stride", "must not be 0"),
      require(!reads || args.tokens == 1 || args.lses.token_stride != 0, "lses.token_stride",
              "must not be 0"),
      require(args.lse_base == lse_base::e || args.lse_base == lse_base::two, "lse_base", "must be e or two"),
      check_rows(args.out, args.tokens, args.heads, "out"),
      require(rows_are_disjoint(args.out, args.tokens, args.heads, args.width), "out",
              "must have strides that keep its rows apart"),
      check_array(args.lse, false, "lse"),
      require(!reads || args.lse != args.lses.data, "lse", "must not overlap lses"),
      check_array(args.sinks, false, "sinks"),
  });
}

}  // namespace mla::detail
