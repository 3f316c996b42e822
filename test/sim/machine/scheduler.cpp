// Runs lanes as fibers, in the order most likely to expose a missing barrier.
//
// Workgroups run one after another. Within one, a wave runs all the way to its next barrier before another
// starts, so waves are as far apart as the barriers allow. Workgroups, the waves after each barrier and the
// lanes of a wave take their turns in shuffled order.
#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "memory.hpp"
#include "sim/control.hpp"

// AddressSanitizer must be told of each change of stack. These are null in a program without it.
// NOLINTBEGIN(*-reserved-identifier, *-dcl37-c, *-dcl51-cpp, *-identifier-naming)
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, std::size_t);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, std::size_t*);
// NOLINTEND(*-reserved-identifier, *-dcl37-c, *-dcl51-cpp, *-identifier-naming)

namespace mla::sim {
namespace {

namespace context = boost::context;

constexpr int max_threads = 1024;
constexpr std::size_t stack_bytes = std::size_t{512} * 1024;

int from_environment(const char* name, int otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets the environment
  if (text == nullptr) return otherwise;
  char* end = nullptr;
  const long value = std::strtol(text, &end, 10);
  if (*end != '\0' || value < 1 || value > 1'000'000'000) {
    static_cast<void>(std::fprintf(stderr, "simulator: %s must be a whole number from 1 to 10^9\n", name));
    std::_Exit(2);
  }
  return static_cast<int>(value);
}

/// A lane, or the host thread.
struct strand {
  context::fiber suspended;
  const void* stack_bottom = nullptr;
  std::size_t stack_size = 0;
};

struct scheduler {
  machine_settings settings{.compute_units = from_environment("MLA_SIM_CUS", 4),
                            .seed = static_cast<std::uint32_t>(from_environment("MLA_SIM_SEED", 1))};

  std::array<strand, max_threads> threads;
  strand host;
  strand* running = &host;
  strand* previous = nullptr;

  const std::function<void()>* kernel = nullptr;
  std::array<int, lanes> lane_order{};
  int wave = 0;
  int turn = 0;                       // the running lane's index in lane_order
  const char* instruction = nullptr;  // that the lanes before it wait at
  bool wave_ended = false;

  // The first lanes fill one of these while the last still read the other.
  alignas(64) std::array<std::array<std::byte, lanes * max_gathered_bytes>, 2> gathered{};
  std::size_t filling = 0;

  std::uint32_t launches = 0;
};

// Never destroyed: that would unwind the fibers, which serve launch after launch.
scheduler& state = *new scheduler;  // NOLINT(bugprone-throwing-static-initialization)

void arrive(context::fiber&& from, void* fake_stack) {
  state.previous->suspended = std::move(from);
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, &state.previous->stack_bottom, &state.previous->stack_size);
  }
}

void switch_to(strand& next) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, next.stack_bottom, next.stack_size);
  }
  state.previous = std::exchange(state.running, &next);
  context::fiber from = std::move(next.suspended).resume();
  arrive(std::move(from), fake_stack);
}

void give_turn(int turn) {
  state.turn = turn;
  running_lane.thread = (state.wave * lanes) + state.lane_order[turn];
  switch_to(state.threads[running_lane.thread]);
}

enum class then { go_on, yield, end };

/// Passes the turn to the next lane. The last lane passes it to the first, or to the host.
void meet(const char* instruction, then next) {
  if (state.turn == 0) {
    state.instruction = instruction;
  } else if (instruction != state.instruction && std::strcmp(instruction, state.instruction) != 0) {
    violation((std::string("lanes of one wave diverged: some reached ") + state.instruction + ", others " +
               instruction)
                  .c_str());
  }
  if (state.turn + 1 < lanes) {
    give_turn(state.turn + 1);
    return;
  }
  retire_accesses();
  state.filling ^= 1;
  state.wave_ended = next == then::end;
  if (next == then::go_on) {
    give_turn(0);
  } else {
    switch_to(state.host);
  }
}

void create_fiber(int thread) {
  context::protected_fixedsize_stack allocator(stack_bytes);
  const context::stack_context stack = allocator.allocate();
  // Lanes run the same code at the same depth. Staggered stacks keep them out of each other's cache sets.
  const std::size_t stagger = static_cast<std::size_t>(thread % lanes) * 320;
  auto* top = static_cast<std::byte*>(stack.sp);
  strand& created = state.threads[thread];
  created.stack_bottom = top - stack.size;
  created.stack_size = stack.size;
  created.suspended =
      context::fiber(std::allocator_arg, context::preallocated(top - stagger, stack.size - stagger, stack),
                     allocator, [](context::fiber&& from) -> context::fiber {
                       arrive(std::move(from), nullptr);
                       while (true) {
                         (*state.kernel)();
                         meet("the end of the kernel", then::end);
                       }
                     });
}

std::vector<int> shuffled_indices(int count, std::mt19937& random) {
  std::vector<int> indices(static_cast<std::size_t>(count));
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

void run_workgroup(const grid& shape, std::mt19937& random) {
  reset_lds(shape.lds_bytes, shape.threads / lanes);
  std::ranges::copy(shuffled_indices(lanes, random), state.lane_order.begin());
  // As on the hardware, a barrier does not wait for waves that have ended.
  for (std::vector<int> waves = shuffled_indices(shape.threads / lanes, random); !waves.empty();) {
    std::vector<int> at_barrier;
    for (const int wave : waves) {
      state.wave = wave;
      give_turn(0);
      if (!state.wave_ended) at_barrier.push_back(wave);
    }
    waves = std::move(at_barrier);
    std::shuffle(waves.begin(), waves.end(), random);
  }
}

}  // namespace

machine_settings& settings() { return state.settings; }

std::string name_of(site where) {
  const std::string file = where.file_name();
  return file.substr(file.rfind('/') + 1) + ":" + std::to_string(where.line());
}

void violation(const char* what) {
  static_cast<void>(std::fprintf(stderr, "simulator: %s (workgroup %d, thread %d, MLA_SIM_SEED=%u)\n", what,
                                 running_lane.workgroup, running_lane.thread, settings().seed));
  std::abort();
}

std::byte* meeting_place() { return state.gathered[state.filling].data(); }

void converge(const char* instruction) { meet(instruction, then::go_on); }

void barrier(site where) {
  if (settings().counting && lane() == 0) ++counters().barriers[name_of(where)];
  const std::string& dropped = settings().defects.dropped_barrier;
  meet("s_barrier", !dropped.empty() && dropped == name_of(where) ? then::go_on : then::yield);
}

void run(const grid& shape, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  if (shape.threads < lanes || shape.threads > max_threads || shape.threads % lanes != 0) {
    violation("a workgroup must be 1 to 16 whole waves");
  }
  for (int thread = 0; thread < shape.threads; ++thread) {
    if (!state.threads[thread].suspended) create_fiber(thread);
  }
  std::seed_seq seed{settings().seed, state.launches++};
  std::mt19937 random(seed);
  state.kernel = &kernel;
  for (const int workgroup : shuffled_indices(shape.workgroups, random)) {
    running_lane = {.threads = shape.threads,
                    .workgroup = workgroup,
                    .workgroups = shape.workgroups,
                    .parameters = shape.parameters};
    run_workgroup(shape, random);
  }
}

}  // namespace mla::sim
