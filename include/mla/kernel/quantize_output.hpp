// The kernel of quantize_output. It may start while the kernel before it ends.
#pragma once

#include "mla/elementwise/quantize_output.hpp"
#include "mla/kernel/elementwise.hpp"

namespace mla::detail {

/// A row's lanes take 128 values at a time. Each finds its addresses once for four octets, which would
/// otherwise cost more than the arithmetic.
inline constexpr int output_row_lanes = 16;
inline constexpr int output_workgroup_rows = elementwise_threads / output_row_lanes;

template <class In, class Out>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void quantize_output_kernel(
    const quantize_output_args<In, Out> args) {
  follow_previous_kernel();
  constexpr int step = output_row_lanes * 8;
  constexpr int steps = quantize_output_args<In, Out>::width / step;
  const int rows = args.tokens * args.heads;
  const int column = arch::thread_index() % output_row_lanes * 8;
  for (int first = arch::workgroup_index() * output_workgroup_rows; first < rows;
       first += arch::workgroup_count() * output_workgroup_rows) {
    // Lanes past the end repeat the last row and store nothing: the whole wave must join the reductions.
    const int own = first + (arch::thread_index() / output_row_lanes);
    const int row = min(own, rows - 1);
    octet values[steps];
    float largest[steps];
    MLA_UNROLL
    for (int i = 0; i < steps; ++i) values[i] = unrotated_octet(args, row, column + (i * step));
    MLA_UNROLL
    for (int i = 0; i < steps; ++i) largest[i] = block_magnitude(values[i]);
    // The four reductions go in step. Those of arch/reduce.hpp would each wait for the one before.
    for (int lanes = 1; lanes * 8 < args.block; lanes *= 2) {
      MLA_UNROLL
      for (float& magnitude : largest) magnitude = arch::fmax(magnitude, arch::shuffle_xor(magnitude, lanes));
    }
    if (own == row) {
      MLA_UNROLL
      for (int i = 0; i < steps; ++i)
        store_output_octet(args, row, column + (i * step), values[i], largest[i]);
    }
  }
}

}  // namespace mla::detail
