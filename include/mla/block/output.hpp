// Writes final results.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail {

struct finished_row {
  float factor;  // for the values
  float lse;     // in the base that the caller asked for
};

/// The last step for a row that has seen all its tokens. `lse` is in base 2.
template <class Config>
MLA_DEVICE finished_row finish_row(const decode_args<Config>& args, const request& request, int head,
                                   float lse) {
  if (request.tokens.corrupt != 0) return {not_a_number, not_a_number};
  finished_row result{1.0F, args.lse_base == lse_base::e ? lse * ln_2 : lse};
  if (args.sinks != nullptr && lse != -infinity) {
    result.factor = arch::reciprocal(1.0F + arch::exp2((args.sinks[head] * log2_e) - lse));
  }
  return result;
}

template <class Config>
MLA_DEVICE void write_output(const decode_args<Config>& args, query_row row, int column,
                             const vec<float, 4>& values, float lse) {
  using type = typename Config::output;
  *reinterpret_cast<std::uint64_t*>(args.out.row(row.token, row.head) + column) =
      arch::pack<type>(values[0], values[1]) | std::uint64_t{arch::pack<type>(values[2], values[3])} << 32;
  if (column == 0 && args.lse != nullptr)
    args.lse[(std::int64_t{row.token} * heads_of(args)) + row.head] = lse;
}

/// Gives the query tokens that belong to no request zeros and -inf. Every thread of the grid calls this.
template <int Threads, class Config>
MLA_DEVICE void clear_padding(const decode_args<Config>& args) {
  constexpr int quads = Config::latent / 4;
  MLA_NO_UNROLL
  for (int token = first_padding_token(args) + arch::workgroup_index(); token < args.tokens;
       token += arch::workgroup_count()) {
    MLA_NO_UNROLL
    for (int quad = arch::thread_index(); quad < heads_of(args) * quads; quad += Threads) {
      write_output(args, {token, quad / quads}, quad % quads * 4, {}, -infinity);
    }
  }
}

}  // namespace mla::detail
