// What the tests need from a back end. A program links one of backend_cpu.cpp and backend_gpu.cpp, so the
// tests themselves are compiled once, by the host compiler. A call that the runtime refuses throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace mla::test::backend {

/// How much work a test may do.
enum class budget { small, medium, large };

struct properties {
  std::string absent;  ///< why nothing can run here; empty if all is well
  bool gpu = false;    ///< whether there are launches and graphs
  int compute_units = 0;
  backend::budget budget = budget::small;
};

properties describe();

/// Aligned to 16 bytes at least.
void* allocate(std::size_t bytes);
void release(void* memory);

// These two come after all work that was enqueued before them, and are done when they return.
void copy(void* to, const void* from, std::size_t bytes);
void fill(void* memory, std::uint8_t value, std::size_t bytes);

class stream {
 public:
  /// `threads` is for the CPU back end; 0 leaves the number to it.
  explicit stream(int threads = 0);

  [[nodiscard]] void* handle() const { return handle_.get(); }
  [[nodiscard]] int threads() const { return threads_; }
  void synchronize() const;

 private:
  std::shared_ptr<void> handle_;
  int threads_;
};

/// Captures what `enqueue` puts on the stream, without running it. On the CPU a replay calls `enqueue`.
class graph {
 public:
  graph(const stream& queue, const std::function<void()>& enqueue);

  [[nodiscard]] int launches() const { return launches_; }
  void replay() const { replay_(); }

 private:
  std::function<void()> replay_;
  int launches_ = 0;
};

struct transfer {
  void* to;
  const void* from;
  std::size_t bytes;
};

/// Enqueues one slow kernel that makes up to 16 transfers in order. Where kernels can overlap, it allows the
/// next one to start before it has written anything.
void copy_slowly(const std::vector<transfer>& transfers, const stream& queue, int workgroups = 1);

}  // namespace mla::test::backend
