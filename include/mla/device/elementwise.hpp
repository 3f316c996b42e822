// The host entry points of quantize, append, gather and merge on a GPU. They act on the calling thread's
// current device, only enqueue work on the stream, and may be captured in a graph.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/check/elementwise.hpp"
#include "mla/device/stream.hpp"
#include "mla/kernel/elementwise.hpp"
#include "mla/kernel/quantize_output.hpp"

namespace mla {
namespace detail {

/// Enough to fill any device several times; the kernels loop over what is left.
inline constexpr int max_workgroups = 1 << 16;

/// A thread for each octet.
inline arch::launch_shape octet_grid(std::int64_t octets, int most_workgroups, int shared_bytes = 0) {
  const auto workgroups =
      clamp<std::int64_t>(ceil_div<std::int64_t>(octets, elementwise_threads), 1, most_workgroups);
  return {static_cast<int>(workgroups), elementwise_threads, shared_bytes, true};
}

/// Up to this many values, every workgroup finds the scale for itself, which saves a launch.
inline constexpr std::int64_t one_launch_values = 16384;

/// The workgroups that search the input in a launch of their own, or 0. Each leaves a float in the workspace.
template <class In, class Out>
int searching_workgroups(const quantize_args<In, Out>& args) {
  if (args.scale != nullptr || args.count <= one_launch_values) return 0;
  return octet_grid(octet_count(args), 1024).workgroups;
}

}  // namespace detail

/// The workspace that `quantize` needs: none with a static scale, and never more than 4096 bytes. Reads only
/// `count` and whether `scale` is set.
template <class In, class Out>
status workspace_size(const quantize_args<In, Out>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  bytes = static_cast<std::size_t>(detail::searching_workgroups(args)) * sizeof(float);
  return {};
}

/// One launch, or two where it needs a workspace.
template <class In, class Out>
status quantize(const quantize_args<In, Out>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  const int searching = detail::searching_workgroups(args);
  const status fits = detail::check_workspace(args, static_cast<std::size_t>(searching) * sizeof(float));
  if (!fits.ok()) return fits;

  const auto grid = [&](int most_workgroups) {
    return detail::octet_grid(detail::octet_count(args), most_workgroups, sizeof(detail::quantize_storage));
  };
  if (searching > 0) {
    const status launched =
        detail::arch::launch(detail::find_largest_kernel<In, Out>, grid(searching), queue, args);
    if (!launched.ok()) return launched;
  }
  // Each workgroup reads all that the search left, so they are kept few.
  return detail::arch::launch(detail::quantize_kernel<In, Out>, grid(2048), queue, args, searching);
}

/// One launch. It waits for the kernel before it in the ordinary way: on Hopper an overlap costs 0.5 us after
/// a kernel that does not allow for it, as those that make a layer's new rows do not.
template <class Config, class Input>
status append(const append_args<Config, Input>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok() || args.tokens == 0) return checked;
  const int workgroups = detail::min(args.tokens, detail::max_workgroups);
  return detail::arch::launch(detail::append_kernel<Config, Input>,
                              {workgroups, detail::append_threads<Config>, 0, false}, queue, args);
}

/// One launch.
template <class Config, class Output>
status gather(const gather_args<Config, Output>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok() || args.tokens == 0) return checked;
  return detail::arch::launch(detail::gather_kernel<Config, Output>,
                              detail::octet_grid(detail::octet_count(args), detail::max_workgroups), queue,
                              args);
}

/// One launch.
template <class In, class Out>
status quantize_output(const quantize_output_args<In, Out>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok() || args.tokens == 0) return checked;
  const int workgroups = detail::ceil_div(args.tokens * args.heads, detail::output_workgroup_rows);
  return detail::arch::launch(
      detail::quantize_output_kernel<In, Out>,
      {detail::min(workgroups, detail::max_workgroups), detail::elementwise_threads, 0, true}, queue, args);
}

/// One launch.
template <class T, class Out = T>
status merge(const merge_args<T, Out>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok() || args.tokens == 0) return checked;
  return detail::arch::launch(detail::merge_kernel<T, Out>,
                              detail::octet_grid(detail::octet_count(args), detail::max_workgroups), queue,
                              args);
}

}  // namespace mla
