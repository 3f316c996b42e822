// The threads of the CPU back end. They live for one call, so the library keeps no state between calls.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <thread>

#include "mla/core/config.hpp"
#include "mla/core/status.hpp"

namespace mla::detail {

inline constexpr int max_threads = 256;

constexpr status check_threads(int threads) {
  return threads >= 0 ? status{} : invalid_argument("threads", "must be mla::automatic or at least 1");
}

/// The threads that a call may use, its caller included. `automatic` means one per hardware thread.
inline int thread_count(int threads) {
  const int wanted = threads == automatic ? static_cast<int>(std::thread::hardware_concurrency()) : threads;
  return std::clamp(wanted, 1, max_threads);
}

/// Returns a thread that is not joinable if the system has none to give.
template <class Work>
std::thread try_thread(const Work& work) {
#ifdef __cpp_exceptions
  try {
    return std::thread(work);
  } catch (...) {
    return {};
  }
#else
  return std::thread(work);
#endif
}

/// Calls body(i) once for each i in [0, count), in any order and on any of the threads, and waits for them
/// all. Starting a thread takes tens of microseconds, so an item should be about that much work.
template <class Body>
void parallel_for(std::int64_t count, const Body& body, int threads = automatic) {
  std::atomic<std::int64_t> next{0};
  const auto work = [&] {
    for (std::int64_t i = next++; i < count; i = next++) body(i);
  };
  const std::int64_t wanted = count <= 1 ? 0 : std::min<std::int64_t>(thread_count(threads), count) - 1;
  std::array<std::thread, max_threads> helpers;
  std::for_each_n(helpers.begin(), wanted, [&](std::thread& helper) { helper = try_thread(work); });
  work();
  std::for_each_n(helpers.begin(), wanted, [](std::thread& helper) {
    if (helper.joinable()) helper.join();
  });
}

}  // namespace mla::detail
