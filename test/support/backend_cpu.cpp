#include <cstring>
#include <new>

#include "mla/cpu/threads.hpp"
#include "support/backend.hpp"

namespace mla::test::backend {

properties describe() {
  return {
      .absent = "", .gpu = false, .compute_units = detail::thread_count(automatic), .budget = budget::medium};
}

void* allocate(std::size_t bytes) { return ::operator new(bytes, std::align_val_t{16}); }
void release(void* memory) { ::operator delete(memory, std::align_val_t{16}); }

void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
void fill(void* memory, std::uint8_t value, std::size_t bytes) { std::memset(memory, value, bytes); }

stream::stream(int threads) : threads_(threads) {}
void stream::synchronize() const {}

graph::graph(const stream& /*queue*/, const std::function<void()>& enqueue) : replay_(enqueue) {}

void copy_slowly(const std::vector<transfer>& transfers, const stream& /*queue*/, int /*workgroups*/) {
  for (const transfer& one : transfers) copy(one.to, one.from, one.bytes);
}

}  // namespace mla::test::backend
