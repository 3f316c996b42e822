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

/// Reads four arguments: the rows; the rope part and the block scales, unless the rows hold them; the scale.
/// The widths are checked in bytes, since the formats with block scales come as tensors of one-byte types.
template <class Config, access Access>
cache_view<typename Config::cache, Access> read_cache(call& from) {
  using layout = detail::row_layout<Config>;
  const argument rows = from.tensor("cache");
  const argument rope = from.optional_tensor("cache.rope");
  const argument scales = from.optional_tensor("cache.block_scales");
  const argument scale = from.optional_tensor("cache.scale");

  const int rope_offset = scales ? layout::latent_bytes : layout::rope_offset;
  const int row_bytes = rope_offset + (rope ? 0 : layout::rope_bytes);
  rows.expect_shape({any, any, row_bytes / rows.element_bytes()}, "pages, page_size, row");
  const int pages = rows.size(0);
  const int page_size = rows.size(1);
  cache_view<typename Config::cache, Access> cache;
  cache.pages = pages;
  cache.page_size = page_size;
  cache.scale = scale.scalar();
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

}  // namespace mla::python
