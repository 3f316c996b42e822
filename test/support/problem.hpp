// Makes a decode problem for any config, runs it on the back end and judges the result.
//
// Pages are shuffled. Everything that no request uses is poisoned: page tails, spare pages, the gaps of
// strided tensors, padding rows of q, the outputs and the workspace hold NaN, and unused table entries hold
// junk.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "mla/reference.hpp"
#include "support/buffer.hpp"
#include "support/config.hpp"

namespace mla::test {

enum class layout {
  packed,      ///< the parts of a row, and the rows, follow one another
  split,       ///< each part is a tensor of its own
  padded,      ///< slices of larger tensors: gaps after each row and each page, and wider tables
  transposed,  ///< split, with the two outer dimensions swapped
  reversed,    ///< packed, with negative strides
};

/// A config's constant wins over `heads`, `page_size` and `splits`.
///
/// With top_k paging every query token gets a row of slots that lists what it would see in a dense call, so
/// the same spec has the same answer under every kind of table. With top_k_positions it is a row of
/// positions.
struct spec {
  std::vector<int> lengths{};  ///< of each request, over all ranks
  std::vector<int> queries{};  ///< of each request; if empty, each has `each_queries` and qo_indptr is null
  int each_queries = 1;
  int padding = 0;  ///< query tokens after the last request
  int heads = 16;
  int page_size = 16;
  int splits = automatic;
  bool causal = true;
  bool batch_invariant = false;
  int rank = 0;
  int ranks = 1;
  int interleave = 1;
  int window = 0;             ///< the entries of pages that it hides from all of a request are junk
  int holes = 3;              ///< top_k: k is the longest length plus this. The -1 entries lie anywhere.
  bool list_lengths = false;  ///< top_k: a list has a length, which includes `holes`, and junk after it
  int spare_tokens = 0;       ///< that a page list or block table has room for, in all, beyond what it needs
  test::layout layout = layout::packed;
  bool workspace_on_lines = true;  ///< aligned to 128 bytes, as from an allocator, or else only to 16

  float sm_scale = 0.1352F;
  float logit_cap = 6;  ///< for configs that have one
  std::optional<float> q_scale{};
  std::optional<float> cache_scale{};
  std::vector<float> sinks{};  ///< repeated over the heads

  /// The stored values start as N(0,1) divided by the scale, and these may change them. Block scales of
  /// edited rows are powers of two, so 0, 1, 2, 3, 4 and 6 times any power of two are exact in every format
  /// that has the range for them.
  std::function<void(int request, int query, int head, std::span<float> values)> edit_query{};
  std::function<void(int request, int token, std::span<float> values)> edit_row{};

  std::uint64_t seed = 1;       ///< of the values
  std::vector<int> ids{};       ///< a request's values depend on this, which is its index unless given
  std::uint64_t page_seed = 0;  ///< of the order of the pages. Page 0 is a spare one if this is even.
  bool zero_unused = false;     ///< zeros instead of NaN in unused parts of q and the cache
  bool finite_outputs = false;  ///< outputs start as finite junk, for tests that expect NaN there
};

class problem {
 public:
  problem(const test::config& config, test::spec spec);

  /// Points at the host's copies, which a test may edit before it uploads.
  arguments args;
  std::span<std::int32_t> qo_indptr;
  std::span<std::int32_t> offsets;  ///< page_list's indptr
  std::span<std::int32_t> entries;  ///< the page ids, slots or positions of the whole table
  std::span<std::int32_t> lengths;  ///< those of block_table or top_k, or page_list's last_page_len
  std::span<std::int32_t>
      page_ids;  ///< top_k_positions' table. Its rows are the requests from last to first.
  std::span<std::int32_t> table_rows;  ///< top_k_positions' requests
  std::span<std::int32_t> shard_lengths;

  [[nodiscard]] const test::config& config() const { return *config_; }
  [[nodiscard]] int first_token(int request) const;
  /// The index in `entries` of what leads to a request's token; under top_k, for its first query token.
  [[nodiscard]] std::size_t entry_index(int request, int token) const;
  /// The index in `page_ids` of the page that holds a request's token.
  [[nodiscard]] std::size_t page_index(int request, int token) const;
  /// The host's copy of a cached token in one of the cache's planes.
  [[nodiscard]] std::uint8_t* row(const plane& part, int request, int token) const;
  /// Rewrites the host's tables for lengths of at most the spec's.
  void set_lengths(const std::vector<int>& shorter);

  /// For a config with a second cache: fills that, and its lists, as another problem with the same query
  /// tokens would its first. Returns that problem, whose tables a test may edit.
  problem& add_extra(test::spec spec);

  /// Upload, decode, download and judge: all that most tests need.
  [[nodiscard]] testing::AssertionResult decodes_right();

  void upload_tables() const;
  /// Everything, with fresh poison in the outputs and the workspace.
  void upload();
  [[nodiscard]] arguments on_device() const;
  /// Fails unless the status is success.
  [[nodiscard]] testing::AssertionResult enqueue(entry which = entry::decode) const;
  /// Fails if anything was written outside the outputs and the workspace.
  [[nodiscard]] testing::AssertionResult download();
  /// Upload, decode and download.
  [[nodiscard]] testing::AssertionResult run();

  /// Holds the named requests of the spec, or all and the padding, to the contract.
  [[nodiscard]] testing::AssertionResult is_right(const std::vector<int>& requests = {}) const;
  /// The errors of all requests. Tests must not call the reference themselves: they are compiled without
  /// optimisation, and the linker would take their copy of it for everyone.
  [[nodiscard]] reference::verdict errors() const;
  /// Whether the outputs and the workspace are as upload() left them.
  [[nodiscard]] testing::AssertionResult is_untouched();
  [[nodiscard]] double out(int token, int head, int column) const;
  [[nodiscard]] double lse(int token, int head) const;
  /// The bytes of out and lse for query tokens [first, end), or for all.
  [[nodiscard]] std::vector<std::uint8_t> bits(int first = 0, int end = -1) const;

  [[nodiscard]] const backend::stream& stream() const { return stream_; }
  void use_stream(const backend::stream& queue) { stream_ = queue; }
  [[nodiscard]] std::deque<buffer>& values() { return values_; }  ///< q, the cache, scales and sinks
  [[nodiscard]] std::deque<buffer>& tables() { return tables_; }

 private:
  void deal_pages();
  void make_queries();
  void make_cache();
  void make_tables();
  void make_outputs();
  void list_pages(const std::vector<int>& whole_lengths);
  void make_page_ids();
  void list_slots(const std::vector<int>& whole_lengths);

  [[nodiscard]] int requests() const { return static_cast<int>(spec_.lengths.size()); }
  [[nodiscard]] int local_length(int whole_length) const;
  /// What a sparse list holds for a token.
  [[nodiscard]] std::int32_t listed(int request, int token) const;
  [[nodiscard]] std::uint64_t key(int request, int kind, int index) const;
  [[nodiscard]] std::uint8_t output_fill() const { return spec_.finite_outputs ? 0x3C : 0xFF; }
  std::span<std::int32_t> add_table(std::size_t count);
  const float* add_floats(const std::vector<float>& floats);

  const test::config* config_;
  test::spec spec_;
  std::vector<int> first_tokens_;                 // [requests + 1]
  std::vector<std::vector<std::int32_t>> pages_;  // of each request
  std::deque<buffer> values_;
  std::deque<buffer> tables_;
  std::deque<buffer> outputs_;  // out, then lse
  scratch workspace_{0};
  backend::stream stream_;
  std::unique_ptr<test::config> extra_config_;
  std::unique_ptr<problem> extra_;
};

}  // namespace mla::test
