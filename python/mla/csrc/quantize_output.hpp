// mla.quantize_output.
#pragma once

#include <cstdint>

#include "append.hpp"

namespace mla::python {

template <class In, class Out>
void quantize_output(call& from) {
  constexpr int width = quantize_output_args<In, Out>::width;
  quantize_output_args<In, Out> args;
  const argument input = from.tensor("input");
  input.expect<In>({any, any, width}, "tokens, heads, 512");
  args.tokens = input.size(0);
  args.heads = input.size(1);
  args.input = input.rows<const In>();
  args.groups = from.integer("groups");
  args.block = from.integer("block");

  // Sizes that do not divide are for the library to refuse.
  const std::int64_t group_width = std::int64_t{args.heads} * width / detail::max(args.groups, 1);
  const argument codes = from.tensor("out");
  codes.expect<Out>({args.tokens, args.groups, group_width}, "tokens, groups, values of a group");
  args.codes = codes.rows<Out>();
  const argument scales = from.tensor("scales");
  scales.expect<float>({args.tokens, args.groups, group_width / detail::max(args.block, 1)},
                       "tokens, groups, blocks of a group");
  args.scales = {scales.data<float>(), scales.strides()[0], scales.strides()[1], scales.strides()[2]};
  args.rotary = read_rotary(from, args.tokens, quantize_output_args<In, Out>::rotated_width);
  raise_unless_ok(backend::quantize_output(args, from.executor()));
}

}  // namespace mla::python
