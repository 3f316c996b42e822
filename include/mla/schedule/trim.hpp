// Takes off the end of a piece the tokens that none of its rows can see. Whole waves call these.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/mask/mask.hpp"
#include "mla/schedule/thresholds.hpp"

namespace mla::detail {

/// The last of the entries for tokens [first, end) whose state is `wanted`, as one past its first token; or
/// else `first`. It looks at a few rounds' worth at once, from the end.
template <class Config, class Wanted>
MLA_DEVICE int end_of_last(const decode_args<Config>& args, const token_list& tokens, int first, int end,
                           Wanted wanted) {
  const auto reader = reader_of(args);
  // Each load holds registers, which Hopper's producer is short of. Only a list of rows is long enough to
  // gain.
  constexpr int loads = decltype(reader)::has_holes ? 8 : 2;
  const int step = reader.tokens_per_entry();
  int found = first;
  // Steps back from the last token meet every entry, but for the first where the range starts inside a page.
  MLA_NO_UNROLL
  for (int top = end - 1; top + step > first && found == first;) {
    std::int32_t entry[loads];
    const auto back = [&](int entries) {
      return static_cast<int>(max<std::int64_t>(top - (std::int64_t{entries} * step), first - step));
    };
    const auto token_at = [&](int load, int lane) {
      return max(back((load * arch::wave_size) + lane), first);
    };
    MLA_UNROLL
    for (int i = 0, lane = arch::fresh_lane(); i < loads; ++i)
      entry[i] = *reader.entry_address(tokens, token_at(i, lane));
    MLA_UNROLL
    for (int i = 0, lane = arch::fresh_lane(); i < loads; ++i) {
      const int token = token_at(i, lane);
      if (wanted(reader.locate(tokens, entry[i], token, end).state)) found = max(found, token + 1);
    }
    found = arch::wave_max(found);
    top = back(loads * arch::wave_size);
  }
  return found;
}

/// A corrupt entry spoils its whole request, so the entries of the hidden tokens are still looked at.
template <class Config>
MLA_DEVICE void trim_hidden(const decode_args<Config>& args, piece& piece) {
  const int seen = clamp(visible_to_row(args, piece, piece.rows - 1).end, piece.begin, piece.end);
  if (seen == piece.end) return;
  const auto is_corrupt = [](row_state state) { return state == row_state::corrupt; };
  if (end_of_last(args, piece.request.tokens, seen, piece.end, is_corrupt) != seen)
    piece.request.tokens.corrupt = 1;
  piece.end = seen;
}

/// Engines fill a short list up with holes.
template <class Config>
MLA_DEVICE void trim_holes(const decode_args<Config>& args, piece& piece) {
  const auto reader = reader_of(args);
  const auto is_used = [](row_state state) { return state != row_state::masked; };
  if (piece.begin == piece.end) return;
  const int last = max(piece.end - 1 - arch::fresh_lane(), piece.begin);
  const row_location row =
      reader.locate(piece.request.tokens, *reader.entry_address(piece.request.tokens, last), last, piece.end);
  if (arch::any(is_used(row.state))) [[likely]]
    return;
  piece.end = end_of_last(args, piece.request.tokens, piece.begin, piece.end, is_used);
}

template <class Config>
MLA_DEVICE void trim(const decode_args<Config>& args, piece& piece) {
  if constexpr (decltype(reader_of(args))::has_holes) trim_holes(args, piece);
  if constexpr (mask_of<Config>::can_hide) {
    if (piece.request.queries > most_unskipped_queries) [[unlikely]]
      trim_hidden(args, piece);
  }
}

}  // namespace mla::detail
