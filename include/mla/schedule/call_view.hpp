// How device code reads the arguments and the plan of a call.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/schedule/plan.hpp"

namespace mla::detail {

/// If they are the kernel's first parameter, each stage of the work reads what it needs of them anew: held
/// throughout, they would not fit in an AMD wave's scalar registers.
template <class Config>
class call_view {
 public:
  MLA_DEVICE call_view(const decode_args<Config>& args, const decode_plan& plan) : args_(args), plan_(plan) {}

  /// From a block::parameters.
  template <class Parameters>
  MLA_DEVICE explicit call_view(const Parameters& first)
      : args_(first.args), plan_(first.plan), is_parameter_(true) {
    arch::prefetch_parameters<sizeof(Parameters)>();
  }

  [[nodiscard]] MLA_DEVICE const decode_args<Config>& args() const {
    return is_parameter_ ? arch::reread_parameter(args_, 0) : args_;
  }
  [[nodiscard]] MLA_DEVICE const schedule_plan& plan() const {
    static_assert(sizeof(decode_args<Config>) % alignof(decode_plan) == 0);
    return (is_parameter_ ? arch::reread_parameter(plan_, sizeof(decode_args<Config>)) : plan_).schedule;
  }

  /// For the kernel's start, which has registers to spare: all that it reads can then be loaded at once.
  [[nodiscard]] MLA_DEVICE call_view at_start() const { return {args_, plan_}; }

 private:
  const decode_args<Config>& args_;
  const decode_plan& plan_;
  bool is_parameter_ = false;  // a constant, once everything is inlined
};

}  // namespace mla::detail
