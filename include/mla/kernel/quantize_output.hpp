// The kernel of quantize_output. It may start while the kernel before it ends.
#pragma once

#include <cstdint>

#include "mla/elementwise/quantize_output.hpp"
#include "mla/kernel/elementwise.hpp"

namespace mla::detail {

/// A row is whole waves, so the lanes of a block are always there together.
template <class In, class Out>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void quantize_output_kernel(
    const quantize_output_args<In, Out> args) {
  follow_previous_kernel();
  constexpr int row_octets = quantize_output_args<In, Out>::width / 8;
  static_assert(row_octets % arch::wave_size == 0);
  for (std::int64_t i = grid_thread(); i < octet_count(args); i += grid_threads()) {
    const auto row = static_cast<int>(i / row_octets);
    const int column = static_cast<int>(i % row_octets) * 8;
    const octet values = unrotated_octet(args, row, column);
    const float own = block_magnitude(values);
    const float largest = args.block == 32 ? largest_of_lanes<32 / 8>(own) : largest_of_lanes<128 / 8>(own);
    store_output_octet(args, row, column, values, largest);
  }
}

}  // namespace mla::detail
