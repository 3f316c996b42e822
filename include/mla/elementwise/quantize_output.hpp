// One octet of an attention's output, on its way to the output projection. `row` is token * heads + head.
#pragma once

#include "mla/core/quantize_output_args.hpp"
#include "mla/elementwise/rotate.hpp"
#include "mla/format/ds_v4.hpp"

namespace mla::detail {

template <class In, class Out>
MLA_HOST_DEVICE octet unrotated_octet(const quantize_output_args<In, Out>& args, int row, int column) {
  constexpr int rotated_width = quantize_output_args<In, Out>::rotated_width;
  constexpr int plain_width = quantize_output_args<In, Out>::width - rotated_width;
  const int token = quotient(row, args.heads);
  const In* values = args.input.row(token, row - (token * args.heads));
  const octet given = load_octet(values + column);
  if (column < plain_width || args.rotary.pairing == rope_pairing::none) return given;
  return rotated<rotated_width, /*Back=*/true>(given, args.rotary, token, values + plain_width,
                                               column - plain_width);
}

/// `largest` is the block's magnitude. A block that holds a NaN gets one for its scale.
template <class In, class Out>
MLA_HOST_DEVICE void store_output_octet(const quantize_output_args<In, Out>& args, int row, int column,
                                        const octet& values, float largest) {
  const int group_heads = quotient(args.heads, args.groups);
  const int token = quotient(row, args.heads);
  const int head = row - (token * args.heads);
  const int group = quotient(head, group_heads);
  const int in_group = ((head - (group * group_heads)) * quantize_output_args<In, Out>::width) + column;
  const float scale = to_float(fp8_power_scale<Out>(largest, 1e-10F));
  write_octet(args.codes.row(token, group), in_group, times(values, 1.0F / scale));  // which is exact
  if ((column & (args.block - 1)) != 0) return;
  const group_scales& scales = args.scales;
  const int block = args.block == 32 ? in_group / 32 : in_group / 128;
  scales.data[(token * scales.token_stride) + (group * scales.group_stride) + (block * scales.block_stride)] =
      scale;
}

}  // namespace mla::detail
