// A config behind function pointers, so that each is compiled alone and the rest of the benchmark only once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "mla/core/status.hpp"
#include "mla/paging/page_list.hpp"
#include "mla/reference.hpp"

namespace bench {

inline constexpr int latent = 512;
inline constexpr int width = 576;

/// Packed cache rows.
struct cache {
  std::byte* rows = nullptr;
  std::byte* block_scales = nullptr;
  const float* scale = nullptr;
  int pages = 0;
  int page_size = 1;
};

/// The arguments of a decode call with a bf16 output, whatever the types of q and the cache.
struct call {
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  const std::byte* q = nullptr;
  bench::cache cache;
  mla::page_list pages;  // with a sparse kernel, `indices` holds the slots: the same number for every token
  mla::bf16* out = nullptr;
  float* lse = nullptr;
  int splits = mla::automatic;
  bool batch_invariant = false;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

struct kernel {
  std::string name;
  int order;        // in the report
  int query_bytes;  // of a row
  int row_bytes;    // in cache::rows
  int scale_bytes;  // in cache::block_scales
  float cache_scale;
  bool sparse;

  void (*fill)(const cache&);
  void (*fill_query)(std::byte* rows, std::int64_t count);
  std::size_t (*workspace_size)(const call&);
  void (*decode)(const call&);
  mla::reference::verdict (*judge)(const call& on_host);
};

/// Those that this program was linked with.
inline std::vector<kernel>& kernels() {
  static std::vector<kernel> all;
  return all;
}

}  // namespace bench
