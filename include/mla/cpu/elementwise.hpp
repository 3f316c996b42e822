// quantize, append, gather and merge on the CPU. `threads` is the most that a call may use.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mla/check/elementwise.hpp"
#include "mla/cpu/threads.hpp"
#include "mla/elementwise/append.hpp"
#include "mla/elementwise/gather.hpp"
#include "mla/elementwise/merge.hpp"
#include "mla/elementwise/quantize.hpp"
#include "mla/elementwise/quantize_output.hpp"

namespace mla {
namespace detail {

template <class Args>
status check_on_cpu(const Args& args, int threads) {
  return first_failure({check_arguments(args), check_threads(threads)});
}

/// Calls body(begin, end) for ranges that cover [0, count) and are each worth a thread.
template <class Body>
void parallel_ranges(std::int64_t count, std::int64_t octets_per_item, int threads, const Body& body) {
  const auto size = ceil_div<std::int64_t>(4096, octets_per_item);
  parallel_for(
      ceil_div(count, size), [&](std::int64_t i) { body(i * size, std::min((i + 1) * size, count)); },
      threads);
}

template <class In, class Out>
float find_largest(const quantize_args<In, Out>& args, int threads) {
  std::atomic<float> largest{0.0F};
  parallel_ranges(octet_count(args), 1, threads, [&](std::int64_t begin, std::int64_t end) {
    const float found = largest_input(args, begin, end, 1);
    float known = largest;
    while (known < found && !largest.compare_exchange_weak(known, found)) {
    }
  });
  return largest;
}

template <class Config, class Input>
void append_token(const append_args<Config, Input>& args, int token) {
  const row_location row = locate_slot<Config>(args.cache, args.slots[token]);
  if (row.state != row_state::present) return;
  constexpr int width = row_layout<Config>::key_width;
  constexpr int block = std::max(row_layout<Config>::scale_block, 8);
  for (int first = 0; first < width; first += block) {
    const int octets = std::min(block, width - first) / 8;
    std::array<octet, block / 8> values;
    float largest = 0.0F;
    for (int i = 0; i < octets; ++i) {
      values[i] = new_octet(args, token, first + (i * 8));
      largest = std::max(largest, block_magnitude(values[i]));
    }
    for (int i = 0; i < octets; ++i) append_octet(args, row, first + (i * 8), values[i], largest);
  }
}

template <class In, class Out>
void quantize_output_row(const quantize_output_args<In, Out>& args, int row) {
  for (int first = 0; first < quantize_output_args<In, Out>::width; first += args.block) {
    std::array<octet, 128 / 8> values;
    float largest = 0.0F;
    for (int i = 0; i < args.block / 8; ++i) {
      values[i] = unrotated_octet(args, row, first + (i * 8));
      largest = std::max(largest, block_magnitude(values[i]));
    }
    for (int i = 0; i < args.block / 8; ++i)
      store_output_octet(args, row, first + (i * 8), values[i], largest);
  }
}

}  // namespace detail

namespace cpu {

/// The CPU needs none.
template <class In, class Out>
status workspace_size(const quantize_args<In, Out>& args, std::size_t& bytes) {
  if (const status checked = detail::check_sizes(args); !checked.ok()) return checked;
  bytes = 0;
  return {};
}

template <class In, class Out>
status quantize(const quantize_args<In, Out>& args, int threads = automatic) {
  if (const status checked = detail::check_on_cpu(args, threads); !checked.ok()) return checked;
  const float scale =
      args.scale != nullptr ? *args.scale : detail::fp8_scale<Out>(detail::find_largest(args, threads));
  if (args.dynamic_scale != nullptr) *args.dynamic_scale = scale;
  detail::parallel_ranges(detail::octet_count(args), 1, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) detail::quantize_octet(args, i, scale);
  });
  return {};
}

template <class Config, class Input>
status append(const append_args<Config, Input>& args, int threads = automatic) {
  if (const status checked = detail::check_on_cpu(args, threads); !checked.ok()) return checked;
  detail::parallel_ranges(args.tokens, Config::latent / 8, threads,
                          [&](std::int64_t begin, std::int64_t end) {
                            for (auto token = static_cast<int>(begin); token < end; ++token)
                              detail::append_token(args, token);
                          });
  return {};
}

template <class Config, class Output>
status gather(const gather_args<Config, Output>& args, int threads = automatic) {
  if (const status checked = detail::check_on_cpu(args, threads); !checked.ok()) return checked;
  constexpr int width = detail::row_layout<Config>::key_width;
  detail::parallel_ranges(args.tokens, width / 8, threads, [&](std::int64_t begin, std::int64_t end) {
    for (auto token = static_cast<int>(begin); token < end; ++token) {
      for (int column = 0; column < width; column += 8) detail::gather_octet(args, token, column);
    }
  });
  return {};
}

template <class In, class Out>
status quantize_output(const quantize_output_args<In, Out>& args, int threads = automatic) {
  if (const status checked = detail::check_on_cpu(args, threads); !checked.ok()) return checked;
  const std::int64_t rows = std::int64_t{args.tokens} * args.heads;
  detail::parallel_ranges(rows, quantize_output_args<In, Out>::width / 8, threads,
                          [&](std::int64_t begin, std::int64_t end) {
                            for (auto row = static_cast<int>(begin); row < end; ++row)
                              detail::quantize_output_row(args, row);
                          });
  return {};
}

template <class T, class Out = T>
status merge(const merge_args<T, Out>& args, int threads = automatic) {
  if (const status checked = detail::check_on_cpu(args, threads); !checked.ok()) return checked;
  const std::int64_t rows = std::int64_t{args.tokens} * args.heads;
  detail::parallel_ranges(rows, args.width / 8, threads, [&](std::int64_t begin, std::int64_t end) {
    for (auto row = static_cast<int>(begin); row < end; ++row) {
      for (int column = 0; column < args.width; column += 8) detail::merge_octet(args, row, column);
    }
  });
  return {};
}

}  // namespace cpu
}  // namespace mla
