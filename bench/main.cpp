// The benchmark's flags, and its cases as Google Benchmark runs them.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../examples/support/run_main.hpp"
#include "groups.hpp"
#include "input/lengths_file.hpp"
#include "measure.hpp"
#include "report.hpp"

namespace bench {
namespace {

void print_usage() {
  std::fputs(
      R"(Times what decode adds to a model's layer, checks its output, and times a plain read of the same bytes (the floor).

  --config A,B        bf16, fp8, fp8_fnuz, fp8_fast, fp8_fnuz_fast, fp8_q_fast, mxfp4, sparse (default: all that
                      were built). q is bf16, but e4m3fn in fp8_q_fast.
  --group A,B         standard workloads: grid, uneven, rows, invariant, top_k, cliffs (default: these, unless given
                      shapes), and sweep, which has random batches as engines make them
  --shape A,B         such as 32x8192, 65536+63x512, or 5000/16 for 16 requests that share 5000 tokens. A term may
                      give its query tokens: 63x8192+8192q2, or 64x8192q1-4 for 1, 2, 3, 4, 1, ...
  --lengths FILE      one batch, a cache length a line; may be repeated

For --shape and --lengths:
  --heads A,B         (default 16)
  --queries A,B       query tokens per request (default 1)
  --pad-to A,B        fill the batch up to this size with spare requests, and q with their padding (default 0: none)
  --padding-tokens N  more tokens of padding in q
  --top-k K           slots in the sparse config's lists, of which the lengths say how many are live

For every case:
  --page-size A,B     (default 1,64): a page list at 1, and a block table above
  --tight-table       no larger than the batch needs (default: room for 163,840 tokens in each request)
  --non-causal
  --splits N          the most parts of a request (default: automatic)
  --batch-invariant
  --back-to-back      time the calls with no other kernel between them, so that they may overlap
  --replays N         of each graph; the median counts (default 15)

For JSON, add --benchmark_out=FILE or --benchmark_format=json. The exit code is 1 if an output is wrong.

)",
      stdout);
  benchmark::PrintDefaultHelp();
}

std::vector<int> numbers(flags& given, const std::string& name, int least, int most,
                         const std::vector<int>& otherwise) {
  std::vector<int> values;
  for (const std::string& item : given.list(name)) values.push_back(parse_int(item, least, most, name));
  return values.empty() ? otherwise : values;
}

/// Each shape and each file, with the same query tokens for each request that has no count of its own.
std::vector<workload> custom_batches(flags& given) {
  const std::vector<std::string> shapes = given.list("--shape");
  const std::vector<std::string> files = given.all("--lengths");
  if (shapes.empty() && files.empty()) {
    for (const std::string name : {"--heads", "--queries", "--pad-to", "--padding-tokens", "--top-k"}) {
      if (!given.all(name).empty()) throw std::runtime_error(name + " needs --shape or --lengths");
    }
  }
  std::vector<std::vector<int>> lengths_of_files(files.size());
  std::transform(files.begin(), files.end(), lengths_of_files.begin(), read_lengths);

  std::vector<workload> batches;
  for (const int queries : numbers(given, "--queries", 1, most_queries, {1})) {
    for (const std::string& shape : shapes)
      batches.push_back({.shape = shape, .queries = queries, .requests = parse_shape(shape, queries)});
    for (std::size_t i = 0; i < files.size(); ++i) {
      batches.push_back({.shape = std::filesystem::path(files[i]).stem().string(), .queries = queries});
      for (const int length : lengths_of_files[i]) batches.back().requests.push_back({length, queries});
    }
  }
  return batches;
}

std::vector<bench_case> custom_cases(flags& given) {
  const std::vector<workload> batches = custom_batches(given);
  const std::vector<int> padded_batches = numbers(given, "--pad-to", 0, largest_batch, {0});
  const int padding_tokens = given.number("--padding-tokens", 0, largest_batch).value_or(0);
  const int k = given.number("--top-k", 1, longest_request).value_or(0);
  std::vector<bench_case> cases;
  for (const int heads : numbers(given, "--heads", 1, 256, {16})) {
    for (workload work : batches) {
      work.heads = heads;
      work.padding_tokens = padding_tokens;
      work.k = k;
      for (const int padded_batch : padded_batches) {
        work.padded_batch = padded_batch;
        cases.push_back({work});
      }
    }
  }
  return cases;
}

/// Without their page sizes.
std::vector<bench_case> chosen_cases(flags& given) {
  const std::vector<bench_case> custom = custom_cases(given);
  std::vector<std::string> names = given.list("--group");
  if (names.empty() && custom.empty()) names = {"grid", "uneven", "rows", "invariant", "top_k", "cliffs"};
  std::vector<bench_case> cases;
  for (const std::string& name : names) {
    for (const bench_case& each : standard_cases(name)) cases.push_back(each);
  }
  cases.insert(cases.end(), custom.begin(), custom.end());

  const int splits = given.number("--splits", 1, 1024).value_or(mla::automatic);
  const bool invariant = given.is_set("--batch-invariant");
  const bool tight = given.is_set("--tight-table");
  const bool non_causal = given.is_set("--non-causal");
  const bool back_to_back = given.is_set("--back-to-back");
  for (bench_case& each : cases) {
    each.work.splits = splits;
    each.work.batch_invariant |= invariant;
    each.work.tight_table |= tight;
    each.work.causal &= !non_causal;
    each.work.back_to_back = back_to_back;
  }
  return cases;
}

std::vector<std::string> chosen_configs(const std::vector<std::string>& names) {
  std::sort(kernels().begin(), kernels().end(),
            [](const kernel& a, const kernel& b) { return a.order < b.order; });
  std::vector<std::string> chosen;
  std::string built;
  int last = -1;
  for (const kernel& kernel : kernels()) {
    if (std::exchange(last, kernel.order) == kernel.order) continue;
    built += " " + kernel.name;
    if (names.empty() || std::count(names.begin(), names.end(), kernel.name) > 0)
      chosen.push_back(kernel.name);
  }
  if (chosen.size() < names.size())
    throw std::runtime_error("--config must name some of these, each once:" + built);
  return chosen;
}

/// Engines pass a page list at page size 1, and a block table above.
const kernel& kernel_for(const std::string& config, int page_size) {
  const paging dense = page_size == 1 ? paging::page_list : paging::block_table;
  for (const kernel& kernel : kernels()) {
    if (kernel.name == config && (kernel.paging == dense || kernel.paging == paging::top_k)) return kernel;
  }
  throw std::runtime_error(config + " was not built for page size " + std::to_string(page_size) +
                           ": see MLA_BENCH_TABLES");
}

/// Unless it is asked for by name, the sparse config runs only the sparse cases, which no other config runs.
std::vector<table_row> chosen_rows(flags& given) {
  const std::vector<std::string> names = given.list("--config");
  const std::vector<bench_case> cases = chosen_cases(given);
  std::vector<table_row> rows;
  for (const std::string& config : chosen_configs(names)) {
    for (const bench_case& each : cases) {
      const bool sparse = each.sparse || each.work.k > 0;
      const bool named_for_shape = each.group == "custom" && !names.empty() && !sparse;
      if (named_for_shape || sparse == (config == "sparse")) rows.push_back({config, each});
    }
  }
  if (rows.empty())
    throw std::runtime_error("nothing to run: the top_k group and --top-k go with the sparse config");
  return rows;
}

/// Returns whether the output was right.
bool report(benchmark::State& state, const measurement& m) {
  state.SetIterationTime(m.seconds);
  state.counters["bytes_per_second"] = {m.cache_bytes, benchmark::Counter::kIsRate};
  state.counters["flops"] = {m.flops, benchmark::Counter::kIsRate};
  state.counters["floor_us"] = m.floor_seconds * 1e6;
  state.counters["q_out_us"] = m.query_and_output_seconds() * 1e6;
  state.counters["error"] = m.verdict.relative_error;
  state.counters["calls"] = m.calls;
  if (!m.verdict.ok()) state.SkipWithError(m.verdict.failure.c_str());
  return m.verdict.ok();
}

int run(int argc, char** argv) {
  const bool table_format = std::none_of(argv, argv + argc, [](std::string_view word) {
    return word.starts_with("--benchmark_format=") && !word.ends_with("=console");
  });
  benchmark::Initialize(&argc, argv, print_usage);
  flags given(argc, argv);
  std::vector<table_row> rows = chosen_rows(given);
  const std::vector<int> page_sizes = numbers(given, "--page-size", 1, 1 << 20, {1, 64});
  const int replays = given.number("--replays", 1, 1000).value_or(15);
  given.refuse_others();

  measurer measure;
  std::int64_t pool_rows = 0;
  bool right = true;
  for (table_row& row : rows) {
    for (const int page_size : page_sizes) {
      const kernel& kernel = kernel_for(row.config, page_size);
      workload work = row.what.work;
      work.page_size = page_size;
      pool_rows = std::max(pool_rows, rows_needed(kernel, work));
      const std::string name =
          row.config + "/" + row.what.group + "/" + work.label() + "/p" + std::to_string(page_size);
      benchmark::RegisterBenchmark(name.c_str(),
                                   [&, work](benchmark::State& state) {
                                     while (state.KeepRunning())
                                       right &= report(
                                           state, row.by_page_size[work.page_size] = measure(kernel, work));
                                   })
          ->UseManualTime()
          ->Iterations(1)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  benchmark::AddCustomContext("device", device_name());
  measure = make_measurer(pool_rows, replays);
  const bool ran = benchmark::RunSpecifiedBenchmarks() > 0;
  benchmark::Shutdown();
  if (!ran) throw std::runtime_error("nothing to run: --benchmark_filter matches no workload");
  table_printer(table_format ? stdout : stderr, page_sizes).print(rows);
  return right ? 0 : 1;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return support::run_main([&] { return bench::run(argc, argv); });
}
