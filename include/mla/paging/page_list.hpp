// Page ids of all requests end to end, as aiter and FlashInfer take them.
#pragma once

#include <cstdint>

#include "mla/paging/paging.hpp"

namespace mla {

struct page_list {
  const std::int32_t* indptr = nullptr;   ///< [batch + 1]: request b has indices[indptr[b] .. indptr[b + 1])
  const std::int32_t* indices = nullptr;  ///< [index_count] page ids
  std::int64_t index_count = 0;  ///< the capacity of `indices`; entries that no request uses may be junk
  /// [batch]: tokens in each request's last page, 0 to page_size. Null means full pages. Ignored at page
  /// size 1.
  const std::int32_t* last_page_len = nullptr;
};

template <>
struct detail::paging<page_list> : whole_pages {
  MLA_HOST_DEVICE static entry_range all_entries(const page_list& pages, int /*batch*/) {
    return {pages.indices, pages.index_count};
  }

  static constexpr std::int64_t capacity(const page_list& pages, int /*batch*/) { return pages.index_count; }

  MLA_HOST_DEVICE static table_words read(const page_list& pages, int request, int page_size) {
    const bool full = page_size == 1 || pages.last_page_len == nullptr;
    return {
        {pages.indptr[request], pages.indptr[request + 1], full ? page_size : pages.last_page_len[request]}};
  }

  MLA_HOST_DEVICE static token_list list(const page_list& pages, table_words words, int /*request*/,
                                         int page_size) {
    const std::int64_t begin = words.values[0];
    const std::int64_t end = words.values[1];
    const int last = words.values[2];
    const std::int64_t length = ((end - begin - 1) * page_size) + last;
    const bool sound = begin >= 0 && begin < end && end <= pages.index_count && last >= 0 &&
                       last <= page_size && length <= max_length;
    return {.entries = pages.indices + (sound ? begin : 0),
            .length = sound ? static_cast<int>(length) : 0,
            .corrupt = !sound && begin != end ? 1 : 0};
  }
};

}  // namespace mla
