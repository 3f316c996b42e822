// The kernels of quantize, append, gather and merge. Each lets the next kernel start before it ends.
#pragma once

#include <cstdint>

#include "mla/arch/reduce.hpp"
#include "mla/elementwise/append.hpp"
#include "mla/elementwise/gather.hpp"
#include "mla/elementwise/merge.hpp"
#include "mla/elementwise/quantize.hpp"
#include "mla/launch/policy.hpp"

namespace mla::detail {

/// As for the main loops, a bound of one thread tells the host that the program was not compiled for its GPU.
template <int Threads>
inline constexpr int launch_bound = arch::compiled_target == target::none ? 1 : Threads;

MLA_DEVICE void follow_previous_kernel() {
  chosen_launch::wait_for_previous();
  chosen_launch::allow_next();
}

inline constexpr int elementwise_threads = 256;

/// This thread's number in the grid, and the size of the grid.
MLA_DEVICE std::int64_t grid_thread() {
  return (std::int64_t{arch::workgroup_index()} * elementwise_threads) + arch::thread_index();
}
MLA_DEVICE std::int64_t grid_threads() { return std::int64_t{arch::workgroup_count()} * elementwise_threads; }

struct larger {
  MLA_DEVICE float operator()(float a, float b) const { return arch::fmax(a, b); }
};

using largest_reduce = arch::workgroup_reduce<float, elementwise_threads>;

/// The shared memory of the two kernels of quantize.
struct quantize_storage {
  largest_reduce::storage reduce;
  float scale;
};

/// In thread 0, the largest value of any thread.
MLA_DEVICE float workgroup_largest(float value) {
  return largest_reduce::reduce(arch::shared_memory<quantize_storage>().reduce, value, larger{});
}

/// Leaves each workgroup's largest finite magnitude in the workspace.
template <class In, class Out>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void find_largest_kernel(const quantize_args<In, Out> args) {
  follow_previous_kernel();
  const float largest =
      workgroup_largest(largest_input(args, grid_thread(), octet_count(args), grid_threads()));
  if (arch::thread_index() == 0) static_cast<float*>(args.workspace)[arch::workgroup_index()] = largest;
}

/// `found` is the number of workgroups of find_largest_kernel. With 0, each workgroup reads the whole input.
template <class In, class Out>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void quantize_kernel(const quantize_args<In, Out> args,
                                                                      const int found) {
  follow_previous_kernel();
  float scale = 0.0F;
  if (args.dynamic_scale == nullptr) {
    scale = *args.scale;
  } else {
    const int thread = arch::thread_index();
    float largest = found == 0 ? largest_input(args, thread, octet_count(args), elementwise_threads) : 0.0F;
    for (int i = thread; i < found; i += elementwise_threads) {
      largest = arch::fmax(largest, static_cast<const float*>(args.workspace)[i]);
    }
    largest = workgroup_largest(largest);
    float& shared_scale = arch::shared_memory<quantize_storage>().scale;
    if (thread == 0) shared_scale = fp8_scale<Out>(largest);
    arch::sync_workgroup();
    scale = shared_scale;
    if (grid_thread() == 0) *args.dynamic_scale = scale;
  }
  for (std::int64_t i = grid_thread(); i < octet_count(args); i += grid_threads())
    quantize_octet(args, i, scale);
}

/// A thread for each octet of a row, in whole waves of either size.
template <class Config>
inline constexpr int append_threads = round_up(row_layout<Config>::key_width / 8, 64);

/// The largest `value` among each `Lanes` neighbouring lanes, a power of two.
template <int Lanes>
MLA_DEVICE float largest_of_lanes(float value) {
  if constexpr (Lanes > 1) value = arch::reduce_lanes<Lanes>(value, larger{});
  return value;
}

/// The magnitude of the scale block that holds this thread's octet, `values`. The whole wave must call it.
template <class Config, class Input>
MLA_DEVICE float magnitude_of_block(const append_args<Config, Input>& args, int token, const octet& values) {
  constexpr int octets = row_layout<Config>::scale_block / 8;
  if constexpr (arch::wave_size % max(octets, 1) == 0) {
    return largest_of_lanes<octets>(block_magnitude(values));
  } else {
    // Blocks cross from wave to wave. Each wave reads them all for itself, so that none waits for another.
    float own = 0.0F;
    for (int block = 0; block < row_layout<Config>::scale_count; ++block) {
      float largest = 0.0F;
      for (int i = arch::thread_index() % arch::wave_size; i < octets; i += arch::wave_size) {
        largest = arch::fmax(largest, block_magnitude(new_octet(args, token, ((block * octets) + i) * 8)));
      }
      largest = largest_of_lanes<arch::wave_size>(largest);
      if (block == arch::thread_index() / octets) own = largest;
    }
    return own;
  }
}

/// A workgroup writes one token at a time. A decode step waits for all of this, so the slot, the values and
/// the scale are fetched in one round trip, whatever the slot turns out to be.
template <class Config, class Input>
MLA_KERNEL(launch_bound<append_threads<Config>>, 1) void append_kernel(
    const append_args<Config, Input> parameter) {
  follow_previous_kernel();
  for (int token = arch::workgroup_index(); token < parameter.tokens; token += arch::workgroup_count()) {
    const auto& args = arch::reread_parameter(parameter, 0);
    const int column = arch::fresh_thread() * 8;
    const bool active = column < row_layout<Config>::key_width;
    const std::int64_t slot = args.slots[token];
    const octet values = new_octet(args, token, active ? column : 0);
    const float largest = magnitude_of_block(args, token, values);
    const row_location row = locate_slot<Config>(args.cache, slot);
    if (active && row.state == row_state::present) append_octet(args, row, column, values, largest);
  }
}

template <class Config, class Output>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void gather_kernel(const gather_args<Config, Output> args) {
  follow_previous_kernel();
  constexpr int row_octets = row_layout<Config>::key_width / 8;
  for (std::int64_t i = grid_thread(); i < octet_count(args); i += grid_threads()) {
    gather_octet(args, static_cast<int>(i / row_octets), static_cast<int>(i % row_octets) * 8);
  }
}

template <class T, class Out>
MLA_KERNEL(launch_bound<elementwise_threads>, 1) void merge_kernel(const merge_args<T, Out> args) {
  follow_previous_kernel();
  const int row_octets = args.width / 8;
  for (std::int64_t i = grid_thread(); i < octet_count(args); i += grid_threads()) {
    merge_octet(args, static_cast<int>(i / row_octets), static_cast<int>(i % row_octets) * 8);
  }
}

}  // namespace mla::detail
