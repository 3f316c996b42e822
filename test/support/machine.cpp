#include "support/machine.hpp"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

namespace mla::test {
namespace {

/// Problems are megabytes large and short-lived. Fresh pages for each would cost a third of the suite's time.
void keep_freed_memory() {
#ifdef M_MMAP_THRESHOLD
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
}

backend::budget budget_named(const std::string& name) {
  if (name == "small") return backend::budget::small;
  if (name == "medium") return backend::budget::medium;
  if (name == "large") return backend::budget::large;
  throw std::invalid_argument("MLA_TEST_SIZE must be small, medium or large");
}

}  // namespace

const backend::properties& machine() {
  static const backend::properties properties = [] {
    keep_freed_memory();
    backend::properties found = backend::describe();
    if (const char* name = std::getenv("MLA_TEST_SIZE")) found.budget = budget_named(name);
    return found;
  }();
  return properties;
}

std::optional<std::uint64_t> environment_number(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr) return std::nullopt;
  const char* end = text + std::strlen(text);
  std::uint64_t value = 0;
  const auto [stop, error] = std::from_chars(text, end, value);
  if (error != std::errc{} || stop != end)
    throw std::invalid_argument(std::string(name) + " must be a whole number");
  return value;
}

}  // namespace mla::test
