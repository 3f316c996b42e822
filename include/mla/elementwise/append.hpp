// Writes one octet of a new token into the cache. A token's columns count through latent, then rope.
#pragma once

#include <cstdint>

#include "mla/core/append_args.hpp"
#include "mla/elementwise/octet.hpp"
#include "mla/elementwise/rotate.hpp"
#include "mla/elementwise/slot.hpp"
#include "mla/format/half.hpp"

namespace mla::detail {

/// The values to be stored from `column` on, before any block scale.
template <class Config, class Input>
MLA_HOST_DEVICE octet new_octet(const append_args<Config, Input>& args, int token, int column) {
  constexpr int plain_width = row_layout<Config>::plain_width;
  const bool plain = column < plain_width;
  const Input* row = plain ? args.latent.row(token) : args.rope.row(token);
  const int first = plain ? column : column - plain_width;
  const float scale = args.cache.scale == nullptr ? 1.0F : *args.cache.scale;
  octet values = load_octet(row + first);
  if (!plain && args.rotary.pairing != rope_pairing::none) {
    values = rotated<row_layout<Config>::rotated_width>(values, args.rotary, token, row, first);
  }
  return scale == 1.0F ? values : divided(values, scale);
}

/// `largest` is the block's magnitude, and means nothing in a format without block scales.
template <class Config, class Input>
MLA_HOST_DEVICE void append_octet(const append_args<Config, Input>& args, row_location row, int column,
                                  octet values, [[maybe_unused]] float largest) {
  using layout = row_layout<Config>;
  if constexpr (layout::has_tail) {
    if (const int in_tail = column - layout::coded_width; in_tail >= 0) {
      element<bf16>::write(layout::tail_of(args.cache.latent.row(row.page, row.offset)), in_tail, values);
      if (in_tail == 0) args.cache.block_scales.row(row.page, row.offset)[layout::scale_count] = {};
      return;
    }
  }
  if constexpr (layout::scale_block != 0) {
    if (column < layout::scaled_values) {
      const auto scale = layout::block_scale(largest);
      if (column % layout::scale_block == 0) {
        args.cache.block_scales.row(row.page, row.offset)[column / layout::scale_block] = scale;
      }
      values = divided(values, to_float(scale));
    }
  }
  if (column < Config::latent) {
    write_octet(args.cache.latent.row(row.page, row.offset), column, values);
  } else {
    write_octet(args.cache.rope.row(row.page, row.offset), column - Config::latent, values);
  }
}

}  // namespace mla::detail
