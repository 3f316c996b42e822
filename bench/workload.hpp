// What a case of the benchmark asks for, and the batch that the library is given for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "../examples/support/page_counts.hpp"
#include "input/shape.hpp"
#include "kernel.hpp"

namespace bench {

struct workload {
  std::string shape{};
  int heads = 16;
  int queries = 1;  // of each request for which the shape gives no count
  /// If not 0, spare requests fill the batch up to this size, as in a graph that was captured for it. They
  /// have no cached or query token, and q has `queries` tokens of padding for each.
  int padded_batch = 0;
  int padding_tokens = 0;  // in q, beyond those
  int k = 0;  // slots in a top-k list, of which a request's length says how many are live; 0 for the longest
  bool tight_table = false;  // no larger than the batch needs, where an engine's has room for any length
  bool causal = true;
  bool batch_invariant = false;
  int splits = mla::automatic;
  int page_size = 64;
  bool back_to_back = false;
  std::vector<request> requests{};
  std::string name{};  // in place of a shape that is too long to show

  [[nodiscard]] std::string label() const {
    std::string text =
        (name.empty() ? shape : name) + "/h" + std::to_string(heads) + "/q" + std::to_string(queries);
    if (padded_batch > 0) text += "/padded" + std::to_string(padded_batch);
    if (padding_tokens > 0) text += "/padding" + std::to_string(padding_tokens);
    if (k > 0) text += "/k" + std::to_string(k);
    if (tight_table) text += "/tight";
    if (!causal) text += "/non-causal";
    if (batch_invariant) text += "/invariant";
    return text;
  }
};

/// With top-k lists each query token is a request, padding included, and an entry of the table is one row.
struct batch_layout {
  std::vector<request> requests;
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> qo_indptr{0};
  int tokens = 0;  // in q
  int rows_per_entry;
  support::page_counts counts{{}, 1};

  batch_layout(const workload& work, paging kind)
      : requests(work.requests), rows_per_entry(kind == paging::top_k ? 1 : work.page_size) {
    const auto refuse = [&](const std::string& why) { throw std::runtime_error(work.shape + ": " + why); };
    const std::int64_t spare = work.padded_batch == 0 ? 0 : work.padded_batch - std::ssize(requests);
    if (spare < 0) refuse("has more requests than --pad-to allows");
    std::int64_t query_tokens = 0;
    for (const request& own : requests) query_tokens += own.queries;
    const std::int64_t all_tokens = query_tokens + (spare * work.queries) + work.padding_tokens;
    if (query_tokens == 0) refuse("holds no query token");
    if (all_tokens * work.heads > 1 << 30) refuse("has more than 2^30 query rows");
    tokens = static_cast<int>(all_tokens);

    if (kind == paging::top_k) {
      requests.clear();
      for (const request& own : work.requests) {
        if (work.k > 0 && own.length > work.k) refuse("has more live slots than --top-k allows");
        requests.insert(requests.end(), own.queries, {own.length, 1});
      }
      requests.resize(tokens, {0, 1});
    } else {
      requests.insert(requests.end(), spare, {0, 0});
    }
    for (const request& own : requests) {
      lengths.push_back(own.length);
      qo_indptr.push_back(qo_indptr.back() + own.queries);
    }
    counts = {lengths, rows_per_entry};
    if (counts.tokens == 0) refuse("holds no cached token");
  }

  [[nodiscard]] int batch() const { return static_cast<int>(requests.size()); }
  [[nodiscard]] std::int64_t cache_rows() const { return std::int64_t{counts.pages()} * rows_per_entry; }

  /// Whether the call can do without qo_indptr.
  [[nodiscard]] bool even() const {
    return std::all_of(requests.begin(), requests.end(),
                       [&](const request& own) { return std::int64_t{own.queries} * batch() == tokens; });
  }

  /// The pairs of a query token and a cached token that it sees.
  [[nodiscard]] double visible_pairs(bool causal) const {
    double pairs = 0;
    for (const request& own : requests) {
      const double seeing = causal ? std::min(own.queries, own.length) : own.queries;
      pairs += (seeing * own.length) - (causal ? seeing * (seeing - 1) / 2 : 0);
    }
    return pairs;
  }
};

}  // namespace bench
