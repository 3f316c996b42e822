// From the device in use and the sizes of a call to a main loop and its plan.
#pragma once

#include <cstddef>
#include <iterator>
#include <optional>
#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/block/decode.hpp"
#include "mla/block/reduce.hpp"
#include "mla/check/decode.hpp"
#include "mla/schedule/thresholds.hpp"

namespace mla::detail {

template <auto Value>
using constant = std::integral_constant<decltype(Value), Value>;

/// A device whose target is a constant.
template <target Target>
struct device_of : arch::device_info {
  static constexpr detail::target value = Target;
};

/// Returns call(device_of<target>) for the calling thread's device.
template <class Call>
status with_device(Call call) {
  arch::device_info device;
  if (const status found = arch::query_device(device); !found.ok()) return found;
#if MLA_HIP
  if (device.target == target::gfx942) return call(device_of<target::gfx942>{device});
  return call(device_of<target::gfx950>{device});
#else
  return call(device_of<target::sm_90a>{device});
#endif
}

/// One of the library's kernels, and the requests that it is launched for.
struct kernel_choice {
  int rows;
  served_rows served{};
};

/// The kernel of a call, or the last of its two.
///
/// The bits of a result depend on the kernel, so under batch invariance a request's own rows choose it: that
/// of one query token if it holds them, and otherwise the tallest. With `qo_indptr` a batch may have both.
template <class Config>
kernel_choice last_kernel(const decode_args<Config>& args) {
  const int rows = kernel_rows(args.batch, args.tokens, args.heads, args.batch_invariant);
  const int most_queries = args.qo_indptr != nullptr ? args.tokens : args.tokens / max(args.batch, 1);
  if (!args.batch_invariant || rows == tallest_kernel_rows || most_queries * args.heads <= rows)
    return {rows};
  if (args.qo_indptr == nullptr) return {tallest_kernel_rows};
  return {rows, {.most = rows}};
}

/// The kernel for the requests that `last` leaves out, if it does.
constexpr std::optional<kernel_choice> kernel_before(kernel_choice last) {
  if (last.served.most == max_int) return std::nullopt;
  return kernel_choice{tallest_kernel_rows, {.least = last.served.most + 1}};
}

/// Returns call(constant<Rows>, the requests that it serves). A config that fixes its rows has one kernel.
template <target Target, class Config, std::size_t Choice = 0, class Call>
status with_kernel(kernel_choice chosen, Call call) {
  if constexpr (requested_tile<Config, Target>.rows != automatic) {
    return call(constant<automatic>{}, served_rows{});
  } else {
    if constexpr (Choice + 1 < std::size(kernel_row_choices)) {
      if (chosen.rows > kernel_row_choices[Choice])
        return with_kernel<Target, Config, Choice + 1>(chosen, call);
    }
    return call(constant<int{kernel_row_choices[Choice]}>{}, chosen.served);
  }
}

template <target Target, int Rows, class Config>
decode_plan plan_decode(const decode_args<Config>& args, const arch::device_info& device,
                        served_rows served = {}) {
  using loops = kernel_loops<Config, Target, Rows>;
  using loop = typename loops::main;
  static_assert(sizeof(decode_storage<loops>) <= shared_memory_of(Target),
                "A tile must leave room in shared memory for the scheduler.");
  constexpr int row_bytes = row_layout<Config>::bytes;
  schedule_plan schedule = plan_schedule(args,
                                         {.tile_rows = loop::shape.rows,
                                          .costs = loop::costs,
                                          .small_costs = loops::small::costs,
                                          .small_tokens = loops::has_small ? loop::costs.small_tokens : 0,
                                          .memory_ratio = memory_over_products(row_bytes, loop::shape.rows),
                                          .workgroups = device.compute_units * loop::workgroups_per_cu,
                                          .most_parts = most_merged_parts,
                                          .has_headroom = device.cus_outrun_memory},
                                         served);
  const std::size_t workspace_bytes = workspace<Config>::lay_out(schedule);
  return {.workgroups = schedule.workgroups,
          .threads = loop::threads,
          .shared_bytes = sizeof(decode_storage<loops>),
          .workspace_bytes = workspace_bytes,
          .reduce_workgroups = schedule.lists * workgroups_to_a_list(loop::shape.rows),
          .schedule = schedule};
}

/// For checked arguments: returns call(plan), unless the workspace is at fault or there is nothing to do.
template <target Target, int Rows, class Config, class Call>
status with_plan(const decode_args<Config>& args, const arch::device_info& device, served_rows served,
                 Call call) {
  const decode_plan plan = plan_decode<Target, Rows>(args, device, served);
  const status checked = check_workspace(args, plan.workspace_bytes);
  return !checked.ok() || args.tokens == 0 ? checked : call(plan);
}

/// After every check, returns call(device_of<target>, constant<Rows>, plan, is_last) for each of the
/// library's kernels that the call needs, until one fails. Both need the same workspace.
template <class Config, class Call>
status for_each_kernel(const decode_args<Config>& args, Call call) {
  if (const status checked = check_arguments(args); !checked.ok()) return checked;
  return with_device([&](auto device) {
    constexpr target chip = decltype(device)::value;
    const auto visit = [&](kernel_choice chosen, bool is_last) {
      return with_kernel<chip, Config>(chosen, [&](auto rows, served_rows served) {
        return with_plan<chip, decltype(rows)::value>(
            args, device, served, [&](const decode_plan& plan) { return call(device, rows, plan, is_last); });
      });
    };
    const kernel_choice last = last_kernel(args);
    if (const auto first = kernel_before(last); first && requested_tile<Config, chip>.rows == automatic) {
      if (const status done = visit(*first, false); !done.ok()) return done;
    }
    return visit(last, true);
  });
}

}  // namespace mla::detail
