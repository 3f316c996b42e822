// A call of the indexer with its memory, on the host and on the back end. All that the call must not use
// holds NaN or wild page ids.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mla/reference/select.hpp"
#include "select/entry_points.hpp"
#include "support/buffer.hpp"
#include "support/device_test.hpp"

namespace mla::test::indexer {

enum class config { fn_64, fnuz_32, mxfp4_16 };

enum class data {
  normal,
  any_codes,  ///< every finite code, and scales far apart
  integers,   ///< so small that every back end sums them exactly; many scores tie
  equal,      ///< all keys are the same
  rising,     ///< the same but for their scales, which for mxfp4 rise in steps
};

struct request {
  int length = 0;
  int queries = 1;
  int seed = -1;  ///< of its q, weights and keys; by default its place in the batch
};

struct spec {
  indexer::config config = config::fn_64;
  std::vector<request> requests{};
  int k = 64;
  int page_size = 64;
  indexer::data data = data::normal;
  bool causal = true;
  bool ragged = true;  ///< whether there is a qo_indptr
  int padding = 0;     ///< query tokens of no request
  std::vector<std::int32_t> visible{};
  std::optional<int> scores_width{};  ///< by default the longest length
};

class problem {
 public:
  explicit problem(const spec& wanted);

  // The host's copies, which a test may change before upload().
  [[nodiscard]] std::span<std::int32_t> entries_of(int request);
  [[nodiscard]] std::span<std::int32_t> qo_indptr() { return qo_indptr_.host<std::int32_t>(); }
  [[nodiscard]] std::span<std::int32_t> page_offsets() { return indptr_.host<std::int32_t>(); }
  /// A block table's lengths, or a page list's last_page_len.
  [[nodiscard]] std::span<std::int32_t> lengths() { return lengths_.host<std::int32_t>(); }
  /// Makes the scale of a key NaN.
  void spoil_key(int request, int position);
  /// Puts the codes of fp8 keys in aiter's order.
  void shuffle_keys();
  [[nodiscard]] int pages() const { return pages_; }

  /// Also fills the results and the workspace with junk.
  void upload();
  /// Enqueues a slow kernel that writes q, the weights and the tables, which until then hold junk.
  void upload_slowly(const backend::stream& queue);
  [[nodiscard]] status enqueue(const backend::stream& queue);
  [[nodiscard]] status validate();
  void download();
  /// Uploads, selects and downloads, with the keys `bytes` into a pool that is too large to fill.
  void run_in_large_pool(std::int64_t bytes);
  /// Uploads, selects and downloads, with the CPU on this many threads.
  void run(int threads = 0);

  [[nodiscard]] std::vector<std::int32_t> positions(int token);
  /// The whole row, as bits. What was not written is all ones.
  [[nodiscard]] std::vector<std::uint32_t> scores(int token);
  [[nodiscard]] std::vector<reference::key_score> true_scores(int token);

  /// The results against the reference, and that nothing else was written.
  [[nodiscard]] testing::AssertionResult is_right(std::span<const int> tokens = {});
  [[nodiscard]] bool wrote_only_results();

  template <class Config>
  [[nodiscard]] select_args<Config> args(bool on_host = false);

 private:
  struct sizes;
  problem(const spec& wanted, const sizes& size);

  template <class Visit>
  auto with_args(bool on_host, Visit visit);
  void write_tables();
  void write_request(int index, int first_token);
  [[nodiscard]] std::uint8_t* page_of(int request, int position);

  spec spec_;
  int heads_;
  int code_bytes_;
  int tokens_;
  int pages_;
  int width_;
  int scores_width_;
  std::int64_t page_stride_;
  buffer q_;
  buffer weights_;
  buffer keys_;
  buffer entries_;
  buffer indptr_;
  buffer lengths_;
  buffer qo_indptr_;
  buffer visible_;
  buffer positions_;
  buffer scores_;
  std::optional<scratch> workspace_;
  std::vector<buffer> staged_;
};

/// Pages of fp8 keys, whose size is a multiple of 16, in aiter's order.
void shuffle_pages(std::span<std::uint8_t> pool, int page_size, std::size_t page_stride);

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest adds a parameter to a fixture
class every_config : public device_test, public testing::WithParamInterface<config> {};

inline auto all_configs() { return testing::Values(config::fn_64, config::fnuz_32, config::mxfp4_16); }
std::string config_name(const testing::TestParamInfo<config>& info);

}  // namespace mla::test::indexer
