// The host entry points of the indexer on a GPU. They act on the calling thread's current device. All but
// `validate` only enqueue work on the stream, and may be captured in a graph.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "mla/check/select.hpp"
#include "mla/device/dispatch.hpp"
#include "mla/device/elementwise.hpp"
#include "mla/device/stream.hpp"
#include "mla/kernel/select.hpp"

namespace mla {
namespace detail {

template <target Target, class Config, class... More>
status launch_selection(void (*first)(block::score_parameters<Config>, More...),
                        void (*second)(block::choose_parameters, More...), const select_args<Config>& args,
                        int workgroups, stream queue, const More&... more) {
  select_workspace workspace;
  const status fits = check_workspace(args, workspace.lay_out(nullptr, args.tokens, args.k, workgroups));
  if (!fits.ok() || args.tokens == 0) return fits;
  workspace.lay_out(args.workspace, args.tokens, args.k, workgroups);

  using scorer = token_scorer<Config, Target>;
  const key_lookup lookup({args.keys.pages, args.keys.page_size});
  const bool aligned = is_aligned(args.keys.codes.data, 16) &&
                       strides_are_multiples(args.keys.codes, args.keys.pages, args.keys.page_size, 16);
  const status scored = arch::launch(
      first, {workgroups, scorer::threads, sizeof(typename scorer::storage), chosen_launch::overlaps}, queue,
      block::score_parameters<Config>{args, workspace, lookup, aligned}, more...);
  if (!scored.ok() || args.k == 0) return scored;
  return arch::launch(
      second, {args.tokens, token_chooser::threads, sizeof(token_chooser::storage), chosen_launch::overlaps},
      queue, block::choose_parameters{args.positions, args.k, workspace}, more...);
}

}  // namespace detail

/// The workspace that `select_tokens` needs. Reads only `tokens` and `k`.
template <class Config>
status workspace_size(const select_args<Config>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    bytes = detail::select_workspace{}.lay_out(nullptr, args.tokens, args.k, device.compute_units);
    return status{};
  });
}

/// `select_tokens` with kernels of your own, made of block::score_tokens and block::choose_tokens. Both get
/// `more` after their first parameter.
template <class Config, class... More>
status launch(void (*first)(block::score_parameters<Config>, More...),
              void (*second)(block::choose_parameters, More...), const select_args<Config>& args,
              stream queue = nullptr, const std::type_identity_t<More>&... more) {
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  return detail::with_device([&](auto device) {
    return detail::launch_selection<decltype(device)::value>(first, second, args, device.compute_units, queue,
                                                             more...);
  });
}

/// Two launches, or one if `k` is 0.
template <class Config>
status select_tokens(const select_args<Config>& args, stream queue = nullptr) {
  return launch(detail::score_kernel<Config>, detail::choose_kernel<>, args, queue);
}

/// Applies the rules for the arguments, then reads the tables and names the first request and entry at fault.
/// It waits for the stream.
template <class Config>
status validate(const select_args<Config>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok()) return checked;
  const auto copy = [](void* host, const void* source, std::size_t bytes, void* context) {
    return detail::arch::copy_to_host(host, source, bytes, static_cast<stream>(context));
  };
  return detail::validate_tables(args, copy, queue);
}

/// One launch.
template <class Format, class Input>
status append(const append_keys_args<Format, Input>& args, stream queue = nullptr) {
  if (const status checked = detail::check_arguments(args); !checked.ok() || args.tokens == 0) return checked;
  const std::int64_t octets = std::int64_t{args.tokens} * detail::key_octets;
  return detail::arch::launch(detail::append_keys_kernel<Format, Input>,
                              detail::octet_grid(octets, detail::max_workgroups), queue, args);
}

}  // namespace mla
