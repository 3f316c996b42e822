// What every host entry point returns.
#pragma once

#include <cstdint>
#include <string>

namespace mla {

enum class status_code {
  success,
  invalid_argument,     ///< a pointer, size, stride or option breaks a rule; nothing was written
  workspace_too_small,  ///< nothing was written
  invalid_table,        ///< from `validate`: a length, offset or page id is corrupt
  unsupported_device,   ///< no GPU, a GPU without a main loop, or a program not compiled for this GPU
  runtime_error,        ///< the HIP or CUDA runtime, or the operating system, refused a call
};

/// The strings have static storage, so making a status never allocates.
struct [[nodiscard]] status {
  status_code code = status_code::success;
  const char* argument = "";  ///< the field at fault, such as "cache.latent"
  const char* rule = "";      ///< the rule that it breaks
  std::int64_t request = -1;  ///< from `validate`: the request at fault
  std::int64_t entry = -1;    ///< from `validate`: the index into `argument`

  [[nodiscard]] constexpr bool ok() const { return code == status_code::success; }

  /// One line for a person, such as "pages.indices[7] of request 2: must name a page of the cache".
  [[nodiscard]] std::string message() const {
    if (ok()) return "success";
    std::string text = argument;
    if (entry >= 0) text.append("[").append(std::to_string(entry)).append("]");
    if (request >= 0) text.append(" of request ").append(std::to_string(request));
    return text.append(": ").append(rule);
  }
};

namespace detail {

constexpr status invalid_argument(const char* argument, const char* rule) {
  return {status_code::invalid_argument, argument, rule};
}

}  // namespace detail
}  // namespace mla
