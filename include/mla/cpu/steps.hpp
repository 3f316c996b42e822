// How the CPU's main loop finds the rows of a step, and fetches them ahead of it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "mla/format/format.hpp"
#include "mla/paging/reader.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::host {

/// The tokens of one step in ascending order, without those that the table leaves out.
template <std::size_t Capacity>
struct step {
  std::array<int, Capacity> tokens;
  std::array<row_location, Capacity> rows;
  std::size_t count = 0;
  int end = 0;  // where the next step starts
  bool corrupt = false;

  /// Becomes the step of `piece` that starts at `token`. Each entry of the table is read once.
  template <cache_reader Reader>
  void locate(const Reader& reader, const piece& piece, int token) {
    const token_list& list = piece.request.tokens;
    std::size_t found = 0;
    while (found < Capacity && token < piece.end && !corrupt) {
      row_location row = reader.locate(list, reader.entry(list, token, piece.end), token, piece.end);
      const int in_entry = Reader::has_holes ? 1 : reader.tokens_per_entry() - row.offset;
      const int last = token + std::min({in_entry, piece.end - token, static_cast<int>(Capacity - found)});
      corrupt = row.state == row_state::corrupt;
      for (; row.state == row_state::present && token < last; ++token, ++row.offset, ++found) {
        tokens[found] = token;
        rows[found] = row;
      }
      token = last;
    }
    count = found;
    end = token;
  }
};

/// Starts to bring the next step's rows into the L2 cache, at the pace at which the two products go through
/// this one's. Asked for all at once, they would fill the core's queue of misses, and it would wait for them.
///
/// Everything is inlined, since GCC drops the call of a function that only prefetches.
template <class Config>
class prefetcher {
 public:
  prefetcher(const decode_args<Config>& args, const row_location* rows, std::size_t count)
      : args_(args), next_(rows), end_(rows + count) {}

  /// The products have covered so many more cached values.
  [[gnu::always_inline]] void advance(std::size_t values) {
    for (credit_ += static_cast<std::ptrdiff_t>(values); credit_ > 0 && next_ < end_;
         credit_ -= values_per_row)
      fetch(*next_++);
  }

  [[gnu::always_inline]] void finish() {
    while (next_ < end_) fetch(*next_++);
  }

 private:
  static constexpr int values_per_row = row_layout<Config>::key_width + row_layout<Config>::value_width;

  [[gnu::always_inline]] void fetch(row_location location) const {
    const row_source row = reader_of(args_).source(location);
    if (has_extra<Config> && location.extra) {
      fetch_planes<row_layout<extra_config<Config>>>(row);
    } else {
      fetch_planes<row_layout<Config>>(row);
    }
  }

  template <class Layout>
  [[gnu::always_inline]] static void fetch_planes(const row_source& row) {
    fetch_bytes<Layout::latent_bytes>(row.latent);
    fetch_bytes<Layout::rope_bytes>(row.rope);
    fetch_bytes<Layout::scale_bytes>(row.scales);
  }

  template <int Bytes>
  [[gnu::always_inline]] static void fetch_bytes([[maybe_unused]] const unsigned char* first) {
    if constexpr (Bytes > 0) {
      for (int i = 0; i < Bytes; i += 64) __builtin_prefetch(first + i, 0, 2);
      __builtin_prefetch(first + Bytes - 1, 0, 2);
    }
  }

  const decode_args<Config>& args_;
  const row_location* next_;
  const row_location* end_;
  std::ptrdiff_t credit_ = 0;
};

}  // namespace mla::detail::host
