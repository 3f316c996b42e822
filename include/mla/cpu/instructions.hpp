// The instructions that the CPU back end uses in this process.
#pragma once

#include <cstdlib>
#include <optional>
#include <string_view>

#include "mla/arch/x86/amx.hpp"
#include "mla/arch/x86/simd.hpp"
#include "mla/core/status.hpp"

namespace mla::detail::host {

struct instruction_choice {
  instructions vectors = instructions::portable;
  bool amx = false;  // for the products of the configs that it can take

  bool operator==(const instruction_choice&) const = default;
};

/// The quickest for no name, and none for a name that is wrong or beyond this processor.
inline std::optional<instruction_choice> instructions_named(std::string_view name) {
  if (name.empty()) return {{quickest_instructions(), amx::request()}};
  if (name == "amx" && amx::request()) return {{quickest_instructions(), true}};
  constexpr std::string_view names[] = {"portable", "avx2", "avx512", "avx512_bf16"};
  for (int set = 0; set <= static_cast<int>(widest_instructions()); ++set) {
    if (names[set] == name) return {{static_cast<instructions>(set), false}};
  }
  return std::nullopt;
}

inline std::optional<instruction_choice> instructions_asked_for() {
  static const char* const name = std::getenv("MLA_CPU_INSTRUCTIONS");
  static const std::optional<instruction_choice> choice = instructions_named(name == nullptr ? "" : name);
  return choice;
}

inline status check_instructions() {
  if (instructions_asked_for()) return {};
  return invalid_argument(
      "MLA_CPU_INSTRUCTIONS",
      "must be portable, avx2, avx512, avx512_bf16 or amx, and one that this machine has");
}

inline instruction_choice chosen_instructions() {
  return instructions_asked_for().value_or(instruction_choice{});
}

}  // namespace mla::detail::host
