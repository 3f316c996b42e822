// From a request to its tokens, and from a token to its row of the cache.
//
// Apart from the host's checks, a reader is the only code that names `args.cache` or `args.pages`. A look-up
// has three steps, which a main loop takes tiles apart: read the token's entry, locate its row, and find that
// row's addresses. Where entries are positions, the first step is two loads, which a loop may part too.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "mla/core/args.hpp"
#include "mla/paging/paging.hpp"

namespace mla::detail {

/// The first byte of a row in each plane.
struct row_source {
  const unsigned char* latent;
  const unsigned char* rope;
  const unsigned char* scales;
  row_state state;
};

/// A row that is not present gets the addresses of the pool's first.
template <class Format>
MLA_HOST_DEVICE row_source source_in(const cache_view<Format>& cache, row_location row) {
  const bool present = row.state == row_state::present;
  const auto bytes_of = [&](const auto& plane) {
    return reinterpret_cast<const unsigned char*>(plane.row(
        present ? static_cast<unsigned>(row.page) : 0U, present ? static_cast<unsigned>(row.offset) : 0U));
  };
  return {bytes_of(cache.latent), bytes_of(cache.rope), bytes_of(cache.block_scales), row.state};
}

template <class Reader>
concept cache_reader = requires(const Reader& reader, const token_list& tokens, table_words words,
                                row_location row, std::int32_t entry, int index) {
  { reader.words(index) } -> std::same_as<table_words>;
  { reader.list(words, index) } -> std::same_as<token_list>;
  { Reader::has_holes } -> std::convertible_to<bool>;
  { Reader::has_positions } -> std::convertible_to<bool>;
  { reader.tokens_per_entry() } -> std::same_as<int>;
  { reader.entry_address(tokens, index) } -> std::same_as<const std::int32_t*>;
  { reader.entry(tokens, index, index) } -> std::same_as<std::int32_t>;
  { reader.locate(tokens, entry, index, index) } -> std::same_as<row_location>;
  { reader.source(row) } -> std::same_as<row_source>;
  { reader.scale() } -> std::same_as<float>;
  reader.planes().latent;
};

/// One pool of pages behind one table.
template <class Config>
class paged_reader {
  using table = paging_of<Config>;

 public:
  /// Whether an entry may leave its token out.
  static constexpr bool has_holes = table::per_query_token;
  /// Whether what lies at entry_address() is a position, which page_address() and slot() make an entry of.
  static constexpr bool has_positions = table::has_positions;

  MLA_HOST_DEVICE explicit paged_reader(const decode_args<Config>& args) : args_(args) {}

  /// What the table holds about a request, apart from its entries.
  [[nodiscard]] MLA_HOST_DEVICE table_words words(int request) const {
    return table::read(args_.pages, request, page_size());
  }
  [[nodiscard]] MLA_HOST_DEVICE token_list list(table_words words, int request) const {
    return table::list(args_.pages, words, request, page_size());
  }

  [[nodiscard]] MLA_HOST_DEVICE int tokens_per_entry() const { return has_holes ? 1 : page_size(); }

  /// For a token below the request's length. A position there is a hole just if an entry of its value is.
  [[nodiscard]] MLA_HOST_DEVICE const std::int32_t* entry_address(const token_list& tokens, int token) const {
    if constexpr (has_positions) {
      return table::positions_of(args_.pages, tokens) + static_cast<unsigned>(token);
    } else {
      return tokens.entries + static_cast<unsigned>(table::entry_of(token, page_size()));
    }
  }

  /// Reads nothing for a token from `end` on.
  [[nodiscard]] MLA_HOST_DEVICE std::int32_t entry(const token_list& tokens, int token, int end) const {
    if constexpr (has_positions) {
      if (token >= end) return 0;
      const std::int32_t position = *entry_address(tokens, token);
      return slot(position, *page_address(tokens, position));
    } else {
      return token < end ? *entry_address(tokens, token) : 0;
    }
  }

  /// May be read for any position, unless the list is empty.
  [[nodiscard]] MLA_HOST_DEVICE const std::int32_t* page_address(const token_list& tokens,
                                                                 std::int32_t position) const {
    return table::page_address(args_.pages, tokens, position, page_size());
  }

  /// The entry for a position, given what lies at its page_address().
  [[nodiscard]] MLA_HOST_DEVICE std::int32_t slot(std::int32_t position, std::int32_t page) const {
    return table::slot(args_.pages, position, page, {args_.cache.pages, page_size()});
  }

  /// A list of whole pages without those before the one that holds `token`, which is at most its length.
  [[nodiscard]] MLA_HOST_DEVICE token_list from_page_of(token_list tokens, int token) const {
    const int pages = table::entry_of(token, page_size());
    tokens.entries += pages;
    tokens.length -= pages * page_size();
    return tokens;
  }

  /// A token from `end` on is masked, whatever its entry.
  [[nodiscard]] MLA_HOST_DEVICE row_location locate(const token_list& /*tokens*/, std::int32_t entry,
                                                    int token, int end) const {
    row_location row = table::locate(entry, token, {args_.cache.pages, page_size()});
    if (token >= end) row.state = row_state::masked;
    return row;
  }

  [[nodiscard]] MLA_HOST_DEVICE row_source source(row_location row) const { return source_in(planes(), row); }

  /// For a target that has a quicker way from a location to its addresses than source().
  [[nodiscard]] MLA_HOST_DEVICE const cache_view<typename Config::cache>& planes() const {
    return args_.cache;
  }

  /// Multiplies every stored value. This reads device memory.
  [[nodiscard]] MLA_HOST_DEVICE float scale() const { return scale_or_one(args_.cache.scale); }

 private:
  [[nodiscard]] MLA_HOST_DEVICE int page_size() const {
    return constant_or<Config::page_size>(args_.cache.page_size);
  }

  const decode_args<Config>& args_;
};

/// Two pools, each behind top-k lists. A request's tokens are the entries of its first list and then those of
/// its second, so nothing else needs to know that there are two.
template <class Config>
class joined_reader {
  using table = paging_of<Config>;

 public:
  static constexpr bool has_holes = true;
  static constexpr bool has_positions = false;

  MLA_HOST_DEVICE explicit joined_reader(const decode_args<Config>& args) : args_(args) {}

  [[nodiscard]] MLA_HOST_DEVICE table_words words(int request) const {
    return {{table::length_of(args_.pages, request), table::length_of(args_.extra.pages, request)}};
  }
  [[nodiscard]] MLA_HOST_DEVICE token_list list(table_words words, int request) const {
    const bool sound =
        table::fits(args_.pages, words.values[0]) && table::fits(args_.extra.pages, words.values[1]);
    return {.lists = {request, words.values[0]},
            .length = sound ? words.values[0] + words.values[1] : 0,
            .corrupt = sound ? 0 : 1};
  }

  [[nodiscard]] MLA_HOST_DEVICE int tokens_per_entry() const { return 1; }

  [[nodiscard]] MLA_HOST_DEVICE const std::int32_t* entry_address(const token_list& tokens, int token) const {
    const auto [request, first_length] = tokens.lists;
    const std::int32_t* first = args_.pages.slots + (request * args_.pages.stride);
    const std::int32_t* second = args_.extra.pages.slots + (request * args_.extra.pages.stride);
    const bool extra = token >= first_length;
    return (extra ? second : first) + static_cast<unsigned>(extra ? token - first_length : token);
  }

  [[nodiscard]] MLA_HOST_DEVICE std::int32_t entry(const token_list& tokens, int token, int end) const {
    return token < end ? *entry_address(tokens, token) : 0;
  }

  /// Both are worked out, because a page size that all lanes share is the quicker to divide by.
  [[nodiscard]] MLA_HOST_DEVICE row_location locate(const token_list& tokens, std::int32_t entry, int token,
                                                    int end) const {
    const row_location first = paged_reader<Config>(args_).locate(tokens, entry, token, end);
    const row_location second = table::locate(entry, token, {extra_planes().pages, extra_planes().page_size});
    if (token < tokens.lists.first_length) return first;
    return {second.page, second.offset, token < end ? second.state : row_state::masked, true};
  }

  [[nodiscard]] MLA_HOST_DEVICE row_source source(row_location row) const {
    const row_source first = source_in(planes(), row);
    const row_source second = source_in(extra_planes(), row);
    return {row.extra ? second.latent : first.latent, row.extra ? second.rope : first.rope,
            row.extra ? second.scales : first.scales, row.state};
  }

  [[nodiscard]] MLA_HOST_DEVICE const cache_view<typename Config::cache>& planes() const {
    return args_.cache;
  }
  [[nodiscard]] MLA_HOST_DEVICE const cache_view<typename Config::extra_cache>& extra_planes() const {
    return args_.extra.cache;
  }

  /// Of both caches.
  [[nodiscard]] MLA_HOST_DEVICE float scale() const { return scale_or_one(args_.cache.scale); }

 private:
  const decode_args<Config>& args_;
};

/// The reader of a call. It holds only a reference, so make one wherever it is needed.
template <class Config>
MLA_HOST_DEVICE cache_reader auto reader_of(const decode_args<Config>& args) {
  return std::conditional_t<has_extra<Config>, joined_reader<Config>, paged_reader<Config>>(args);
}

}  // namespace mla::detail
