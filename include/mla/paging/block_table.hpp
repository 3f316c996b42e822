// One row of page ids per request, as FlashMLA and vLLM take them.
#pragma once

#include <cstdint>

#include "mla/paging/paging.hpp"

namespace mla {

struct block_table {
  const std::int32_t* table = nullptr;    ///< [batch, width] page ids; entries past a length may be junk
  int width = 0;                          ///< entries in a row
  std::int64_t stride = 0;                ///< entries from one row to the next
  const std::int32_t* lengths = nullptr;  ///< [batch], in tokens
};

template <>
struct detail::paging<block_table> : whole_pages {
  MLA_HOST_DEVICE static entry_range all_entries(const block_table& pages, int batch) {
    return {pages.table, ((batch - 1) * pages.stride) + pages.width};
  }

  static constexpr std::int64_t capacity(const block_table& pages, int batch) {
    return std::int64_t{batch} * pages.width;
  }

  MLA_HOST_DEVICE static table_words read(const block_table& pages, int request, int /*page_size*/) {
    return {{pages.lengths[request]}};
  }

  MLA_HOST_DEVICE static token_list list(const block_table& pages, table_words words, int request,
                                         int page_size) {
    const int length = words.values[0];
    if (length < 0 || length > max_length || length > std::int64_t{pages.width} * page_size) {
      return {.corrupt = 1};
    }
    return {.entries = pages.table + (request * pages.stride), .length = length};
  }
};

}  // namespace mla
