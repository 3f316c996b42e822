// The entry points of whichever back end the program is linked with. entry_points.cpp lists the types.
#pragma once

#include <cstddef>

#include "formats/int8.hpp"
#include "formats/token_fp8.hpp"
#include "mla/check/elementwise.hpp"
#include "support/backend.hpp"

namespace mla::test {

template <class Cache, int Latent = 512, int Rope = 64>
struct row_config : default_config {
  using cache = Cache;
  static constexpr int latent = Latent;
  static constexpr int rope = Rope;
};

/// token_fp8 with blocks of another size.
template <int Values, bool ScaledRope>
struct fp8_blocks {};

template <class In, class Out>
status size_workspace(const quantize_args<In, Out>& args, std::size_t& bytes);

template <class In, class Out>
status enqueue(const quantize_args<In, Out>& args, const backend::stream& queue);

template <class In, class Out>
status enqueue(const quantize_output_args<In, Out>& args, const backend::stream& queue);

template <class Config, class Input>
status enqueue(const append_args<Config, Input>& args, const backend::stream& queue);

template <class Config, class Output>
status enqueue(const gather_args<Config, Output>& args, const backend::stream& queue);

template <class T, class Out>
status enqueue(const merge_args<T, Out>& args, const backend::stream& queue);

template <class Args>
status run(const Args& args) {
  const backend::stream queue;
  const status result = enqueue(args, queue);
  queue.synchronize();
  return result;
}

}  // namespace mla::test

template <int Values, bool ScaledRope>
struct mla::detail::format<mla::test::fp8_blocks<Values, ScaledRope>> : format<test::token_fp8> {
  static constexpr int scale_block = Values;
  static constexpr bool scaled_rope = ScaledRope;
};
