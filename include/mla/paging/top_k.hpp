// Sparse attention: each query token names the rows that it sees.
#pragma once

#include <cstdint>

#include "mla/paging/paging.hpp"

namespace mla {

struct top_k {
  const std::int32_t* slots = nullptr;  ///< [tokens, k]: page * page_size + offset, or -1 for none
  int k = 0;
  std::int64_t stride = 0;  ///< entries from one query token to the next
};

template <>
struct detail::paging<top_k> {
  static constexpr bool per_query_token = true;

  MLA_HOST_DEVICE static entry_range all_entries(const top_k& pages, int batch) {
    return {pages.slots, ((batch - 1) * pages.stride) + pages.k};
  }

  static constexpr std::int64_t capacity(const top_k& pages, int batch) {
    return std::int64_t{batch} * pages.k;
  }

  MLA_HOST_DEVICE static table_words read(const top_k& /*pages*/, int /*request*/, int /*page_size*/) {
    return {};
  }

  MLA_HOST_DEVICE static token_list list(const top_k& pages, table_words /*words*/, int request,
                                         int /*page_size*/) {
    return {.entries = pages.slots + (request * pages.stride), .length = pages.k};
  }

  MLA_HOST_DEVICE static int entry_of(int token, int /*page_size*/) { return token; }

  MLA_HOST_DEVICE static row_location locate(std::int32_t slot, int /*token*/, pool_shape pool) {
    row_location row = whole_pages::locate(whole_pages::entry_of(slot, pool.page_size), slot, pool);
    if (slot < 0) row.state = slot == -1 ? row_state::masked : row_state::corrupt;
    return row;
  }
};

}  // namespace mla
