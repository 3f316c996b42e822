// The LDS, loads in flight, and the counters.
#include "memory.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <new>
#include <tuple>
#include <utility>
#include <vector>

#include "banks.hpp"
#include "sim/control.hpp"

namespace mla::sim {
namespace {

constexpr std::align_val_t lds_alignment{1024};
constexpr int max_access_bytes = 16;

/// One wave's load to LDS, between its start and its wait.
struct load_in_flight {
  std::byte* wave_base = nullptr;
  int bytes = 0;
  std::uint64_t active_lanes = 0;
  std::array<std::array<std::byte, max_access_bytes>, lanes> data{};

  template <class Visit>
  void for_each_lane(Visit visit) const {
    for (int lane = 0; lane < lanes; ++lane) {
      if ((active_lanes >> lane & 1) != 0)
        visit(wave_base + (std::ptrdiff_t{lane} * bytes), data[lane].data());
    }
  }
};

struct watched_range {
  std::uintptr_t begin;
  std::vector<bool> read;
};

struct memory {
  struct release {
    void operator()(std::byte* bytes) const { ::operator delete(bytes, lds_alignment); }
  };
  std::unique_ptr<std::byte, release> lds;  // of the launch's exact size, for AddressSanitizer to guard
  std::size_t lds_bytes = 0;
  std::vector<std::deque<load_in_flight>> in_flight;  // by wave, oldest first
  std::vector<std::uint8_t> awaited;                  // by byte of LDS: whether one of those will write it

  // Since the running wave's lanes last met. A lane's n-th access of a kind joins the others' n-th.
  std::vector<load_in_flight> started;
  std::array<std::size_t, lanes> started_by_lane{};
  std::map<std::tuple<lds_access, int>, std::array<std::vector<int>, lanes>>
      lds_offsets;  // by kind and bytes
  std::map<int, std::array<int, lanes>> rare_paths;

  std::vector<watched_range> watched;
  machine_counters counters;
};

memory state;

/// 0xFF80 is infinite or NaN in every 16-bit and 32-bit float, and holds the NaN of each fp8 encoding.
void poison(std::byte* begin, std::size_t bytes) {
  constexpr std::uint16_t pattern = 0xFF80;
  for (std::size_t i = 0; i < bytes / 2; ++i) std::memcpy(begin + (2 * i), &pattern, 2);
}

int checked_lds_offset(const void* address, int bytes) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(state.lds.get());
  const auto size = static_cast<std::size_t>(bytes);
  if (bytes > max_access_bytes) violation("an LDS access is wider than 16 bytes");
  if (offset >= state.lds_bytes || offset + size > state.lds_bytes) violation("an access is outside the LDS");
  if ((offset & (size - 1)) != 0) violation("an LDS access is not aligned to its size");
  return static_cast<int>(offset);
}

/// The lanes run one after another, so a load that is not yet in flight concerns only those that have started
/// it.
bool is_awaited(int offset, int bytes) {
  const std::uint8_t* flags = state.awaited.data() + offset;
  const std::byte* begin = state.lds.get() + offset;
  return std::memchr(flags, 1, static_cast<std::size_t>(bytes)) != nullptr ||
         std::ranges::any_of(state.started, [&](const load_in_flight& load) {
           return (load.active_lanes >> lane() & 1) != 0 && begin + bytes > load.wave_base &&
                  begin < load.wave_base + (std::ptrdiff_t{lanes} * load.bytes);
         });
}

void set_awaited(const std::byte* begin, int bytes, bool awaited) {
  std::fill_n(state.awaited.begin() + (begin - state.lds.get()), bytes, awaited ? 1 : 0);
}

void count_lds_time(lds_access kind, int bytes, const std::array<std::vector<int>, lanes>& offsets) {
  const std::size_t count = std::ranges::max(offsets, {}, &std::vector<int>::size).size();
  for (std::size_t n = 0; n < count; ++n) {
    lds_instruction instruction{.kind = kind, .bytes = bytes};
    for (int lane = 0; lane < lanes; ++lane) {
      instruction.offsets[lane] = n < offsets[lane].size() ? offsets[lane][n] : -1;
    }
    const lds_time time = time_of(instruction, chip);
    state.counters.lds_clocks += time.clocks;
    state.counters.lds_conflict_clocks += time.conflict_clocks;
  }
}

std::deque<load_in_flight>& loads_of_wave() { return state.in_flight[here().thread / lanes]; }

}  // namespace

machine_counters& counters() { return state.counters; }

void reset_counters() {
  state.counters = {};
  state.watched.clear();
}

void watch(const void* begin, std::size_t bytes) {
  state.watched.push_back({reinterpret_cast<std::uintptr_t>(begin), std::vector<bool>(bytes)});
}

std::size_t lds_capacity() { return std::size_t{1024} * (chip == target::gfx950 ? 160 : 64); }

void reset_lds(std::size_t bytes, int waves) {
  if (bytes > lds_capacity()) violation("a workgroup asks for more LDS than a CU has");
  if (bytes != state.lds_bytes)
    state.lds.reset(static_cast<std::byte*>(::operator new(bytes, lds_alignment)));
  state.lds_bytes = bytes;
  poison(state.lds.get(), bytes);
  state.awaited.assign(bytes, 0);
  state.in_flight.assign(static_cast<std::size_t>(waves), {});
}

void retire_accesses() {
  if (!state.started.empty() &&
      state.started.size() != std::ranges::max(std::exchange(state.started_by_lane, {}))) {
    violation("the lanes of a load to LDS disagree on its base, which is one register for the wave");
  }
  // A load may land at any time from its start, so what it will overwrite is lost from now on.
  for (const load_in_flight& load : state.started) {
    load.for_each_lane([&](std::byte* to, const std::byte*) {
      poison(to, static_cast<std::size_t>(load.bytes));
      set_awaited(to, load.bytes, true);
    });
    loads_of_wave().push_back(load);
  }
  state.started.clear();

  for (const auto& [kind, offsets] : state.lds_offsets) count_lds_time(get<0>(kind), get<1>(kind), offsets);
  state.lds_offsets.clear();
  for (const auto& [reason, entries] : state.rare_paths)
    state.counters.rare_paths[reason] += std::ranges::max(entries);
  state.rare_paths.clear();
}

void enter_rare_path(int reason) {
  if (settings().counting) ++state.rare_paths[reason][lane()];
}

void* lds_base() { return state.lds.get(); }

void note_lds_access(const void* address, int bytes, lds_access kind) {
  const int offset = checked_lds_offset(address, bytes);
  if (is_awaited(offset, bytes)) violation("an LDS access meets a copy that no wait has covered");
  if (settings().counting) state.lds_offsets[{kind, bytes}][lane()].push_back(offset);
}

void note_global_read(const void* address, int bytes) {
  const auto size = static_cast<std::size_t>(bytes);
  if (reinterpret_cast<std::uintptr_t>(address) % size != 0) violation("a load is not aligned to its size");
  for (watched_range& range : state.watched) {
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(address) - range.begin;
    for (std::size_t i = first; i < range.read.size() && i < first + size; ++i) {
      ++state.counters.watched_bytes;
      if (!range.read[i]) ++state.counters.distinct_bytes;
      range.read[i] = true;
    }
  }
}

void load_to_lds(int wave_base, const void* from, int bytes) {
  const bool exists = bytes == 4 || (bytes == 16 && chip == target::gfx950);
  if (!exists) violation("a load to LDS moves 4 bytes a lane, or on gfx950 16");
  std::byte* base = state.lds.get() + wave_base;
  note_lds_access(base + (std::ptrdiff_t{lane()} * bytes), bytes, lds_access::write);

  // A lane that sat out some loads finds its own further on.
  const auto earlier = static_cast<std::ptrdiff_t>(state.started_by_lane[lane()]++);
  const std::uint64_t bit = std::uint64_t{1} << lane();
  auto load =
      std::find_if(state.started.begin() + earlier, state.started.end(), [&](const load_in_flight& other) {
        return other.wave_base == base && other.bytes == bytes && (other.active_lanes & bit) == 0;
      });
  if (load == state.started.end()) load = state.started.insert(load, {.wave_base = base, .bytes = bytes});
  load->active_lanes |= bit;
  note_global_read(from, bytes);
  std::memcpy(load->data[lane()].data(), from, static_cast<std::size_t>(bytes));
}

void wait_for_loads(int newest, site where) {
  converge("s_waitcnt");
  std::deque<load_in_flight>& loads = loads_of_wave();
  if (std::ssize(loads) <= newest) return;
  const std::string& dropped = settings().defects.dropped_wait;
  if (!dropped.empty() && dropped == name_of(where)) return;
  if (settings().counting) ++state.counters.waits[name_of(where)];
  for (; std::ssize(loads) > newest; loads.pop_front()) {
    const int bytes = loads.front().bytes;
    loads.front().for_each_lane([&](std::byte* to, const std::byte* from) {
      std::memcpy(to, from, static_cast<std::size_t>(bytes));
      set_awaited(to, bytes, false);
    });
  }
}

}  // namespace mla::sim
