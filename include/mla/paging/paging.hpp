// What a kind of table must define.
//
// `detail::paging<P>` has:
//
//   per_query_token                     whether each query token is a request of its own, with no causal mask
//   has_positions                       whether an entry leads to a slot only through a second table
//   read(pages, request, page_size)     the table_words that describe a request. Reads no entry.
//   list(pages, words, request, page_size)   from those, its entries and length
//   all_entries(pages, batch)           the memory that holds the whole batch's entries
//   entry_of(token, page_size)          which of those entries leads to a token
//   locate(entry, token, pool)          the token's row, given that entry's value
//   check(pages, batch)                 the rules that the host can apply without reading the table
//   validate(checker, pages, batch, pool, visit)
//                                       the rules for what it holds. It calls visit(request, length) in
//                                       order, which returns the request's first token that decode reads.
//
// Reading an entry is left to the caller, so that a main loop can do it tiles ahead of the rows.
#pragma once

#include <concepts>
#include <cstdint>

#include "mla/core/config.hpp"
#include "mla/core/math.hpp"
#include "mla/core/rules.hpp"
#include "mla/paging/table_checker.hpp"

namespace mla::detail {

template <class Pages>
struct paging;

/// A request's offsets and lengths as the table holds them, unchecked.
struct table_words {
  std::int32_t values[3] = {};
};

/// A query token's row in each of two tables.
struct table_rows {
  int of_positions;
  int of_pages;
};

/// A query token's lists for two caches, end to end.
struct joined_lists {
  int request;
  int first_length;
};

/// One request's part of a table.
struct token_list {
  union {
    const std::int32_t* entries = nullptr;
    table_rows rows;     // in its place, where the entries are positions
    joined_lists lists;  // or where there is a second cache
  };
  int length = 0;   // in tokens; 0 if corrupt
  int corrupt = 0;  // whether its offsets or length break the table's bounds. A bool would leave padding.
};

struct entry_range {
  const std::int32_t* first;
  std::int64_t count;
};

struct pool_shape {
  int pages;
  int page_size;
};

enum class row_state {
  present,
  masked,   // the table leaves this token out
  corrupt,  // the entry points outside the pool and must not be followed
};

/// Where a token's row is. `page` and `offset` mean nothing unless it is present.
struct row_location {
  int page;
  int offset;
  row_state state;
  bool extra = false;  // whether it is in the second cache
};

template <class Pages>
concept page_table = requires(const Pages& pages, int index, table_words words, pool_shape pool,
                              table_checker& checker, std::int64_t (*visit)(int, std::int64_t)) {
  { paging<Pages>::per_query_token } -> std::convertible_to<bool>;
  { paging<Pages>::has_positions } -> std::convertible_to<bool>;
  { paging<Pages>::read(pages, index, index) } -> std::same_as<table_words>;
  { paging<Pages>::list(pages, words, index, index) } -> std::same_as<token_list>;
  { paging<Pages>::all_entries(pages, index) } -> std::same_as<entry_range>;
  { paging<Pages>::entry_of(index, index) } -> std::same_as<int>;
  { paging<Pages>::locate(index, index, pool) } -> std::same_as<row_location>;
  { paging<Pages>::check(pages, index) } -> std::same_as<status>;
  paging<Pages>::validate(checker, pages, index, pool, visit);
};

template <class Config>
using paging_of = paging<typename Config::paging>;

/// For tables whose entries are the ids of a request's pages, in order.
struct whole_pages {
  static constexpr bool per_query_token = false;
  static constexpr bool has_positions = false;

  MLA_HOST_DEVICE static int entry_of(int token, int page_size) { return quotient(token, page_size); }

  MLA_HOST_DEVICE static row_location locate(std::int32_t page, int token, pool_shape pool) {
    const bool inside = static_cast<unsigned>(page) < static_cast<unsigned>(pool.pages);
    // Unsigned, because top_k passes a negative slot through here before it discards the result.
    const unsigned before =
        static_cast<unsigned>(entry_of(token, pool.page_size)) * static_cast<unsigned>(pool.page_size);
    return {page, static_cast<int>(static_cast<unsigned>(token) - before),
            inside ? row_state::present : row_state::corrupt};
  }

  /// The ids that hold a request's tokens [from, length), where that of token 0 is number `first`.
  static void validate_ids(table_checker& checker, table_checker::array& ids, std::int64_t first,
                           std::int64_t from, std::int64_t length, pool_shape pool, int request) {
    const std::int64_t end = first + ceil_div<std::int64_t>(length, pool.page_size);
    for (std::int64_t i = first + (from / pool.page_size); i < end && checker.ok(); ++i) {
      ids.expect(i, 0, pool.pages - 1, request, "must name a page of the cache");
    }
  }
};

}  // namespace mla::detail
