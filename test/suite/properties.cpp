// Random legal problems over every axis at once. MLA_TEST_CASES sets how many each config gets, and
// MLA_TEST_SEED the seed of the first.
#include <algorithm>
#include <cmath>
#include <optional>
#include <sstream>

#include "suite/suite.hpp"
#include "support/values.hpp"

namespace mla::test {
namespace {

MLA_SUITE(Properties, true);

void draw_batch(generator& random, const config& kind, spec& drawn) {
  drawn.heads =
      random.one_in(2) ? random.pick({1, 4, 8, 16, 32, 64, 128}) : random.between(1, sized(40, 70, 256));
  const int most_queries = random.pick({1, 1, 2, 4, sized(4, 17, 17)});
  const int rows = std::max((kind.heads == dynamic ? drawn.heads : kind.heads) * most_queries, 16);
  const int batch =
      random.between(1, std::clamp(sized(200, 800, 6400) / rows, 1, random.one_in(3) ? 400 : 5));
  if (random.one_in(2)) {
    for (int request = 0; request < batch; ++request)
      drawn.queries.push_back(random.between(0, most_queries));
    drawn.padding = random.pick({0, 0, 1, 5});
  } else {
    drawn.each_queries = most_queries;
  }

  // About the same work whatever the shape, in query rows times cached tokens.
  const int mean = std::max(sized(8000, 30000, 250000) / (rows * batch), 3);
  const int equal = random.one_in(4) ? random.between(1, 2 * mean) : 0;
  for (int request = 0; request < batch; ++request) {
    const int longest = random.pick({2, mean / 4, 2 * mean, 2 * mean});
    drawn.lengths.push_back(equal > 0 ? equal : random.between(0, longest));
  }
  if (!kind.sparse() && random.one_in(4)) drawn.lengths[random.between(0, batch - 1)] = mean * batch;
}

void draw_options(generator& random, spec& drawn) {
  drawn.page_size = random.one_in(3) ? random.between(1, 130) : random.pick({1, 16, 64});
  drawn.splits = random.one_in(2) ? automatic : random.pick({1, 2, 3, 8, 31});
  drawn.causal = !random.one_in(4);
  drawn.batch_invariant = random.one_in(5);
  drawn.ranks = random.pick({1, 1, 1, 2, 5});
  drawn.rank = random.between(0, drawn.ranks - 1);
  drawn.holes = random.pick({0, 1, 50});
  drawn.spare_tokens = random.pick({0, 30000, 200000});
  drawn.workspace_on_lines = !random.one_in(3);
  drawn.layout = static_cast<layout>(random.between(0, static_cast<int>(layout::reversed)));
  drawn.sm_scale = random.pick({0.1352F, 1 / 24.0F});
  drawn.logit_cap = random.pick({2.0F, 30.0F});
  if (random.one_in(2)) drawn.q_scale = random.pick({0.021F, 0.5F});
  if (random.one_in(2)) drawn.cache_scale = random.pick({0.019F, 0.3F});
  if (random.one_in(4)) drawn.sinks = {0, 5, -2};
}

/// What only some configs take.
void draw_extras(generator& random, const config& kind, spec& drawn) {
  if (kind.sparse()) drawn.list_lengths = random.one_in(2);
  if (!kind.any_mask) return;
  drawn.interleave = random.pick({1, 2, 16, 37});
  if (drawn.causal && drawn.ranks == 1) drawn.window = random.pick({0, 1, 20, 128, 513});
}

/// For the same query tokens as the first.
spec draw_second_cache(generator& random, const spec& first) {
  spec drawn{.queries = first.queries, .each_queries = first.each_queries, .padding = first.padding};
  const int longest = std::ranges::max(first.lengths) + 3;
  for (std::size_t request = 0; request < first.lengths.size(); ++request)
    drawn.lengths.push_back(random.between(0, random.pick({0, 2, longest, longest})));
  drawn.page_size = random.pick({1, 2, 7, 64});
  drawn.holes = random.pick({0, 1, 50});
  drawn.list_lengths = random.one_in(2);
  drawn.layout = static_cast<layout>(random.between(0, static_cast<int>(layout::reversed)));
  return drawn;
}

/// A request's first or last token outweighs each of the others by about e^gap, and they alone make up 128
/// columns.
void draw_faint_tail(generator& random, spec& drawn) {
  const float gap = random.pick({8.0F, 12.0F, 16.0F});
  const bool late = random.one_in(2);
  drawn.sm_scale = gap / 4;
  drawn.logit_cap = 1e4F;
  drawn.q_scale = drawn.cache_scale = std::nullopt;
  drawn.edit_query = [](int, int, int, std::span<float> values) {
    for (float& value : values) value /= 128;
    values.back() = 2;
  };
  drawn.edit_row = [late, lengths = drawn.lengths](int request, int token, std::span<float> values) {
    const bool dominant = token == (late ? lengths[request] - 1 : 0);
    if (dominant) std::ranges::fill(values.first(128), 0.0F);
    values.back() = dominant ? 2 : 0;
  };
}

void draw_hard_values(generator& random, spec& drawn) {
  const int kind = random.between(0, 4);
  if (kind == 4) {
    draw_faint_tail(random, drawn);
    return;
  }
  const int period = random.between(30, 300);
  if (kind == 0) drawn.sm_scale = random.pick({1.0F, 40.0F});
  drawn.edit_row = [=](int request, int token, std::span<float> values) {
    if (kind == 1) values[period % values.size()] *= 30;    // an outlier channel
    if (kind == 2 && token % period != request % period) {  // a few dominant tokens
      for (float& value : values) value /= 8;
    }
    if (kind == 3) std::ranges::fill(values, values[0]);  // constant rows
  };
}

std::string how_to_repeat(const config& kind, std::uint64_t seed, const spec& drawn) {
  std::ostringstream text;
  text << "\nRepeat with: MLA_TEST_SIZE=" << sized<const char*>("small", "medium", "large")
       << " MLA_TEST_SEED=" << seed << " MLA_TEST_CASES=1 " << testing::internal::GetArgvs().front()
       << " --gtest_filter='Properties.*/" << kind.name << "'"
       << "\nlengths " << testing::PrintToString(drawn.lengths) << ", queries "
       << testing::PrintToString(drawn.queries) << " or " << drawn.each_queries << ", heads " << drawn.heads
       << ", page size " << drawn.page_size << ", splits " << drawn.splits << ", layout "
       << static_cast<int>(drawn.layout) << ", sm_scale " << drawn.sm_scale;
  return text.str();
}

/// Decodes in a graph, right behind a kernel that writes its tables. Under dependent launch the two overlap.
testing::AssertionResult run_behind_its_tables(problem& call) {
  call.upload();
  late_writes writes;
  for (buffer& table : call.tables()) {
    writes.add(table);
    backend::fill(table.device(), 0, table.size());
  }
  return run_after(call, writes.transfers);
}

TEST_P(Properties, RandomProblemsAreRightAndKeepTheInvariants) {
  const std::uint64_t first = environment_number("MLA_TEST_SEED").value_or(0);
  const std::uint64_t cases = environment_number("MLA_TEST_CASES").value_or(sized(6, 12, 24));
  for (std::uint64_t seed = first; seed < first + cases; ++seed) {
    std::uint64_t key = seed;
    for (const char letter : std::string(config().name)) key = mix(key, letter);
    generator random(key);
    spec drawn{.seed = key, .page_seed = key};
    draw_batch(random, config(), drawn);
    draw_options(random, drawn);
    draw_extras(random, config(), drawn);
    if (!config().fast && random.one_in(3)) draw_hard_values(random, drawn);
    const lse_base base = random.pick({lse_base::e, lse_base::two});
    const std::string repeat = how_to_repeat(config(), seed, drawn);

    std::optional<spec> second;
    if (config().extra_cache && !random.one_in(4)) second = draw_second_cache(random, drawn);

    problem decoded = make(drawn);
    if (second) decoded.add_extra(*second);
    decoded.args.lse_base = base;
    ASSERT_TRUE(decoded.decodes_right()) << repeat;
    ASSERT_TRUE(decoded.enqueue(entry::validate)) << repeat;
    if (!config().sparse() && !drawn.edit_row && random.one_in(8)) {
      ASSERT_TRUE(shards_merge_into_the_whole(config(), drawn, random.between(2, 4))) << repeat;
    }
    if (decoded.args.tokens == 0 || !random.one_in(3)) continue;

    ++drawn.page_seed;
    drawn.zero_unused = true;
    problem reordered = make(drawn);
    if (second) {
      ++second->page_seed;
      reordered.add_extra(*second);
    }
    reordered.args.lse_base = base;
    ASSERT_TRUE(run_behind_its_tables(reordered)) << repeat;
    ASSERT_TRUE(same_bits(decoded.bits(), reordered.bits())) << repeat;
  }
}

}  // namespace
}  // namespace mla::test
