// The entry points of decode on the CPU. Every pointer is host memory, and a call is done when it returns.
// `threads` is the most that it may use, the caller's included; the result's bits do not depend on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "mla/check/decode.hpp"
#include "mla/cpu/attend.hpp"
#include "mla/cpu/schedule.hpp"
#include "mla/cpu/tile_operands.hpp"
#include "mla/softmax/finish.hpp"

namespace mla::detail::host {

template <class Config>
void store_partial(const decode_args<Config>& args, std::int64_t index, const row_result<Config>& row) {
  std::memcpy(static_cast<row_result<Config>*>(args.workspace) + index, &row, sizeof(row));
}

template <class Config>
row_result<Config> load_partial(const decode_args<Config>& args, std::int64_t index) {
  row_result<Config> row;
  std::memcpy(&row, static_cast<const row_result<Config>*>(args.workspace) + index, sizeof(row));
  return row;
}

template <class Config>
void store_result(const decode_args<Config>& args, query_row place, const row_result<Config>& row) {
  const finished_row finished = finish_row<exact_math>(args, place.head, row.lse);
  run_kernel<scale_values<typename Config::output, row_layout<Config>::value_width>>(
      chosen_instructions().vectors, row.values.data(), finished.factor,
      args.out.row(place.token, place.head));
  if (args.lse != nullptr) args.lse[(std::int64_t{place.token} * args.heads) + place.head] = finished.lse;
}

/// A softmax whose logits are the parts' LSE.
template <class Config>
row_result<Config> merge_parts(const decode_args<Config>& args, const piece& piece, int row) {
  online_softmax<exact_math> total;
  for (int part = 0; part < piece.parts; ++part)
    total.cover(load_partial(args, piece.partial_row(part) + row).lse);
  row_result<Config> merged{};
  for (int part = 0; part < piece.parts; ++part) {
    const row_result<Config> partial = load_partial(args, piece.partial_row(part) + row);
    run_kernel<add_weighted<row_layout<Config>::value_width>>(
        chosen_instructions().vectors, merged.values.data(), total.add(partial.lse), partial.values.data());
  }
  const float normaliser = total.normaliser();
  for (float& value : merged.values) value *= normaliser;
  merged.lse = total.lse();
  return merged;
}

/// Out of line, so that a thread's stack holds only the kind of operands that it uses.
template <class Operands, class Config>
[[gnu::noinline]] void attend_piece(const decode_args<Config>& args, const piece& piece, instructions set) {
  const attention<Config, Operands> attended(args, piece, set);
  for (int row = 0; row < piece.rows; ++row) {
    if (piece.parts == 1) {
      store_result(args, query_row_of(args, piece, row), attended.result(row));
    } else {
      store_partial(args, piece.partial_row(piece.part) + row, attended.result(row));
    }
  }
}

template <class Config>
void attend_all(const decode_args<Config>& args, int threads) {
  const instructions set = chosen_instructions().vectors;
  auto* attend = attend_piece<float_operands<Config>, Config>;
  if constexpr (MLA_X86 != 0 && stored_as_pairs<Config>) {
    if (set == instructions::avx512_bf16) attend = attend_piece<pair_operands<Config>, Config>;
  }
  if constexpr (MLA_AMX != 0 && stored_as_pairs<Config>) {
    if (chosen_instructions().amx) attend = attend_piece<tile_operands<Config>, Config>;
  }
  const schedule<Config> pieces(args);
  pieces.for_each_piece(pieces.threads_to_attend(threads),
                        [&](const piece& piece) { attend(args, piece, set); });
  const row_result<Config> nothing{{}, -infinity};
  for (int token = first_padding_token(args); token < args.tokens; ++token) {
    for (int head = 0; head < args.heads; ++head) store_result(args, {token, head}, nothing);
  }
}

/// The piece that is part j of n merges every n-th row from j on.
template <class Config>
void merge_all(const decode_args<Config>& args, int threads) {
  const schedule<Config> pieces(args);
  if (!pieces.cuts_any()) return;
  pieces.for_each_piece(pieces.threads_to_merge(threads), [&](const piece& piece) {
    for (int row = piece.part; piece.parts > 1 && row < piece.rows; row += piece.parts) {
      store_result(args, query_row_of(args, piece, row), merge_parts(args, piece, row));
    }
  });
}

}  // namespace mla::detail::host

namespace mla::cpu {

/// The workspace that `decode` needs. Reads only batch, tokens, heads, splits and batch_invariant.
template <class Config>
status workspace_size(const decode_args<Config>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  bytes =
      static_cast<std::size_t>(detail::host::partial_rows(args)) * sizeof(detail::host::row_result<Config>);
  return {};
}

/// Applies the rules that `decode` applies to its arguments, and computes nothing.
template <class Config>
status check(const decode_args<Config>& args) {
  std::size_t needed = 0;
  status checked = detail::first_failure({detail::check_arguments(args), detail::host::check_instructions()});
  if (checked.ok()) checked = cpu::workspace_size(args, needed);
  return checked.ok() ? detail::check_workspace(args, needed) : checked;
}

/// The first half of `decode`. Requests that it cuts stay in the workspace until `reduce`.
template <class Config>
status decode_partials(const decode_args<Config>& args, int threads = automatic) {
  const status checked = detail::first_failure({cpu::check(args), detail::check_threads(threads)});
  if (checked.ok()) detail::host::attend_all(args, threads);
  return checked;
}

/// The second half. The arguments, the lengths and the workspace are as `decode_partials` left them.
template <class Config>
status reduce(const decode_args<Config>& args, int threads = automatic) {
  const status checked = detail::first_failure({cpu::check(args), detail::check_threads(threads)});
  if (checked.ok()) detail::host::merge_all(args, threads);
  return checked;
}

/// The whole call.
template <class Config>
status decode(const decode_args<Config>& args, int threads = automatic) {
  const status attended = cpu::decode_partials(args, threads);
  return attended.ok() ? cpu::reduce(args, threads) : attended;
}

}  // namespace mla::cpu
