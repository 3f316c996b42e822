// The instruction set that the CPU back end uses in this process.
#pragma once

#include <cstdlib>
#include <optional>
#include <string_view>

#include "mla/arch/x86/simd.hpp"
#include "mla/core/status.hpp"

namespace mla::detail::host {

/// The quickest set for no name, and none for a name that is wrong or beyond this processor.
inline std::optional<instructions> instructions_named(const char* name) {
  if (name == nullptr || *name == '\0') return quickest_instructions();
  constexpr std::string_view names[] = {"portable", "avx2", "avx512", "avx512_bf16"};
  for (int set = 0; set <= static_cast<int>(widest_instructions()); ++set) {
    if (names[set] == name) return static_cast<instructions>(set);
  }
  return std::nullopt;
}

inline std::optional<instructions> instructions_asked_for() {
  static const std::optional<instructions> set = instructions_named(std::getenv("MLA_CPU_INSTRUCTIONS"));
  return set;
}

inline status check_instructions() {
  if (instructions_asked_for()) return {};
  return invalid_argument("MLA_CPU_INSTRUCTIONS",
                          "must be portable, avx2, avx512 or avx512_bf16, and a set that this processor has");
}

inline instructions chosen_instructions() {
  return instructions_asked_for().value_or(instructions::portable);
}

}  // namespace mla::detail::host
