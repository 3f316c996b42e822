// From the device in use and the sizes of a call to a main loop and its plan.
#pragma once

#include <type_traits>
#include <utility>

#include "mla/arch/arch.hpp"
#include "mla/block/block.hpp"
#include "mla/device/check.hpp"

namespace mla::detail {

template <auto Value>
using constant = std::integral_constant<decltype(Value), Value>;

/// Returns call(constant<target>, compute units) for the calling thread's device.
template <class Call>
status with_device(Call call) {
  arch::device_info device;
  if (const status found = arch::query_device(device); !found.ok()) return found;
#if MLA_HIP
  if (device.target == target::gfx942) return call(constant<target::gfx942>{}, device.compute_units);
  return call(constant<target::gfx950>{}, device.compute_units);
#else
  return call(constant<target::sm_90a>{}, device.compute_units);
#endif
}

/// Returns call(constant<rows>) for the least choice that holds `rows`, or else the largest. Tiles that the
/// config's head count outgrows are not compiled.
template <class Config, int First, int... Rest, class Call>
status with_fitting_rows(int rows, std::integer_sequence<int, First, Rest...> /*choices*/, Call call) {
  if constexpr (sizeof...(Rest) == 0) {
    return call(constant<First>{});
  } else {
    if constexpr (Config::heads <= First) {
      if (rows <= First) return call(constant<First>{});
    }
    return with_fitting_rows<Config>(rows, std::integer_sequence<int, Rest...>{}, call);
  }
}

/// Returns call(constant<Rows>) for the kernel's `Rows` parameter.
template <target Target, class Config, class Call>
status with_tile_rows(const decode_args<Config>& args, Call call) {
  if constexpr (requested_tile<Config, Target>.rows != automatic) {
    return call(constant<automatic>{});
  } else {
    // The mean number of query tokens depends on a request's neighbours, so batch invariance goes by heads.
    const int queries = args.batch_invariant || args.batch == 0 ? 1 : ceil_div(args.tokens, args.batch);
    return with_fitting_rows<Config>(queries * args.heads, typename tile_rows<Config, Target>::choices{},
                                     call);
  }
}

template <target Target, int Rows, class Config>
decode_plan plan_decode(const decode_args<Config>& args, int compute_units) {
  using loop = select_mainloop<Config, Target, Rows>;
  schedule_plan schedule = plan_schedule(args, loop::shape.rows, loop::costs,
                                         compute_units * loop::workgroups_per_cu, most_merged_parts);
  const std::size_t workspace_bytes = workspace<Config>::lay_out(schedule);
  const int workgroups = schedule.teams * schedule.team_size;
  return {
      .workgroups = workgroups,
      .threads = loop::threads,
      .shared_bytes = sizeof(decode_storage<loop>),
      .workspace_bytes = workspace_bytes,
      .reduce_workgroups = schedule.lists == 0 ? 0 : workgroups * ceil_div(schedule.tile_rows, merged_rows),
      .schedule = schedule};
}

/// Returns call(constant<Rows>, plan) for the kernel that serves these arguments on this device.
template <class Config, class Call>
status with_plan(const decode_args<Config>& args, Call call) {
  return with_device([&](auto device, int compute_units) {
    constexpr target chosen = decltype(device)::value;
    return with_tile_rows<chosen>(args, [&](auto rows) {
      return call(rows, plan_decode<chosen, decltype(rows)::value>(args, compute_units));
    });
  });
}

/// The same, after every check.
template <class Config, class Call>
status with_checked_plan(const decode_args<Config>& args, Call call) {
  if (const status checked = check_arguments(args); !checked.ok()) return checked;
  return with_plan(args, [&](auto rows, const decode_plan& plan) {
    const status checked = check_workspace(args, plan.workspace_bytes);
    return !checked.ok() || args.tokens == 0 ? checked : call(rows, plan);
  });
}

}  // namespace mla::detail
