// The indexer on the CPU. `threads` is the most that a call may use.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>

#include "mla/check/select.hpp"
#include "mla/cpu/elementwise.hpp"
#include "mla/cpu/select_share.hpp"
#include "mla/elementwise/append_keys.hpp"

namespace mla {
namespace detail::host {

template <class Args>
status check_call(const Args& args, int threads) {
  return first_failure({check_arguments(args), check_threads(threads), check_instructions()});
}

/// The positions of the best of a query token's candidates, which it reorders.
inline void choose_positions(std::span<candidate> all, bool corrupt, std::span<std::int32_t> positions) {
  const std::span<candidate> best = all.first(std::min(all.size(), positions.size()));
  std::nth_element(all.begin(), all.begin() + std::ssize(best), all.end(), std::greater{});
  auto end = positions.begin();
  for (const candidate one : best) {
    corrupt = corrupt || one >> 32 == corrupt_rank;
    if (one >> 32 != absent_rank) *end++ = static_cast<std::int32_t>(one);
  }
  std::sort(positions.begin(), end);
  std::fill(corrupt ? positions.begin() : end, positions.end(), corrupt ? corrupt_position : -1);
}

template <class Config>
void select_tokens(const select_args<Config>& args, const select_memory& memory, int threads) {
  line_sums total;
  for (int i = 0; i < args.batch; ++i) total = total + describe_selection<max_pass_queries>(args, i).sums();
  const bool sound = total.disorders == 0;

  // A share is worth a thread.
  const auto shares = static_cast<int>(std::clamp<std::uint64_t>(total.cost / 128, 1, select_shares));
  const auto score_share = [&](std::int64_t share) {
    share_scorer<Config> scorer(args, memory, static_cast<int>(share));
    share_cursor<max_pass_queries> walk(sound ? total.cost : 0, shares, static_cast<int>(share));
    for (select_piece piece; walk.next(args, piece);) scorer.score(piece, walk.rows_of(piece, args.tokens));
  };
  parallel_for(shares, score_share, threads);

  const int owned = sound ? owned_tokens(args) : 0;
  const auto choose = [&](std::int64_t token) {
    const candidate_list list = token < owned ? memory.lists[token] : candidate_list{0, 0, !sound};
    choose_positions(memory.rows(list.first_row, list.rows, args.k), list.corrupt,
                     {args.positions.row(token), static_cast<std::size_t>(args.k)});
  };
  if (args.k > 0) parallel_for(args.tokens, choose, threads);
}

template <class Format, class Input>
void append_key(const append_keys_args<Format, Input>& args, int token) {
  constexpr int octets = key_format<Format>::scale_block / 8;
  for (int first = 0; first < key_octets; first += octets) {
    std::array<octet, octets> values;
    float largest = 0.0F;
    for (int i = 0; i < octets; ++i) {
      values[i] = load_octet(args.values.row(token) + ((first + i) * 8L));
      largest = std::max(largest, key_magnitude(values[i]));
    }
    for (int i = 0; i < octets; ++i) append_key_octet(args, token, first + i, values[i], largest);
  }
}

}  // namespace detail::host

namespace cpu {

/// The workspace that `select_tokens` needs. Reads only `tokens` and `k`.
template <class Config>
status workspace_size(const select_args<Config>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  bytes = detail::host::select_memory{}.lay_out(nullptr, args.tokens, Config::heads, args.k);
  return {};
}

template <class Config>
status select_tokens(const select_args<Config>& args, int threads = automatic) {
  if (const status checked = detail::host::check_call(args, threads); !checked.ok()) return checked;
  detail::host::select_memory memory;
  const status fits =
      detail::check_workspace(args, memory.lay_out(nullptr, args.tokens, Config::heads, args.k));
  if (!fits.ok() || args.tokens == 0) return fits;
  memory.lay_out(args.workspace, args.tokens, Config::heads, args.k);
  detail::host::select_tokens(args, memory, threads);
  return {};
}

/// Applies the rules for the arguments, then reads the tables and names the first request and entry at fault.
template <class Config>
status validate(const select_args<Config>& args, int threads = automatic) {
  if (const status checked = detail::host::check_call(args, threads); !checked.ok()) return checked;
  const auto copy = [](void* host, const void* source, std::size_t bytes, void* /*context*/) {
    std::memcpy(host, source, bytes);
    return status{};
  };
  return detail::validate_tables(args, copy, nullptr);
}

template <class Format, class Input>
status append(const append_keys_args<Format, Input>& args, int threads = automatic) {
  if (const status checked = detail::host::check_call(args, threads); !checked.ok()) return checked;
  detail::parallel_ranges(args.tokens, detail::key_octets, threads,
                          [&](std::int64_t begin, std::int64_t end) {
                            for (auto token = static_cast<int>(begin); token < end; ++token)
                              detail::host::append_key(args, token);
                          });
  return {};
}

}  // namespace cpu
}  // namespace mla
