// What the files of the shared suite have in common. Each test runs once for every config that it applies to,
// under the name <test suite>.<test>/<config>.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "support/device_test.hpp"
#include "support/problem.hpp"

namespace mla::test {

using ints = std::vector<int>;

inline bool is_fp8(format type) { return type == format::fp8_e4m3fn || type == format::fp8_e4m3fnuz; }

/// Whether the cache has only `cache.scale` to bring values into the range of 8 bits or fewer.
inline bool has_short_range(const config& c) {
  return c.cache_row.parts.latent.bytes <= c.latent && !c.block_scaled();
}

void PrintTo(const config* value, std::ostream* stream);

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest adds a parameter to a fixture
class config_test : public device_test, public testing::WithParamInterface<const config*> {
 protected:
  static const test::config& config() { return *GetParam(); }
  static problem make(spec description) { return {config(), std::move(description)}; }

  /// Stored values of about the largest that an fp8 type holds, as a scale from the tensor's maximum gives.
  static spec with_scales(spec description);

  /// sm_scale is 1, and a token's logit is the last value of its row. The first 128 values are `value`, and
  /// the rest 0, so the two never share a block scale. Without `logit`, q is 0.
  using token_function = std::function<float(int request, int token)>;
  static spec crafted(spec description, const token_function& value, const token_function& logit = {});
};

/// For a crafted problem: every head of a query token has `value` in its first 128 columns, and this LSE,
/// within the contract's bounds.
testing::AssertionResult has_result(const problem& decoded, int token, double value, double lse);

/// Decodes with request r's page moved to page ids[r] of a pool that is too large to fill, and downloads the
/// result. The problem is packed, and each of its requests has one query token and one cached token. With
/// `second`, which add_extra() returned, it is that cache's pages that move.
testing::AssertionResult run_in_large_pool(problem& small, const std::vector<int>& ids,
                                           problem* second = nullptr);

/// What the kernel before a decode is to copy, in order.
struct late_writes {
  std::deque<buffer> sources;
  std::vector<backend::transfer> transfers;

  /// It will write to the device what the host copy of `input` holds now.
  void add(buffer& input);
};

/// Runs a kernel that makes the transfers and the decode right behind it, and downloads the result.
testing::AssertionResult run_after(problem& call, const std::vector<backend::transfer>& transfers);

/// Decodes a dense problem of N(0,1) values whole and on each of `ranks` shards, and joins those by their
/// LSE.
testing::AssertionResult shards_merge_into_the_whole(const config& kind, spec description, int ranks);

/// Whether the two hold the same bytes; does not print them.
testing::AssertionResult same_bits(const std::vector<std::uint8_t>& a, const std::vector<std::uint8_t>& b);

/// from, from + step, ... below `end`
std::vector<int> range(int from, int end, int step = 1);

/// `count` lengths from `shortest` to `longest`.
std::vector<int> random_lengths(int count, int shortest, int longest);

std::vector<const config*> configs_where(bool (*applies)(const config&));

}  // namespace mla::test

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names of classes
/// Declares a test suite that runs over the configs `c` for which the condition holds.
#define MLA_SUITE(name, condition) MLA_SUITE_OF(config_test, name, condition)
#define MLA_SUITE_OF(fixture, name, condition)                                                              \
  class name : public fixture {};                                                                           \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(name);                                                      \
  INSTANTIATE_TEST_SUITE_P(                                                                                 \
      , name,                                                                                               \
      testing::ValuesIn(configs_where([]([[maybe_unused]] const config& c) -> bool { return condition; })), \
      testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
