// One decode call on N(0,1) data in shuffled pages. Only instance.cpp knows the config, so that a new config
// costs one small translation unit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "mla/reference/call.hpp"

namespace mla::sim {

/// A config's constants take the place of `heads` and `page_size`. With top-k paging each request has one
/// query token, and -1 after its length.
struct call_shape {
  std::vector<int> lengths;
  int heads = 16;
  int queries = 1;
  int page_size = 1;
  int splits = automatic;
  float sm_scale = 0.1352F;  // DeepSeek's
};

/// The tables of all three kinds, for the same shuffled pages.
struct page_tables {
  explicit page_tables(const call_shape& shape);

  void describe(page_list& view) const;
  void describe(block_table& view) const;
  void describe(top_k& view) const;

  int pages = 0;
  int width = 0;
  int longest = 0;
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> indptr;
  std::vector<std::int32_t> indices;
  std::vector<std::int32_t> last_page_len;
  std::vector<std::int32_t> table;
  std::vector<std::int32_t> slots;
};

/// Aligned to 16 bytes, and all NaN.
std::vector<std::uint16_t> poisoned(std::size_t bytes);

/// Writes q and the rows that the tables name. The call's pointers must lead to writable memory.
void fill_inputs(const detail::oracle::call& call, const page_tables& tables);

/// Prints the errors against the float64 reference, and returns whether they keep the accuracy contract.
bool judge(const detail::oracle::call& call);

// In instance.cpp. Both print "name value" lines, and return whether all went well.

/// Decodes, with the cache watched, and judges the result.
bool try_decode(call_shape shape);

/// Runs the scheduler alone, and prints the work that it gives each workgroup.
bool try_schedule(call_shape shape);

}  // namespace mla::sim
