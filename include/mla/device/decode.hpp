// The host entry points of decode on a GPU. They act on the calling thread's current device, only enqueue
// work on the stream, and may be captured in a graph.
#pragma once

#include <cstddef>
#include <optional>

#include "mla/device/launch.hpp"
#include "mla/kernel/decode.hpp"
#include "mla/kernel/reduce.hpp"

namespace mla {
namespace detail {

/// `decode` for a program that compiles its kernels one at a time: the part of the call that falls to the
/// kernel of `Rows`, if any. The whole call is this for what kernel_rows() gives, and under batch invariance
/// also for the tallest, in either order.
template <int Rows, class Config>
status decode_with_rows(const decode_args<Config>& args, stream queue) {
  if (const status checked = check_arguments(args); !checked.ok()) return checked;
  if (Rows != kernel_rows(args.batch, args.tokens, args.heads, args.batch_invariant) &&
      !(args.batch_invariant && Rows == tallest_kernel_rows))
    return invalid_argument("Rows", "must be what kernel_rows gives");
  const kernel_choice last = last_kernel(args);
  const std::optional<kernel_choice> own = last.rows == Rows ? last : kernel_before(last);
  if (!own) return {};
  return with_device([&](auto device) {
    constexpr target chosen = decltype(device)::value;
    return with_plan<chosen, Rows>(args, device, own->served, [&](const decode_plan& plan) {
      return launch_both(decode_kernel<Config, chosen, Rows>, reduce_kernel<Config>, args, plan, queue);
    });
  });
}

}  // namespace detail

/// The workspace that `decode` needs. Reads only batch, tokens, heads, splits and batch_invariant.
template <class Config>
status workspace_size(const decode_args<Config>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    constexpr detail::target chip = decltype(device)::value;
    return detail::with_kernel<chip, Config>(detail::last_kernel(args), [&](auto rows, auto /*served*/) {
      bytes = detail::plan_decode<chip, decltype(rows)::value>(args, device).workspace_bytes;
      return status{};
    });
  });
}

/// Applies the rules that `decode` applies to its arguments and the device, and launches nothing.
template <class Config>
status check(const decode_args<Config>& args) {
  return detail::for_each_kernel(args, [](const auto&... /*launch*/) { return status{}; });
}

/// The whole call: two launches, or one if `splits` is 1. Batch invariance with `qo_indptr` may take twice as
/// many.
template <class Config>
status decode(const decode_args<Config>& args, stream queue = nullptr) {
  return detail::for_each_kernel(args, [&](auto device, auto rows, const decode_plan& plan,
                                           bool /*is_last*/) {
    return detail::launch_both(detail::decode_kernel<Config, decltype(device)::value, decltype(rows)::value>,
                               detail::reduce_kernel<Config>, args, plan, queue);
  });
}

/// All but the last merge. The requests that it is for stay in the workspace until `reduce`.
template <class Config>
status decode_partials(const decode_args<Config>& args, stream queue = nullptr) {
  return detail::for_each_kernel(args, [&](auto device, auto rows, const decode_plan& plan, bool is_last) {
    const auto kernel = detail::decode_kernel<Config, decltype(device)::value, decltype(rows)::value>;
    return is_last ? detail::launch_decode(kernel, args, plan, queue)
                   : detail::launch_both(kernel, detail::reduce_kernel<Config>, args, plan, queue);
  });
}

/// That merge alone. The arguments and the workspace are as `decode_partials` left them.
template <class Config>
status reduce(const decode_args<Config>& args, stream queue = nullptr) {
  return detail::for_each_kernel(
      args, [&](auto /*device*/, auto /*rows*/, const decode_plan& plan, bool is_last) {
        return is_last ? detail::launch_reduce(detail::reduce_kernel<Config>, args, plan, queue) : status{};
      });
}

/// `check` for a kernel of your own that you launch by hand.
template <class Config>
status check(const decode_args<Config>& args, const decode_plan& plan) {
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  decode_plan wanted;
  if (const status made = make_plan(args, wanted); !made.ok()) return made;
  if (plan != wanted)
    return detail::invalid_argument("plan", "must be what make_plan gives for these arguments");
  return detail::check_workspace(args, plan.workspace_bytes);
}

/// `reduce` after a kernel of your own.
template <class Config>
status reduce(const decode_args<Config>& args, const decode_plan& plan, stream queue = nullptr) {
  const status checked = check(args, plan);
  if (!checked.ok() || args.tokens == 0) return checked;
  return detail::launch_reduce(detail::reduce_kernel<Config>, args, plan, queue);
}

}  // namespace mla
