// The benchmark's flags, its standard workloads and its closing table.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../examples/support/lengths.hpp"
#include "../examples/support/lengths_file.hpp"
#include "measure.hpp"

namespace bench {
namespace {

void print_usage() {
  std::fputs(
      R"(Times decode over a cold cache, checks its output, and times a plain read of the same bytes (the floor).

  --config A,B        bf16, fp8, fp8_fnuz, fp8_fast, fp8_fnuz_fast, fp8_q_fast, mxfp4, sparse (default: all that
                      were built). q is bf16, but e4m3fn in fp8_q_fast.
  --group A,B         standard workloads: grid, uneven, rows, invariant, top_k (default: all, unless given shapes)
  --shape A,B         such as 32x8192, 65536+63x512, or 5000/16 for 16 requests that share 5000 tokens
  --lengths FILE      one batch, a cache length a line; may be repeated
  --heads A,B         for --shape and --lengths (default 16)
  --queries A,B       query tokens per request, for --shape and --lengths (default 1)
  --page-size A,B     (default 1,64)
  --splits N          the most parts of a request (default: automatic)
  --batch-invariant
  --replays N         of each graph; the median counts (default 15)

For JSON, add --benchmark_out=FILE or --benchmark_format=json. The exit code is 1 if an output is wrong.

)",
      stdout);
  benchmark::PrintDefaultHelp();
}

struct standard_shape {
  std::string_view group;
  const char* shape;
  int heads = 16;
  int queries = 1;
};

constexpr standard_shape standard_shapes[] = {
    {"grid", "4x1024"},
    {"grid", "4x8192"},
    {"grid", "32x1024"},
    {"grid", "32x8192"},
    {"grid", "64x1024"},
    {"grid", "64x8192"},
    {"grid", "256x1024"},
    {"grid", "256x8192"},
    {"uneven", "1x128"},
    {"uneven", "1x2048"},
    {"uneven", "1x32768"},
    {"uneven", "1x131072"},
    {"uneven", "65536+63x512"},
    {"uneven", "19x2500"},
    {"rows", "64x8192", 16, 2},
    {"rows", "64x8192", 16, 4},
    {"rows", "64x8192", 32},
    {"rows", "64x8192", 64},
    {"rows", "128x8192", 128},
    {"rows", "128x8192", 128, 2},
    {"top_k", "4x2048"},
    {"top_k", "64x2048"},
    {"top_k", "4x2048", 64},
    {"top_k", "64x2048", 64},
    {"top_k", "128x2048", 128, 2},
};

/// `invariant` is the grid again, in batch-invariant mode.
std::vector<workload> standard_workloads(const std::string& group) {
  const bool invariant = group == "invariant";
  std::vector<workload> found;
  for (const standard_shape& entry : standard_shapes) {
    if (entry.group != (invariant ? "grid" : group)) continue;
    found.push_back({.group = group,
                     .shape = entry.shape,
                     .lengths = support::parse_shape(entry.shape),
                     .heads = entry.heads,
                     .queries = entry.queries,
                     .batch_invariant = invariant});
  }
  if (found.empty())
    throw std::runtime_error("--group must be grid, uneven, rows, invariant or top_k, not '" + group + "'");
  return found;
}

std::vector<int> numbers(support::flags& flags, const std::string& name, int most,
                         const std::vector<int>& otherwise) {
  std::vector<int> values;
  for (const std::string& item : flags.list(name)) values.push_back(support::parse_int(item, 1, most, name));
  return values.empty() ? otherwise : values;
}

/// Without their page sizes.
std::vector<workload> chosen_workloads(support::flags& flags) {
  std::vector<workload> shapes;
  for (const std::string& shape : flags.list("--shape"))
    shapes.push_back({"custom", shape, support::parse_shape(shape)});
  for (const std::filesystem::path file : flags.all("--lengths")) {
    shapes.push_back({"custom", file.stem().string(), support::read_lengths(file)});
  }
  std::vector<std::string> groups = flags.list("--group");
  if (groups.empty() && shapes.empty()) groups = {"grid", "uneven", "rows", "invariant", "top_k"};

  std::vector<workload> chosen;
  for (const std::string& group : groups) {
    for (const workload& work : standard_workloads(group)) chosen.push_back(work);
  }
  const std::vector<int> head_counts = numbers(flags, "--heads", 256, {});
  const std::vector<int> query_counts = numbers(flags, "--queries", 1024, {});
  if (shapes.empty() && !(head_counts.empty() && query_counts.empty())) {
    throw std::runtime_error("--heads and --queries need --shape or --lengths");
  }
  for (const int heads : head_counts.empty() ? std::vector{16} : head_counts) {
    for (const int queries : query_counts.empty() ? std::vector{1} : query_counts) {
      for (workload work : shapes) {
        work.heads = heads;
        work.queries = queries;
        chosen.push_back(work);
      }
    }
  }
  const int splits = flags.number("--splits", 1, 1024).value_or(mla::automatic);
  const bool invariant = flags.is_set("--batch-invariant");
  for (workload& work : chosen) {
    work.splits = splits;
    work.batch_invariant |= invariant;
  }
  return chosen;
}

std::vector<const kernel*> chosen_kernels(const std::vector<std::string>& names) {
  std::sort(kernels().begin(), kernels().end(),
            [](const kernel& a, const kernel& b) { return a.order < b.order; });
  std::vector<const kernel*> chosen;
  std::string built;
  for (const kernel& kernel : kernels()) {
    built += " " + kernel.name;
    if (names.empty() || std::count(names.begin(), names.end(), kernel.name) > 0) chosen.push_back(&kernel);
  }
  if (chosen.size() < names.size())
    throw std::runtime_error("--config must name some of these, each once:" + built);
  return chosen;
}

/// One line of the closing table: a kernel and a workload, at each page size.
struct table_row {
  const bench::kernel* kernel;
  workload work;
  std::map<int, measurement> by_page_size;

  [[nodiscard]] std::string label() const {
    return work.shape + "/h" + std::to_string(work.heads) + "/q" + std::to_string(work.queries);
  }
};

/// Unless it is asked for by name, the sparse kernel runs only the top_k group, which no other kernel runs.
std::vector<table_row> chosen_rows(support::flags& flags) {
  const std::vector<std::string> names = flags.list("--config");
  const std::vector<workload> workloads = chosen_workloads(flags);
  std::vector<table_row> rows;
  for (const kernel* kernel : chosen_kernels(names)) {
    for (const workload& work : workloads) {
      const bool named_for_shape = work.group == "custom" && !names.empty();
      if (named_for_shape || kernel->sparse == (work.group == "top_k")) rows.push_back({kernel, work, {}});
    }
  }
  if (rows.empty())
    throw std::runtime_error("nothing to run: the top_k group and the sparse config go together");
  return rows;
}

void print_table(std::FILE* to, const std::vector<table_row>& rows, const std::vector<int>& page_sizes) {
  std::fprintf(to, "\n%-24s", "microseconds");
  for (const int size : page_sizes)
    std::fprintf(to, " |%7s  floor  GB/s  error", ("p" + std::to_string(size)).c_str());
  for (auto first = rows.begin(); first != rows.end();) {
    const auto last = std::find_if(first, rows.end(), [&](const table_row& row) {
      return row.kernel != first->kernel || row.work.group != first->work.group;
    });
    struct log_sums {
      double time = 0;
      double floor = 0;
      int count = 0;
    };
    std::map<int, log_sums> sums;
    for (auto row = first; row != last; ++row) {
      if (row->by_page_size.empty()) continue;
      if (sums.empty()) std::fprintf(to, "\n%s, %s", row->kernel->name.c_str(), row->work.group.c_str());
      std::fprintf(to, "\n %-23s", row->label().c_str());
      for (const int size : page_sizes) {
        log_sums& sum = sums[size];
        if (!row->by_page_size.contains(size)) {
          std::fprintf(to, " |%27s", "");
          continue;
        }
        const measurement& m = row->by_page_size.at(size);
        std::fprintf(to, " |%7.1f%7.1f%6.0f", m.seconds * 1e6, m.floor_seconds * 1e6,
                     m.bytes / m.seconds * 1e-9);
        std::fprintf(to, m.verdict.ok() ? "%7.4f" : "  WRONG", m.verdict.relative_error);
        sum = {sum.time + std::log(m.seconds * 1e6), sum.floor + std::log(m.floor_seconds * 1e6),
               sum.count + 1};
      }
    }
    if (last - first > 1 && !sums.empty()) {
      std::fprintf(to, "\n %-23s", "geometric mean");
      for (const int size : page_sizes) {
        const auto [time, floor, count] = sums[size];
        std::fprintf(to, count == 0 ? " |                           " : " |%7.1f%7.1f             ",
                     std::exp(time / count), std::exp(floor / count));
      }
    }
    first = last;
  }
  std::fputs("\n", to);
}

/// Returns whether the output was right.
bool report(benchmark::State& state, const measurement& m) {
  state.SetIterationTime(m.seconds);
  state.counters["bytes_per_second"] = {m.bytes, benchmark::Counter::kIsRate};
  state.counters["flops"] = {m.flops, benchmark::Counter::kIsRate};
  state.counters["floor_us"] = m.floor_seconds * 1e6;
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
  support::flags flags(argc, argv);
  std::vector<table_row> rows = chosen_rows(flags);
  const std::vector<int> page_sizes = numbers(flags, "--page-size", 1 << 20, {1, 64});
  const int replays = flags.number("--replays", 1, 1000).value_or(15);
  flags.refuse_others();

  measurer measure;
  std::int64_t pool_rows = 0;
  bool right = true;
  for (table_row& row : rows) {
    for (const int page_size : page_sizes) {
      workload work = row.work;
      work.page_size = page_size;
      pool_rows = std::max(pool_rows, rows_needed(*row.kernel, work));
      const std::string name =
          row.kernel->name + "/" + work.group + "/" + row.label() + "/p" + std::to_string(page_size);
      benchmark::RegisterBenchmark(
          name.c_str(),
          [&, work](benchmark::State& state) {
            while (state.KeepRunning()) {
              right &= report(state, row.by_page_size[work.page_size] = measure(*row.kernel, work));
            }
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
  print_table(table_format ? stdout : stderr, rows, page_sizes);
  return right ? 0 : 1;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return support::run_main([&] { return bench::run(argc, argv); });
}
