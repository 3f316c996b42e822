// The back end that this program runs on, and how much work the tests may give it.
#pragma once

#include <cstdint>
#include <optional>

#include "support/backend.hpp"

namespace mla::test {

/// MLA_TEST_SIZE=small|medium|large overrides the back end's own budget.
const backend::properties& machine();

/// The value that suits the budget.
template <class T>
T sized(const T& small, const T& medium, const T& large) {
  if (machine().budget == backend::budget::small) return small;
  return machine().budget == backend::budget::medium ? medium : large;
}

/// Throws if the variable is set to anything but a number.
std::optional<std::uint64_t> environment_number(const char* name);

}  // namespace mla::test
