// The benchmark's closing table.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "groups.hpp"
#include "measure.hpp"

namespace bench {

/// A config and a case, at each page size that has run.
struct table_row {
  std::string config;
  bench_case what;
  std::map<int, measurement> by_page_size{};

  [[nodiscard]] const measurement* at(int page_size) const {
    const auto found = by_page_size.find(page_size);
    return found == by_page_size.end() ? nullptr : &found->second;
  }
};

/// What a case of up to 16 query rows a request should take on an H100, in a layer. The others have no aim.
inline double aim_seconds(const table_row& row, const measurement& m) {
  const workload& work = row.what.work;
  const bool narrow = std::all_of(work.requests.begin(), work.requests.end(), [&](const request& own) {
    return work.heads * (row.config == "sparse" ? 1 : own.queries) <= 16;
  });
  return narrow ? (1.05 * m.floor_seconds) + 5e-6 + m.query_and_output_seconds() : 0;
}

class table_printer {
 public:
  table_printer(std::FILE* to, const std::vector<int>& page_sizes) : to_(to), page_sizes_(page_sizes) {}

  void print(const std::vector<table_row>& rows) {
    for (const table_row& row : rows)
      label_width_ = std::max(label_width_, static_cast<int>(row.what.work.label().size()) + 2);
    std::fprintf(to_, "\n%-*s", label_width_ + 1, "microseconds");
    for (const int size : page_sizes_) {
      std::fprintf(to_, " |%7s  floor xfloor  q+out    aim   GB/s  error  xbase  bar ",
                   ("p" + std::to_string(size)).c_str());
    }
    for (auto first = rows.begin(); first != rows.end();) {
      const auto last = std::find_if(first, rows.end(), [&](const table_row& row) {
        return row.config != first->config || row.what.group != first->what.group;
      });
      print_group({first, last});
      first = last;
    }
    std::fputs(
        "\n\nq+out moves q and the output at 3 TB/s. The aim, for up to 16 query rows, is 1.05 x floor + 5 + "
        "q+out.\nxbase is an indented case's time over that of the case above. A ! marks a miss.\n",
        to_);
  }

 private:
  static constexpr int cell_width = 62;

  void print_group(std::span<const table_row> rows) const {
    const auto ran = std::count_if(rows.begin(), rows.end(),
                                   [](const table_row& row) { return !row.by_page_size.empty(); });
    if (ran == 0) return;
    std::fprintf(to_, "\n%s, %s", rows[0].config.c_str(), rows[0].what.group.c_str());
    const table_row* base = rows.data();
    for (const table_row& row : rows) {
      if (!row.what.variant) base = &row;
      if (row.by_page_size.empty()) continue;
      std::fprintf(to_, "\n %-*s", label_width_,
                   ((row.what.variant ? "  " : "") + row.what.work.label()).c_str());
      for (const int size : page_sizes_)
        print_cell(row, row.at(size), row.what.variant ? base->at(size) : nullptr);
    }
    if (ran == 1) return;
    std::fprintf(to_, "\n %-*s", label_width_, "geometric mean");
    for (const int size : page_sizes_) print_mean(rows, size);
    for (const int size : page_sizes_) print_worst(rows, size);
  }

  void print_cell(const table_row& row, const measurement* m, const measurement* base) const {
    std::fputs(" |", to_);
    if (m == nullptr) return skip(cell_width);
    std::fprintf(to_, "%7.1f%7.1f%7.2f%7.1f", m->seconds * 1e6, m->floor_seconds * 1e6,
                 m->seconds / m->floor_seconds, m->query_and_output_seconds() * 1e6);
    if (const double aim = aim_seconds(row, *m); aim > 0) {
      std::fprintf(to_, "%7.1f%c", aim * 1e6, m->seconds > aim ? '!' : ' ');
    } else {
      skip(8);
    }
    std::fprintf(to_, "%6.0f", m->cache_bytes / m->seconds * 1e-9);
    std::fprintf(to_, m->verdict.ok() ? "%7.4f" : "  WRONG", m->verdict.relative_error);
    if (base == nullptr) return skip(13);
    const double ratio = m->seconds / base->seconds;
    std::fprintf(to_, "%7.2f", ratio);
    if (row.what.limit == 0) return skip(6);
    std::fprintf(to_, "%5.2f%c", row.what.limit, ratio > row.what.limit ? '!' : ' ');
  }

  void print_mean(std::span<const table_row> rows, int page_size) const {
    double time = 0;
    double floor = 0;
    int count = 0;
    for (const table_row& row : rows) {
      if (const measurement* m = row.at(page_size)) {
        time += std::log(m->seconds * 1e6);
        floor += std::log(m->floor_seconds * 1e6);
        ++count;
      }
    }
    std::fputs(" |", to_);
    if (count == 0) return skip(cell_width);
    std::fprintf(to_, "%7.1f%7.1f%7.2f", std::exp(time / count), std::exp(floor / count),
                 std::exp((time - floor) / count));
    skip(cell_width - 21);
  }

  void print_worst(std::span<const table_row> rows, int page_size) const {
    const auto print = [&](const char* what, auto measure) {
      const auto of = [&](const table_row& row) {
        const measurement* m = row.at(page_size);
        return m == nullptr ? 0.0 : measure(row, *m);
      };
      const table_row& worst = *std::ranges::max_element(rows, {}, of);
      if (of(worst) > 0)
        std::fprintf(to_, "\n worst at p%d: %.2f %s, in %s", page_size, of(worst), what,
                     worst.what.work.label().c_str());
    };
    print("times the floor",
          [](const table_row&, const measurement& m) { return m.seconds / m.floor_seconds; });
    print("times the aim", [](const table_row& row, const measurement& m) {
      return aim_seconds(row, m) > 0 ? m.seconds / aim_seconds(row, m) : 0.0;
    });
  }

  void skip(int columns) const { std::fprintf(to_, "%*s", columns, ""); }

  std::FILE* to_;
  std::vector<int> page_sizes_;
  int label_width_ = 23;
};

}  // namespace bench
