// The unit of work of a workgroup.
#pragma once

#include "mla/work/request.hpp"

namespace mla::detail {

/// Where the parts of some query rows lie in the workspace, in partial rows.
struct partial_places {
  int first = 0;
  int second = 0;
  int stride = 0;  // from the second part on

  [[nodiscard]] MLA_HOST_DEVICE int first_row(int part) const {
    return part == 0 ? first : second + ((part - 1) * stride);
  }

  /// Whether they were cut where work ranges end, which is the one layout that does not space them evenly.
  [[nodiscard]] MLA_HOST_DEVICE bool are_streamed() const { return second - first != stride; }
};

/// Some query rows of one request, against a range of its cached tokens. A request's rows are numbered
/// query * heads + head. Every field is the same in all threads of a workgroup.
struct piece {
  detail::request request;
  int first_row = 0;
  int rows = 0;   // 1 to the tile's rows
  int begin = 0;  // cached tokens [begin, end); empty if its rows see none of them
  int end = 0;
  int part = 0;   // these rows are cut into `parts` token ranges, and this is number `part`
  int parts = 1;  // with 1, the piece's result is final

  partial_places partials{};
  int fold_tokens = 0;  // if not 0, the loop starts afresh after each so many, and folds the results

  [[nodiscard]] MLA_HOST_DEVICE int partial_row(int index) const { return partials.first_row(index); }
};

/// A row's place in q, out and lse.
struct query_row {
  int token;
  int head;
};

/// `row` counts from the piece's first.
template <class Config>
MLA_HOST_DEVICE query_row query_row_of(const decode_args<Config>& args, const piece& piece, int row) {
  const int index = piece.first_row + row;
  if (piece.request.queries == 1) [[likely]]
    return {piece.request.first_query, index};
  const int query = quotient(index, heads_of(args));
  return {piece.request.first_query + query, index - (query * heads_of(args))};
}

}  // namespace mla::detail
