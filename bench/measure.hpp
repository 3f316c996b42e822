// Times one workload on one kernel, checks what it computed, and times a plain read of the same bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "kernel.hpp"

namespace bench {

struct workload {
  std::string group;
  std::string shape;
  std::vector<int> lengths;  // with a sparse kernel, all the same: k
  int heads = 16;
  int queries = 1;  // per request
  int page_size = 64;
  int splits = mla::automatic;
  bool batch_invariant = false;
};

struct measurement {
  double seconds = 0;  // per call, every launch included
  double floor_seconds = 0;
  double bytes = 0;  // of the cache
  double flops = 0;
  int calls = 0;  // in the graph
  mla::reference::verdict verdict;
};

/// The cache rows that all the calls of a workload take together.
std::int64_t rows_needed(const kernel& kernel, const workload& work);

using measurer = std::function<measurement(const kernel&, const workload&)>;

/// `pool_rows` is the most that any workload needs.
measurer make_measurer(std::int64_t pool_rows, int replays);

std::string device_name();

}  // namespace bench
