#include "support/buffer.hpp"

#include <algorithm>

#include "support/machine.hpp"

namespace mla::test {
namespace {

// More than a row, and an odd multiple of 16, so that nothing is better aligned than the library asks for.
constexpr std::size_t guard_bytes = 2064;

bool all_equal(std::span<const std::uint8_t> bytes, std::uint8_t value) {
  return std::count(bytes.begin(), bytes.end(), value) == std::ssize(bytes);
}

}  // namespace

buffer::buffer(std::size_t bytes, std::uint8_t fill, bool written)
    : bytes_(bytes),
      guard_(written || bytes == 0 || machine().budget != backend::budget::small ? guard_bytes : 0),
      fill_(fill),
      host_(bytes + (2 * guard_), fill),
      device_(allocate(host_.size())) {}

void buffer::upload() const { backend::copy(device_.get(), host_.data(), host_.size()); }

void buffer::download() { backend::copy(host_.data(), device_.get(), host_.size()); }

bool buffer::guards_intact() const {
  return all_equal(std::span(host_).first(guard_), fill_) && all_equal(std::span(host_).last(guard_), fill_);
}

void* buffer::to_device(const void* pointer) const {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(host_.data());
  return offset <= host_.size() ? static_cast<std::uint8_t*>(device_.get()) + offset : nullptr;
}

scratch::scratch(std::size_t bytes, bool on_lines)
    : bytes_(bytes),
      guard_(on_lines ? guard_bytes / 128 * 128 : guard_bytes),
      device_(allocate(bytes + (2 * guard_))) {}

void* scratch::device() const { return static_cast<std::uint8_t*>(device_.get()) + guard_; }

void scratch::poison() const { backend::fill(device_.get(), 0xFF, bytes_ + (2 * guard_)); }

bool scratch::guards_intact() const { return is_poison(0, guard_) && is_poison(guard_ + bytes_, guard_); }

bool scratch::is_poison() const { return is_poison(0, bytes_ + (2 * guard_)); }

bool scratch::is_poison(std::size_t first, std::size_t bytes) const {
  std::vector<std::uint8_t> copy(bytes);
  backend::copy(copy.data(), static_cast<std::uint8_t*>(device_.get()) + first, bytes);
  return all_equal(copy, 0xFF);
}

}  // namespace mla::test
