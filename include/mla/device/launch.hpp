// Launches kernels that are made of the mla::block functions: the library's own, and yours.
#pragma once

#include <cstddef>
#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/device/dispatch.hpp"
#include "mla/device/stream.hpp"

namespace mla {
namespace detail {

template <class Config, int Rows, class... More>
status launch_decode(void (*kernel)(block::parameters<Config, Rows>, More...),
                     const decode_args<Config>& args, const decode_plan& plan, stream queue,
                     const More&... more) {
  return arch::launch(kernel, {plan.workgroups, plan.threads, plan.shared_bytes, chosen_launch::overlaps},
                      queue, block::parameters<Config, Rows>{args, plan}, more...);
}

template <class Config, class... More>
status launch_reduce(void (*kernel)(block::parameters<Config>, More...), const decode_args<Config>& args,
                     const decode_plan& plan, stream queue, const More&... more) {
  if (plan.reduce_workgroups == 0) return {};
  return arch::launch(kernel,
                      {plan.reduce_workgroups, block::reduce<Config>::threads, 0, chosen_launch::overlaps},
                      queue, block::parameters<Config>{args, plan}, more...);
}

template <class Config, int Rows, class... More>
status launch_both(void (*first)(block::parameters<Config, Rows>, More...),
                   void (*second)(block::parameters<Config>, More...), const decode_args<Config>& args,
                   const decode_plan& plan, stream queue, const More&... more) {
  const status launched = launch_decode(first, args, plan, queue, more...);
  return launched.ok() ? launch_reduce(second, args, plan, queue, more...) : launched;
}

}  // namespace detail

/// The plan for a kernel of your own made of block::decode<Config, Rows>. Reads what `workspace_size` reads.
template <int Rows, class Config>
status make_plan(const decode_args<Config>& args, decode_plan& plan) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    plan = detail::plan_decode<decltype(device)::value, Rows>(args, device);
    return status{};
  });
}

/// The same for block::decode<Config>.
template <class Config>
status make_plan(const decode_args<Config>& args, decode_plan& plan) {
  return make_plan<automatic>(args, plan);
}

/// `decode` with kernels of your own, made of block::decode<Config, Rows> and block::reduce<Config>. Both get
/// `more` after their first parameter. The workspace is that of make_plan<Rows>.
template <class Config, int Rows, class... More>
status launch(void (*first)(block::parameters<Config, Rows>, More...),
              void (*second)(block::parameters<Config>, More...), const decode_args<Config>& args,
              stream queue = nullptr, const std::type_identity_t<More>&... more) {
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    return detail::with_plan<decltype(device)::value, Rows>(args, device, {}, [&](const decode_plan& plan) {
      return detail::launch_both(first, second, args, plan, queue, more...);
    });
  });
}

}  // namespace mla
