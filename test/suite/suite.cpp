#include "suite/suite.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "support/values.hpp"

namespace mla::test {

void PrintTo(const config* value, std::ostream* stream) { *stream << value->name; }

spec config_test::with_scales(spec description) {
  if (is_fp8(config().query)) description.q_scale = 0.0153F;
  if (has_short_range(config())) description.cache_scale = 0.0171F;
  return description;
}

spec config_test::crafted(spec description, const token_function& value, const token_function& logit) {
  description.sm_scale = 1;
  description.logit_cap = 1e4F;
  description.edit_query = [flat = !logit](int, int, int, std::span<float> values) {
    std::ranges::fill(values, 0.0F);
    values.back() = flat ? 0 : 1;
  };
  description.edit_row = [=](int request, int token, std::span<float> values) {
    std::ranges::fill(values, 0.0F);
    std::ranges::fill(values.first(128), value(request, token));
    values.back() = logit ? logit(request, token) : 0;
  };
  return description;
}

testing::AssertionResult has_result(const problem& decoded, int token, double value, double lse) {
  const bool fast = decoded.config().fast;
  for (int head = 0; head < decoded.args.heads; ++head) {
    const double got_lse = decoded.lse(token, head);
    const bool lse_right = got_lse == lse || std::abs(got_lse - lse) <= (fast ? 0.1 : 1e-3);
    if (!lse_right) {
      return testing::AssertionFailure()
             << "token " << token << ", head " << head << ": lse is " << got_lse << ", not " << lse;
    }
    for (int column = 0; column < 128; ++column) {
      const double got = decoded.out(token, head, column);
      if (std::abs(got - value) <= (fast ? 6e-2 : 0x1p-7) * std::abs(value)) continue;
      return testing::AssertionFailure() << "token " << token << ", head " << head << ": out[" << column
                                         << "] is " << got << ", not " << value;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult run_in_large_pool(problem& small, const std::vector<int>& ids, problem* second) {
  problem& cache = second == nullptr ? small : *second;
  const bool positions = cache.config().positions();
  const std::span<std::int32_t> moved = positions ? cache.page_ids : cache.entries;
  const std::vector<std::int32_t> entries(moved.begin(), moved.end());
  for (int request = 0; request < std::ssize(ids); ++request) {
    moved[positions ? cache.page_index(request, 0) : cache.entry_index(request, 0)] =
        ids[request] * (cache.config().paging == table::top_k ? cache.args.page_size : 1);
  }
  small.upload();
  std::ranges::copy(entries, moved.begin());

  arguments args = small.on_device();
  const int pages = (second == nullptr ? args.pages : args.extra.pages) = std::ranges::max(ids) + 1;
  plane* latent = second == nullptr ? &args.latent : &args.extra.latent;
  plane* rope = second == nullptr ? &args.rope : &args.extra.rope;
  plane* scales = second == nullptr ? &args.block_scales : &args.extra.block_scales;
  std::vector<device_memory> pools;
  const auto move = [&](const plane& host, std::initializer_list<plane*> parts) {
    const std::int64_t page_bytes = host.outer_stride * host.element_bytes;
    auto* pool = static_cast<std::uint8_t*>(pools.emplace_back(allocate(pages * page_bytes)).get());
    for (int request = 0; request < std::ssize(ids); ++request) {
      backend::copy(pool + (ids[request] * page_bytes), cache.row(host, request, 0), page_bytes);
    }
    const std::uint8_t* first = (*parts.begin())->row(0, 0);
    for (plane* part : parts) {
      if (part->data != nullptr) part->data = pool + (part->row(0, 0) - first);
    }
  };
  if (cache.config().cache_row.scales_apart) {
    move(cache.args.latent, {latent, rope});
    move(cache.args.block_scales, {scales});
  } else {
    move(cache.args.latent, {latent, rope, scales});
  }
  const status result = small.config().call(entry::decode, args, small.stream());
  return result.ok() ? small.download() : testing::AssertionFailure() << result.message();
}

void late_writes::add(buffer& input) {
  buffer& source = sources.emplace_back(input.size(), 0);
  std::ranges::copy(input.host(), source.host().begin());
  source.upload();
  transfers.push_back({input.device(), source.device(), input.size()});
}

testing::AssertionResult run_after(problem& call, const std::vector<backend::transfer>& transfers) {
  const backend::graph both(call.stream(), [&] {
    backend::copy_slowly(transfers, call.stream());
    EXPECT_TRUE(call.enqueue());
  });
  both.replay();
  return call.download();
}

testing::AssertionResult shards_merge_into_the_whole(const config& kind, spec description, int ranks) {
  description.sinks = {};  // a shard's own LSE would scale its output
  description.window = 0;
  description.rank = 0;
  description.ranks = 1;
  problem whole(kind, description);
  if (const testing::AssertionResult right = whole.decodes_right(); !right) return right;
  std::deque<problem> shards;
  for (description.ranks = ranks; description.rank < ranks; ++description.rank) {
    if (const testing::AssertionResult ran = shards.emplace_back(kind, description).run(); !ran) return ran;
  }

  // Each side may be as far from the truth as the contract allows.
  double squared_error = 0;
  double squared_norm = 0;
  std::vector<double> weights(ranks);
  for (int token = 0; token < whole.args.tokens; ++token) {
    for (int head = 0; head < whole.args.heads; ++head) {
      double sum = 0;
      for (int rank = 0; rank < ranks; ++rank) sum += weights[rank] = std::exp(shards[rank].lse(token, head));
      const double lse = whole.lse(token, head);
      if (std::log(sum) != lse && !(std::abs(std::log(sum) - lse) <= (kind.fast ? 0.2 : 2e-3))) {
        return testing::AssertionFailure() << "token " << token << ", head " << head << ": the merged lse is "
                                           << std::log(sum) << ", not " << lse;
      }
      for (int column = 0; sum > 0 && column < kind.latent; ++column) {
        double merged = 0;
        for (int rank = 0; rank < ranks; ++rank)
          merged += weights[rank] / sum * shards[rank].out(token, head, column);
        squared_error += std::pow(merged - whole.out(token, head, column), 2);
        squared_norm += merged * merged;
      }
    }
  }
  if (std::sqrt(squared_error) <= (kind.fast ? 12e-2 : 8e-3) * std::sqrt(squared_norm))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the merged output is off by "
                                     << std::sqrt(squared_error / squared_norm);
}

testing::AssertionResult same_bits(const std::vector<std::uint8_t>& a, const std::vector<std::uint8_t>& b) {
  if (a.empty()) return testing::AssertionFailure() << "there is nothing to compare";
  if (a == b) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the results differ from byte "
                                     << std::ranges::mismatch(a, b).in1 - a.begin();
}

std::vector<int> range(int from, int end, int step) {
  std::vector<int> values;
  for (int value = from; value < end; value += step) values.push_back(value);
  return values;
}

std::vector<int> random_lengths(int count, int shortest, int longest) {
  generator random(count);
  std::vector<int> lengths(count);
  for (int& length : lengths) length = random.between(shortest, longest);
  return lengths;
}

std::vector<const config*> configs_where(bool (*applies)(const config&)) {
  std::vector<const config*> chosen = configs();
  std::erase_if(chosen, [&](const config* one) { return !applies(*one); });
  return chosen;
}

}  // namespace mla::test
