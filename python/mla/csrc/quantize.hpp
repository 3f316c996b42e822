// mla.quantize.
#pragma once

#include "call.hpp"

namespace mla::python {

template <class In, class Out>
void quantize(call& from) {
  quantize_args<In, Out> args;
  const argument input = from.tensor("input");
  input.expect_type<In>();
  args.input = input.contiguous<In>();
  args.count = input.count();

  const argument out = from.tensor("out");
  out.expect_type<Out>();
  if (out.count() != args.count) {
    out.refuse("shape " + describe(input.shape()) + " (as input)", describe(out.shape()));
  }
  args.output = out.contiguous<Out>();

  args.scale = from.optional_tensor("scale").scalar();
  args.dynamic_scale = from.optional_tensor("scale").scalar();
  from.provide_workspace(args);
  raise_unless_ok(backend::quantize(args, from.executor()));
}

}  // namespace mla::python
