// mla.append.
#pragma once

#include <cstdint>

#include "cache.hpp"

namespace mla::python {

template <class T>
matrix<const T> read_matrix(const argument& source, std::int64_t count, int width, const char* layout,
                            std::int64_t alignment) {
  source.expect<T>({count, width}, layout);
  source.expect_rows(alignment);
  return {source.data<T>(), source.strides()[0]};
}

/// Reads up to four arguments, which must be the last: the positions if there are any, the tables and the
/// pairing.
inline rotary_embedding read_rotary(call& from, int tokens, int width) {
  rotary_embedding rotary;
  if (const argument positions = from.optional_tensor("rotary.positions")) {
    constexpr const char* layout = "positions, rope / 2";
    rotary.positions = read_indices(positions, tokens);
    const argument cos = from.tensor("rotary.cos");
    rotary.cos = read_matrix<float>(cos, any, width / 2, layout, sizeof(float));
    rotary.table_rows = cos.shape()[0];
    rotary.sin =
        read_matrix<float>(from.tensor("rotary.sin"), rotary.table_rows, width / 2, layout, sizeof(float));
    rotary.pairing = from.flag("rotary.pairing") ? rope_pairing::interleaved : rope_pairing::halves;
  }
  return rotary;
}

template <class Config, class Input>
void append(call& from) {
  using widths = detail::row_layout<Config>;
  append_args<Config, Input> args;
  args.cache = read_cache<Config, access::write>(from);
  const argument latent = from.tensor("latent");
  args.latent = read_matrix<Input>(latent, any, widths::plain_width, "tokens, latent", 16);
  args.tokens = latent.size(0);
  if (const argument rope = widths::rotated_width > 0 ? from.tensor("rope") : from.optional_tensor("rope")) {
    args.rope = read_matrix<Input>(rope, args.tokens, widths::rotated_width, "tokens, rope", 16);
  }
  args.slots = read_indices(from.tensor("slots"), args.tokens);
  args.rotary = read_rotary(from, args.tokens, widths::rotated_width);
  raise_unless_ok(backend::append(args, from.executor()));
}

}  // namespace mla::python
