// The simulator must turn each kind of defect into a failure. The defects go into the machine, and the real
// kernels, at the fast fp8 precision, run on it unchanged.
#include <gtest/gtest.h>

#include <cstdlib>

#include "probe/probe.hpp"
#include "sim/control.hpp"

namespace mla::sim {
namespace {

constexpr int length = 1024;

/// Two workgroups with a few pieces each, of which some are merged.
bool decodes_correctly() {
  settings().compute_units = 2;
  return try_decode({.lengths = {100, length, 300}});
}

/// In a process of its own: a broken machine may lead the kernel to a wild address.
void expect_caught(const defects& broken) {
  const auto failed = [](int status) { return status != 0; };
  EXPECT_EXIT(
      {
        settings().defects = broken;
        std::_Exit(decodes_correctly() ? 0 : 1);
      },
      failed, "");
}

/// The places that the main loop passes on each step: those whose count grows with the length.
std::vector<std::string> in_main_loop(std::map<std::string, std::int64_t> machine_counters::* sites) {
  const auto counts_at = [&](int tokens) {
    settings().counting = true;
    EXPECT_TRUE(try_decode({.lengths = {tokens}, .splits = 1}));
    settings().counting = false;
    return counters().*sites;
  };
  auto shorter = counts_at(length / 2);
  std::vector<std::string> found;
  for (const auto& [site, count] : counts_at(length)) {
    if (count > shorter[site]) found.push_back(site);
  }
  return found;
}

TEST(Teeth, TheSoundMachinePasses) { EXPECT_TRUE(decodes_correctly()); }

TEST(Teeth, EachDroppedBarrierOfTheMainLoopFails) {
  const std::vector<std::string> sites = in_main_loop(&machine_counters::barriers);
  ASSERT_FALSE(sites.empty());
  for (const std::string& site : sites) {
    SCOPED_TRACE(site);
    expect_caught({.dropped_barrier = site});
  }
}

// On gfx942 the kernels load into registers, and the compiler places the waits.
#ifdef __gfx950__
TEST(Teeth, EachDroppedWaitOfTheMainLoopFails) {
  const std::vector<std::string> sites = in_main_loop(&machine_counters::waits);
  ASSERT_FALSE(sites.empty());
  for (const std::string& site : sites) {
    SCOPED_TRACE(site);
    expect_caught({.dropped_wait = site});
  }
}
#endif

TEST(Teeth, ASwappedLaneLayoutFails) { expect_caught({.swapped_lanes = true}); }

TEST(Teeth, TheWrongFp8BiasFails) { expect_caught({.wrong_fp8_bias = true}); }

}  // namespace
}  // namespace mla::sim
