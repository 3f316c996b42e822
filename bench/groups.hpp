// The standard groups of workloads.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "workload.hpp"

namespace bench {

struct bench_case {
  workload work;
  bool sparse = false;  // for the sparse config, and for no other
  /// A variant of the nearest case above it that is none itself. Its time is also given over that one's.
  bool variant = false;
  double limit = 0;  // the most that this ratio should be, if there is a bar for it
  std::string group = "custom";
};

namespace groups {

inline std::vector<bench_case> grid(bool batch_invariant) {
  std::vector<bench_case> cases;
  constexpr const char* shapes[] = {
#include "grid.inc"
  };
  for (const char* shape : shapes) cases.push_back({{.shape = shape, .batch_invariant = batch_invariant}});
  return cases;
}

inline std::vector<bench_case> uneven() {
  return {{{"1x128"}}, {{"1x2048"}}, {{"1x32768"}}, {{"1x131072"}}, {{"65536+63x512"}}, {{"19x2500"}}};
}

inline std::vector<bench_case> rows() {
  return {{{"64x8192", 16, 2}}, {{"64x8192", 16, 4}}, {{"64x8192", 32}},
          {{"64x8192", 64}},    {{"128x8192", 128}},  {{"128x8192", 128, 2}}};
}

inline std::vector<bench_case> top_k() {
  std::vector<bench_case> cases;
  for (const workload& work :
       std::vector<workload>{{"4x2048"}, {"64x2048"}, {"4x2048", 64}, {"64x2048", 64}, {"128x2048", 128, 2}})
    cases.push_back({.work = work, .sparse = true});
  return cases;
}

/// Pairs of batches with about the same work, on which a scheduler can take very different times.
inline std::vector<bench_case> cliffs() {
  std::vector<bench_case> cases;
  const auto base = [&](const workload& work) { cases.push_back({work}); };
  const auto variant = [&](const workload& work, double limit = 0) {
    cases.push_back({.work = work, .variant = true, .limit = limit});
  };

  // Spare requests, and empty ones.
  base({"3x1000"});
  variant({.shape = "3x1000", .padded_batch = 120}, 1.5);
  variant({.shape = "3x1000", .padded_batch = 256});
  variant({.shape = "3x1000", .padded_batch = 1024});
  base({"3x1000", 128});
  variant({.shape = "3x1000", .heads = 128, .padded_batch = 120}, 1.5);
  variant({"3x1000+253x0", 128});
  base({"3000+900+5000"});
  variant({"3000+900+5000+61x0"});

  // One more query token.
  for (const int heads : {16, 128}) {
    base({"64x8192", heads});
    variant({"63x8192+8192q2", heads}, 1.12);
    variant({.shape = "64x8192", .heads = heads, .padding_tokens = 1}, 1.12);
  }
  base({"1x8192", 128, 66});
  variant({"1x8192", 128, 67}, 1.12);

  // Drafts of uneven length.
  base({"64x8192", 128, 4});
  variant({"64x8192q1-4", 128}, 0.75);

  // The table's width.
  for (const char* shape : {"3x200", "4x1024"}) {
    base({.shape = shape, .heads = 128, .tight_table = true});
    variant({shape, 128});
  }

  // Batch invariance.
  for (workload work : std::vector<workload>{{"64x4096"},
                                             {"64x4096", 16, 2},
                                             {"64x4096", 16, 4},
                                             {"4x1024"},
                                             {"4x1024", 16, 4},
                                             {"256x1024"}}) {
    base(work);
    work.batch_invariant = true;
    variant(work, 1.15);
  }

  // The mask, which hides half of the pairs.
  base({.shape = "1x4096", .queries = 4096, .causal = false});
  variant({"1x4096", 16, 4096});

  // Where the start of a call, or of a request, is most of the time.
  for (const char* shape : {"1x2048", "1x32768", "1000x128"}) base({shape});

  // Slots of -1, and small sparse batches.
  cases.push_back({.work = {"64x128"}, .sparse = true});
  cases.push_back({.work = {.shape = "64x128", .k = 2048}, .sparse = true, .variant = true});
  for (const workload& work : std::vector<workload>{{"1x2048", 8}, {"4x2048", 8, 6}, {"1x640"}, {"64x2048"}})
    cases.push_back({.work = work, .sparse = true});
  return cases;
}

/// Random batches as an engine makes them, to find cliffs that nobody thought of: 1 to 256 requests of
/// log-normal lengths, with no drafts, even ones or ragged ones, padded to the next size that has a graph.
inline std::vector<bench_case> sweep() {
  std::mt19937 bits;  // NOLINT(bugprone-random-generator-seed): every run must have the same batches
  const auto uniform = [&] { return (static_cast<double>(bits()) + 0.5) * 0x1p-32; };
  const auto power_of_two = [&](double least, double most) {
    return std::exp2(least + ((most - least) * uniform()));
  };
  std::vector<bench_case> cases;
  for (int i = 0; i < 48; ++i) {
    const auto batch = static_cast<unsigned>(power_of_two(0, 8));
    const double median = std::min(power_of_two(8, 15), 4e5 / batch);
    workload work{.heads = i % 4 == 3   ? 128
                           : i % 4 == 2 ? 8
                                        : 16,
                  .queries = i % 3 == 0 ? 1 : 1 + (i / 3 % 4)};
    const bool ragged = i % 3 == 2;
    work.padded_batch = static_cast<int>(batch <= 8 ? std::bit_ceil(batch) : (batch + 7) / 8 * 8);
    for (unsigned request = 0; request < batch; ++request) {
      const double radius = std::sqrt(-2 * std::log(uniform()));
      const double length = median * std::exp(radius * std::cos(6.283185 * uniform()));
      const int queries = ragged ? 1 + static_cast<int>(uniform() * work.queries) : work.queries;
      work.shape += (request > 0 ? "+" : "") +
                    std::to_string(std::clamp(static_cast<int>(length), 8, 131072)) + "q" +
                    std::to_string(queries);
    }
    work.name =
        std::to_string(batch) + "x~" + std::to_string(static_cast<int>(median)) + (ragged ? "ragged" : "");
    cases.push_back({work});
  }
  return cases;
}

inline std::vector<bench_case> named(const std::string& name) {
  if (name == "grid" || name == "invariant") return grid(name == "invariant");
  if (name == "uneven") return uneven();
  if (name == "rows") return rows();
  if (name == "top_k") return top_k();
  if (name == "cliffs") return cliffs();
  if (name == "sweep") return sweep();
  throw std::runtime_error("--group must be grid, uneven, rows, invariant, top_k, cliffs or sweep, not '" +
                           name + "'");
}

}  // namespace groups

inline std::vector<bench_case> standard_cases(const std::string& group) {
  std::vector<bench_case> cases = groups::named(group);
  for (bench_case& each : cases) {
    each.group = group;
    each.work.requests = parse_shape(each.work.shape, each.work.queries);
  }
  return cases;
}

}  // namespace bench
