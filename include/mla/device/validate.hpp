// Finds what is corrupt in the tables of a call on a GPU.
#pragma once

#include <cstddef>

#include "mla/check/tables.hpp"
#include "mla/device/decode.hpp"

namespace mla {

/// Applies the rules of `check`, except those for the workspace, and then reads the offsets, lengths and page
/// ids that `decode` would read. Names the first request and entry at fault, or else a request
/// that is too long for its `splits`. It waits for the stream, so it cannot be captured in a graph.
template <class Config>
status validate(const decode_args<Config>& args, stream queue = nullptr) {
  const auto copy = [](void* host, const void* source, std::size_t bytes, void* context) {
    return detail::arch::copy_to_host(host, source, bytes, static_cast<stream>(context));
  };
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    constexpr detail::target chip = decltype(device)::value;
    return detail::with_kernel<chip, Config>(detail::last_kernel(args), [&](auto rows, auto /*served*/) {
      const decode_plan plan = detail::plan_decode<chip, decltype(rows)::value>(args, device);
      return detail::validate_tables(args, {detail::most_merged_parts, plan.schedule.expected.teams}, copy,
                                     queue);
    });
  });
}

}  // namespace mla
