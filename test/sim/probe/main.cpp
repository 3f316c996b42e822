// Runs one config on the simulator and prints "name value" lines. scripts/audit builds and reads it.
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "probe.hpp"
#include "sim/control.hpp"

namespace {

namespace sim = mla::sim;

constexpr const char* usage =
    "usage: probe decode|count|schedule [heads=N] [queries=N] [page_size=N] [splits=N] [cus=N] "
    "[sm_scale=X] LENGTH...\n";

/// Reads "name=number", or a bare length.
bool parse(const std::string& argument, sim::call_shape& shape) {
  const std::map<std::string, int*> options{{"heads=", &shape.heads},
                                            {"queries=", &shape.queries},
                                            {"page_size=", &shape.page_size},
                                            {"splits=", &shape.splits},
                                            {"cus=", &sim::settings().compute_units}};
  const std::string name = argument.substr(0, argument.find('=') + 1);
  std::istringstream text(argument.substr(name.size()));
  if (name == "sm_scale=") return text >> shape.sm_scale && text.eof();
  int value = 0;
  if (!(text >> value) || !text.eof() || value < (name.empty() || name == "splits=" ? 0 : 1)) return false;
  if (name.empty()) shape.lengths.push_back(value);
  if (options.contains(name)) *options.at(name) = value;
  return name.empty() || options.contains(name);
}

void print_counters() {
  const sim::machine_counters& counted = sim::counters();
  std::cout << "mfma " << counted.mfma << "\nlds_clocks " << counted.lds_clocks << "\nlds_conflict_clocks "
            << counted.lds_conflict_clocks << "\nbytes_read " << counted.watched_bytes << "\ndistinct_bytes "
            << counted.distinct_bytes << '\n';
  for (const auto& [site, count] : counted.barriers) std::cout << "barrier@" << site << ' ' << count << '\n';
  for (const auto& [why, count] : counted.rare_paths) std::cout << "rare@" << why << ' ' << count << '\n';
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const std::string command = argc > 1 ? argv[1] : "";
  sim::call_shape shape;
  bool understood = command == "decode" || command == "count" || command == "schedule";
  for (int i = 2; i < argc; ++i) understood = understood && parse(argv[i], shape);
  if (!understood || shape.lengths.empty()) {
    std::cerr << usage;
    return 2;
  }
  if (command == "schedule") return sim::try_schedule(shape) ? 0 : 1;
  sim::settings().counting = command == "count";
  const bool right = sim::try_decode(shape);
  if (sim::settings().counting) print_counters();
  return right ? 0 : 1;
}
