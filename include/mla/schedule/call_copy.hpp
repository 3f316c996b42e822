// The arguments and the plan of a call, for the scheduler's functions that are out of line.
//
// Hopper's kernels start sooner the less code lies among the instructions that they run first, even if it is
// never run. So the general scheduler and the 16-row loop's search for later pieces are functions of their
// own. Those cannot read a kernel's parameters, and get a copy in shared memory. On AMD they are inline, and
// nothing is copied.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/schedule/call_view.hpp"

namespace mla::detail {

template <class Config, bool OutOfLine = arch::has_functions_out_of_line>
class call_copy {
 public:
  /// `Threads` threads call this, numbered from 0. They must meet before view() is used.
  template <int Threads>
  MLA_DEVICE void take(const call_view<Config>& call, int thread) {
    copy<Threads>(args_, call.args(), thread);
    copy<Threads>(plan_.schedule, call.plan(), thread);
  }

  /// What to give a function that is out of line, and what that makes a call_view of.
  [[nodiscard]] MLA_DEVICE const call_copy& in_place_of(const call_view<Config>& /*call*/) const {
    return *this;
  }
  [[nodiscard]] MLA_DEVICE call_view<Config> view() const { return {args_, plan_}; }

 private:
  template <int Threads, class T>
  MLA_DEVICE static void copy(T& to, const T& from, int thread) {
    constexpr int words = sizeof(T) / sizeof(std::uint64_t);
    MLA_UNROLL
    for (int first = 0; first < words; first += Threads) {
      const int word = min(first + thread, words - 1);
      reinterpret_cast<std::uint64_t*>(&to)[word] = reinterpret_cast<const std::uint64_t*>(&from)[word];
    }
  }

  decode_args<Config> args_;
  decode_plan plan_;
};

template <class Config>
class call_copy<Config, false> {
 public:
  struct same {
    const call_view<Config>& call;
    [[nodiscard]] MLA_DEVICE const call_view<Config>& view() const { return call; }
  };

  template <int Threads>
  MLA_DEVICE void take(const call_view<Config>& /*call*/, int /*thread*/) {}
  [[nodiscard]] MLA_DEVICE same in_place_of(const call_view<Config>& call) const { return {call}; }
};

}  // namespace mla::detail
