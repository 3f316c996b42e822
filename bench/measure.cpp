#include "measure.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "../examples/support/lengths.hpp"
#include "../examples/support/random.hpp"
#include "../examples/support/timer.hpp"
#include "check.hpp"

namespace bench {
namespace {

using support::buffer;
using support::chunk;

/// The floor: reads each row that a call's table leads to, and does nothing with it.
struct read_rows {
  static constexpr int lanes = MLA_GPU ? 16 : 1;  // threads to a row
  static constexpr int most_chunks = width * 2 / 16;

  const chunk* rows;
  const chunk* block_scales;
  const std::int32_t* entries;
  unsigned rows_per_entry;
  int row_chunks;
  int scale_bytes;
  std::uint32_t* sink;

  MLA_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto token = static_cast<unsigned>(i / lanes);
    const auto lane = static_cast<int>(i % lanes);
    const std::int64_t slot =
        (std::int64_t{entries[token / rows_per_entry]} * rows_per_entry) + (token % rows_per_entry);
    chunk read[((most_chunks + lanes - 1) / lanes) + 1] = {};
    MLA_UNROLL
    for (int step = 0; step * lanes < most_chunks; ++step) {
      const int column = (step * lanes) + lane;
      if (column < row_chunks) read[step + 1] = rows[(slot * row_chunks) + column];
    }
    if (lane == 0 && scale_bytes > 0) read[0] = block_scales[slot * scale_bytes / 16];
    std::uint32_t mixed = 0;
    MLA_UNROLL
    for (const chunk& words : read) mixed ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    if (mixed == 0x9E3779B9) *sink = mixed;  // all but never, yet it keeps the loads
  }
};

/// A workload as the library sees it. With a sparse kernel each query token is a request, and an entry is a
/// row.
struct batch_layout {
  std::vector<int> lengths;
  int rows_per_entry;
  support::page_counts counts;
  int tokens;
  int calls;

  batch_layout(const kernel& kernel, const workload& work)
      : lengths(kernel.sparse ? std::vector<int>(work.lengths.size() * work.queries, work.lengths[0])
                              : work.lengths),
        rows_per_entry(kernel.sparse ? 1 : work.page_size),
        counts(lengths, rows_per_entry),
        tokens(static_cast<int>(work.lengths.size()) * work.queries) {
    // Enough calls to drown the start of the graph, within a pool of about a million rows.
    const std::int64_t rows =
        (std::int64_t{counts.pages()} * rows_per_entry) + (std::int64_t{tokens} * work.heads);
    calls = MLA_GPU ? static_cast<int>(std::clamp<std::int64_t>((1 << 20) / rows, 4, 100)) : 1;
  }
};

template <class T>
buffer<T> copies_of(const std::vector<T>& values, int copies) {
  std::vector<T> all;
  for (int i = 0; i < copies; ++i) all.insert(all.end(), values.begin(), values.end());
  return buffer<T>(all);
}

/// Keeps one pool of random rows, and makes it anew only for another kernel.
class runner {
 public:
  runner(std::int64_t pool_rows, int replays) : pool_rows_(pool_rows), timer_(replays) {}

  measurement measure(const kernel& kernel, const workload& work);

 private:
  cache pool_for(const kernel& kernel, int page_size);

  std::int64_t pool_rows_;
  support::cold_timer timer_;
  const kernel* filled_for_ = nullptr;
  support::buffer<std::byte> rows_;
  support::buffer<std::byte> block_scales_;
  support::buffer<float> scale_;
};

cache runner::pool_for(const kernel& kernel, int page_size) {
  const auto pool = [&](int rows_per_page) {
    return cache{rows_.data(), block_scales_.data(), kernel.cache_scale == 1.0F ? nullptr : scale_.data(),
                 static_cast<int>(pool_rows_ / rows_per_page), rows_per_page};
  };
  if (filled_for_ != &kernel) {
    filled_for_ = nullptr;
    rows_ = {};
    rows_ = buffer<std::byte>(pool_rows_ * kernel.row_bytes);
    block_scales_ = buffer<std::byte>(pool_rows_ * kernel.scale_bytes);
    scale_ = buffer<float>(std::vector{kernel.cache_scale});
    kernel.fill(pool(1));
    filled_for_ = &kernel;
  }
  return pool(page_size);
}

measurement runner::measure(const kernel& kernel, const workload& work) {
  const batch_layout batch(kernel, work);
  const int entries = batch.counts.pages();
  const std::int64_t rows = std::int64_t{batch.tokens} * work.heads;
  call first{.batch = static_cast<int>(batch.lengths.size()),
             .tokens = batch.tokens,
             .heads = work.heads,
             .cache = pool_for(kernel, work.page_size),
             .pages = {},
             .splits = work.splits,
             .batch_invariant = work.batch_invariant};
  first.workspace_bytes = kernel.workspace_size(first);

  // The calls share the workspace and nothing else.
  const buffer<std::byte> workspace(static_cast<std::int64_t>(first.workspace_bytes));
  const buffer<std::int32_t> indptr = copies_of(batch.counts.indptr, batch.calls);
  const buffer<std::int32_t> last_page_len = copies_of(batch.counts.last_page_len, batch.calls);
  const buffer<std::int32_t> indices = support::shuffled_pages(entries, batch.calls);
  const buffer<std::byte> q(rows * kernel.query_bytes * batch.calls);
  const buffer<mla::bf16> out(rows * latent * batch.calls);
  const buffer<float> lse(rows * batch.calls);
  const buffer<std::uint32_t> sink(1);
  kernel.fill_query(q.data(), rows * batch.calls);
  support::fill_bytes(out.data(), 0xFF, out.bytes());
  support::fill_bytes(lse.data(), 0xFF, lse.bytes());
  const auto call_at = [&](std::int64_t i) {
    call next = first;
    next.q = q.data() + (i * rows * kernel.query_bytes);
    next.pages = {indptr.data() + (i * (first.batch + 1)), indices.data() + (i * entries), entries,
                  last_page_len.data() + (i * first.batch)};
    next.out = out.data() + (i * rows * latent);
    next.lse = lse.data() + (i * rows);
    next.workspace = workspace.data();
    return next;
  };
  const auto time_per_call = [&](const auto& enqueue) {
    return timer_.seconds([&] {
      for (int i = 0; i < batch.calls; ++i) enqueue(call_at(i));
    }) / batch.calls;
  };

  const auto tokens = static_cast<double>(batch.counts.tokens);
  return {.seconds = time_per_call(kernel.decode),
          .floor_seconds = time_per_call([&](const call& next) {
            support::for_each(batch.counts.tokens * read_rows::lanes,
                              read_rows{reinterpret_cast<const chunk*>(next.cache.rows),
                                        reinterpret_cast<const chunk*>(next.cache.block_scales),
                                        next.pages.indices, static_cast<unsigned>(batch.rows_per_entry),
                                        kernel.row_bytes / 16, kernel.scale_bytes, sink.data()});
          }),
          .bytes = tokens * (kernel.row_bytes + kernel.scale_bytes),
          .flops = tokens * (static_cast<double>(rows) / first.batch) * 2 * (width + latent),
          .calls = batch.calls,
          .verdict = check_output(kernel, call_at(batch.calls - 1), batch.lengths)};
}

}  // namespace

std::int64_t rows_needed(const kernel& kernel, const workload& work) {
  if (kernel.sparse &&
      std::count(work.lengths.begin(), work.lengths.end(), work.lengths[0]) != std::ssize(work.lengths)) {
    throw std::runtime_error(work.shape + ": the sparse kernel needs the same k for every request");
  }
  const batch_layout batch(kernel, work);
  if (batch.counts.tokens == 0) throw std::runtime_error(work.shape + ": holds no cached token");
  const std::int64_t rows =
      (std::int64_t{batch.counts.pages()} * batch.rows_per_entry * batch.calls) + work.page_size;
  if (rows > support::longest_request)
    throw std::runtime_error(work.shape + ": needs more than 2^30 cache rows");
  return rows;
}

measurer make_measurer(std::int64_t pool_rows, int replays) {
  return [shared = std::make_shared<runner>(pool_rows, replays)](const kernel& kernel, const workload& work) {
    return shared->measure(kernel, work);
  };
}

std::string device_name() { return support::device_name(); }

}  // namespace bench
