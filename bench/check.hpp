// Holds the output of a timed call to the float64 reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <future>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "../examples/support/runtime.hpp"
#include "kernel.hpp"

namespace bench {

inline constexpr int samples = 8;
inline constexpr int sample_scores = 32768;  // query rows times cached tokens: some tens of milliseconds

/// Copies one request's rows of a plane end to end, two bytes at a time.
struct gather_rows {
  const std::uint16_t* plane;
  std::uint16_t* gathered;
  const std::int32_t* entries;
  int rows_per_entry;
  int row_words;

  MLA_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t token = i / row_words;
    const std::int64_t slot =
        (std::int64_t{entries[token / rows_per_entry]} * rows_per_entry) + (token % rows_per_entry);
    gathered[i] = plane[(slot * row_words) + (i % row_words)];
  }
};

/// One request's cache on the host, as pages of one token.
struct host_request {
  std::vector<std::byte> rows;
  std::vector<std::byte> block_scales;
  std::vector<std::int32_t> indices;
};

inline host_request fetch_request(const kernel& kernel, const call& done, int request, int length) {
  const std::int32_t first = support::to_host(done.pages.indptr + request, 1)[0];
  const auto gather = [&](const std::byte* plane, int row_bytes) {
    const support::buffer<std::byte> gathered(std::int64_t{length} * row_bytes);
    support::for_each(
        gathered.size() / 2,
        gather_rows{reinterpret_cast<const std::uint16_t*>(plane),
                    reinterpret_cast<std::uint16_t*>(gathered.data()), done.pages.indices + first,
                    kernel.sparse ? 1 : done.cache.page_size, row_bytes / 2});
    return gathered.to_host();
  };
  host_request host{gather(done.cache.rows, kernel.row_bytes),
                    gather(done.cache.block_scales, kernel.scale_bytes),
                    std::vector<std::int32_t>(static_cast<std::size_t>(length))};
  std::iota(host.indices.begin(), host.indices.end(), 0);
  return host;
}

/// Some neighbouring heads of one request; they wrap around after the last.
struct sample {
  int request;
  int first_head;
  int heads;
};

/// The sample's part of a [tokens, heads, columns] tensor on the host.
template <class T>
std::vector<T> slice(const std::vector<T>& whole, const call& done, const sample& part, int columns) {
  const int queries = done.tokens / done.batch;
  std::vector<T> values;
  for (int token = part.request * queries; token < (part.request + 1) * queries; ++token) {
    for (int h = 0; h < part.heads; ++h) {
      const auto row =
          whole.begin() +
          (((std::int64_t{token} * done.heads) + ((part.first_head + h) % done.heads)) * columns);
      values.insert(values.end(), row, row + columns);
    }
  }
  return values;
}

struct host_tensors {
  std::vector<std::byte> q;
  std::vector<mla::bf16> out;
  std::vector<float> lse;
};

inline mla::reference::verdict judge(const kernel& kernel, const call& done, const host_tensors& whole,
                                     host_request& request, const sample& part) {
  host_tensors tensors{slice(whole.q, done, part, kernel.query_bytes), slice(whole.out, done, part, latent),
                       slice(whole.lse, done, part, 1)};
  const auto length = static_cast<int>(request.indices.size());
  const std::int32_t indptr[] = {0, length};
  return kernel.judge(
      {.batch = 1,
       .tokens = done.tokens / done.batch,
       .heads = part.heads,
       .q = tensors.q.data(),
       .cache = {request.rows.data(), request.block_scales.data(), &kernel.cache_scale, length, 1},
       .pages = {indptr, request.indices.data(), length},
       .out = tensors.out.data(),
       .lse = tensors.lse.data()});
}

/// Every value must be finite. The reference would take minutes over a whole large batch, so it judges a
/// sample: up to eight requests from the longest to the shortest, each on as many heads as its length allows.
inline mla::reference::verdict check_output(const kernel& kernel, const call& done,
                                            const std::vector<int>& lengths) {
  const std::int64_t rows = std::int64_t{done.tokens} * done.heads;
  const host_tensors whole{support::to_host(done.q, rows * kernel.query_bytes),
                           support::to_host(done.out, rows * latent), support::to_host(done.lse, rows)};
  mla::reference::verdict worst;
  if (!std::all_of(whole.out.begin(), whole.out.end(),
                   [](mla::bf16 x) { return std::isfinite(mla::to_float(x)); })) {
    worst.failure = "the output is not finite, or was not all written";
    return worst;
  }

  std::vector<int> by_length(lengths.size());
  std::iota(by_length.begin(), by_length.end(), 0);
  std::sort(by_length.begin(), by_length.end(), [&](int a, int b) { return lengths[a] > lengths[b]; });

  std::map<int, host_request> requests;
  std::vector<std::pair<int, std::future<mla::reference::verdict>>> verdicts;
  for (int i = 0; i < samples; ++i) {
    const int request = by_length[i * (done.batch - 1) / (samples - 1)];
    const int length = lengths[request];
    if (!requests.contains(request)) requests[request] = fetch_request(kernel, done, request, length);
    const int heads =
        std::clamp(sample_scores / std::max(length, 1) / (done.tokens / done.batch), 1, done.heads);
    const sample part{request, (i * done.heads / samples) + (i % 2), heads};
    verdicts.emplace_back(request, std::async(std::launch::async, [&, part, host = &requests[request]] {
                            return judge(kernel, done, whole, *host, part);
                          }));
  }
  for (auto& [request, pending] : verdicts) {
    const mla::reference::verdict verdict = pending.get();
    worst.relative_error = std::max(worst.relative_error, verdict.relative_error);
    if (worst.ok() && !verdict.ok())
      worst.failure = "in a sample of request " + std::to_string(request) + ": " + verdict.failure;
  }
  return worst;
}

}  // namespace bench
