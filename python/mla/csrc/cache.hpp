// From the tensors of an mla.Cache to a cache_view.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "call.hpp"

namespace mla::python {

template <class T>
void read_plane(tensor<T>& plane, const argument& source, std::int64_t byte_offset,
                std::int64_t alignment = 16) {
  plane = source.rows<T>(byte_offset, alignment);
}

/// For formats whose pages are their rows and then their scales, so that `rows` gives only where pages are.
template <class Config, access Access>
cache_view<typename Config::cache, Access> read_whole_pages(const argument& rows) {
  constexpr int row_bytes = packed_row_bytes<Config>;
  rows.expect_shape({any, any, row_bytes}, "pages, page_size, row");
  const int pages = rows.size(0);
  const int page_size = rows.size(1);
  const std::int64_t page_stride = rows.strides()[0];
  const bool whole = rows.strides()[2] == 1 && (page_size <= 1 || rows.strides()[1] == row_bytes);
  const bool apart =
      pages <= 1 || (page_stride % 16 == 0 && page_stride >= std::int64_t{page_size} * row_bytes);
  if (rows.count() > 0 && !(whole && apart))
    rows.refuse_strides("contiguous pages that are a multiple of 16 bytes apart");
  cache_view<typename Config::cache, Access> cache =
      packed_cache<Config>(rows.data<void>(), pages, page_size);
  cache.latent.outer_stride = cache.block_scales.outer_stride = page_stride;
  return cache;
}

/// The widths are checked in bytes, since the formats with block scales come as tensors of one-byte types.
template <class Config, access Access>
cache_view<typename Config::cache, Access> read_planes(const argument& rows, const argument& rope,
                                                       const argument& scales) {
  using layout = detail::row_layout<Config>;
  const int rope_offset = scales ? layout::latent_bytes : layout::rope_offset;
  const int row_bytes = rope_offset + (rope ? 0 : layout::rope_bytes);
  rows.expect_shape({any, any, row_bytes / rows.element_bytes()}, "pages, page_size, row");
  const int pages = rows.size(0);
  const int page_size = rows.size(1);
  cache_view<typename Config::cache, Access> cache;
  cache.pages = pages;
  cache.page_size = page_size;
  read_plane(cache.latent, rows, 0);

  if (rope) {
    const std::int64_t width = layout::rope_bytes / rope.element_bytes();
    rope.expect_shape({pages, page_size, width}, "pages, page_size, rope");
  }
  read_plane(cache.rope, rope ? rope : rows, rope ? 0 : rope_offset);

  if (scales) {
    scales.expect_shape({pages, page_size, any}, "pages, page_size, scales");
    if (scales.shape()[2] * scales.element_bytes() < layout::scale_bytes) {
      scales.refuse(std::to_string(layout::scale_count) + " scales a row",
                    "shape " + describe(scales.shape()));
    }
    read_plane(cache.block_scales, scales, 0, sizeof(typename layout::scale_type));
  } else if (layout::scale_count > 0) {
    read_plane(cache.block_scales, rows, layout::latent_bytes);
  }
  return cache;
}

/// What errors call the tensors of a cache and of its top-k lists.
struct cache_names {
  const char* rows = "cache";
  const char* rope = "cache.rope";
  const char* block_scales = "cache.block_scales";
  const char* slots = "pages.slots";
  const char* lengths = "pages.lengths";
};
inline constexpr cache_names extra_names{"extra.cache", "extra.cache.rope", "extra.cache.block_scales",
                                         "extra.pages.slots", "extra.pages.lengths"};

/// Reads four arguments: the rows; the rope part and the block scales, unless the rows hold them; the scale.
template <class Config, access Access>
cache_view<typename Config::cache, Access> read_cache(call& from, const cache_names& names = {}) {
  const argument rows = from.tensor(names.rows);
  [[maybe_unused]] const argument rope = from.optional_tensor(names.rope);
  [[maybe_unused]] const argument scales = from.optional_tensor(names.block_scales);
  cache_view<typename Config::cache, Access> cache;
  if constexpr (detail::row_layout<Config>::has_tail) {
    cache = read_whole_pages<Config, Access>(rows);
  } else {
    cache = read_planes<Config, Access>(rows, rope, scales);
  }
  cache.scale = from.optional_tensor("cache.scale").scalar();
  return cache;
}

inline index_array read_indices(const argument& source, std::int64_t tokens) {
  if (source.holds<std::int64_t>()) return source.array<const std::int64_t>({tokens}, "tokens");
  if (!source.holds<std::int32_t>()) source.refuse_type("int32 or int64");
  return source.array<const std::int32_t>({tokens}, "tokens");
}

}  // namespace mla::python
