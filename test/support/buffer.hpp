// Memory of the back end, with a copy on the host and guard bytes on both sides.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "support/backend.hpp"

namespace mla::test {

using device_memory = std::unique_ptr<void, void (*)(void*)>;

inline device_memory allocate(std::size_t bytes) { return {backend::allocate(bytes), backend::release}; }

class buffer {
 public:
  /// The host copy and the guards start as `fill`. Under the small budget, which is the one for memory
  /// checkers, memory that is only read has no guards, so that a read of one byte too many is seen.
  buffer(std::size_t bytes, std::uint8_t fill, bool written = true);

  template <class T = std::uint8_t>
  [[nodiscard]] std::span<T> host() {
    return {reinterpret_cast<T*>(host_.data() + guard_), bytes_ / sizeof(T)};
  }
  template <class T = std::uint8_t>
  [[nodiscard]] T* device() const {
    return reinterpret_cast<T*>(static_cast<std::uint8_t*>(device_.get()) + guard_);
  }
  [[nodiscard]] std::size_t size() const { return bytes_; }

  void upload() const;
  void download();

  /// As of the last download.
  [[nodiscard]] bool guards_intact() const;

  /// The same place in device memory, or null if `pointer` is not into the host copy.
  [[nodiscard]] void* to_device(const void* pointer) const;

 private:
  std::size_t bytes_;
  std::size_t guard_;
  std::uint8_t fill_;
  std::vector<std::uint8_t> host_;
  device_memory device_;
};

/// The same without a copy on the host, for a workspace, which may be large.
class scratch {
 public:
  /// It is aligned to 16 bytes and no better, unless it is to start on a cache line of a GPU.
  explicit scratch(std::size_t bytes, bool on_lines = false);

  [[nodiscard]] void* device() const;
  [[nodiscard]] std::size_t size() const { return bytes_; }

  /// Fills it with NaN.
  void poison() const;
  [[nodiscard]] bool guards_intact() const;
  [[nodiscard]] bool is_poison() const;

 private:
  [[nodiscard]] bool is_poison(std::size_t first, std::size_t bytes) const;

  std::size_t bytes_;
  std::size_t guard_;
  device_memory device_;
};

template <class T>
buffer uploaded(const std::vector<T>& values) {
  buffer memory(values.size() * sizeof(T), 0xFF, false);
  std::copy(values.begin(), values.end(), memory.host<T>().begin());
  memory.upload();
  return memory;
}

}  // namespace mla::test
