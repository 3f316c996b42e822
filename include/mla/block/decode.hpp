// The device functions of a call's first kernel. kernel/decode.hpp shows how they compose.
//
// Every thread of a workgroup calls each of them, with the same arguments.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/block/blank.hpp"
#include "mla/block/output.hpp"
#include "mla/block/parameters.hpp"
#include "mla/launch/policy.hpp"
#include "mla/mainloop/select.hpp"
#include "mla/schedule/assign.hpp"
#include "mla/schedule/pieces.hpp"
#include "mla/schedule/prefetch.hpp"

namespace mla {
namespace detail {

template <class Loops>
struct decode_storage {
  static constexpr int scan_threads = arch::quickest_scan_threads<max(Loops::main::threads, arch::wave_size)>;
  union {
    typename Loops::main::storage main;
    typename Loops::small::storage small;
  };
  schedule_storage<typename Loops::config, scan_threads> schedule;
  static_assert(sizeof(schedule) <= scheduler_shared_bytes);
};

/// What a body is given as its state: that of one role in one loop.
template <class Loop, class State>
struct loop_state {
  using loop = Loop;
  State& inner;
};

}  // namespace detail

namespace block {

template <class Config, int Rows = automatic>
class decode;

/// Some query rows of one request against a range of its cache.
class piece {
 public:
  /// Whether it sees all of its request's tokens, so that its result is final.
  [[nodiscard]] MLA_DEVICE bool is_whole() const { return inner_.parts == 1; }

 private:
  template <class, int>
  friend class decode;
  MLA_DEVICE explicit piece(const detail::piece& inner) : inner_(inner) {}

  const detail::piece& inner_;
};

/// The first half of a call. A tile has the rows that the config fixes for the target, or else `Rows`, or
/// else those that hold one query token.
template <class Config, int Rows>
class decode {
  using loops = detail::kernel_loops<Config, detail::arch::compiled_target, Rows>;
  using loop = typename loops::main;
  using storage = detail::decode_storage<loops>;
  static constexpr int waves = loop::threads / detail::arch::wave_size;
  static constexpr int scan_waves = storage::scan_threads / detail::arch::wave_size;
  static constexpr bool has_prefetch = waves > scan_waves&& loop::shape.rows <= detail::most_prefetching_rows;
  static constexpr bool compiled = detail::arch::compiled_target != detail::target::none;

  /// Hopper's consumers wait for their first tile, and have time for all that needs no main loop. On AMD
  /// every wave is on its way to the first load, so that work comes last.
  static constexpr bool has_idle_start = detail::arch::compiled_target == detail::target::sm_90a;

 public:
  /// The kernel's launch bounds. They set its registers; the threads to launch are the plan's.
  static constexpr int max_threads = loop::threads;
  static constexpr int workgroups_per_cu = loop::workgroups_per_cu;

  /// For a kernel that `mla::launch` starts. Takes the launch's dynamic shared memory.
  MLA_DEVICE explicit decode(const parameters<Config, Rows>& first) : call_(first) {}

  /// For a kernel that is launched by hand, with the grid, threads and shared memory of the plan. Both
  /// arguments must outlive the object. On AMD they stay in scalar registers, of which some then spill.
  MLA_DEVICE decode(const decode_args<Config>& args, const decode_plan& plan) : call_(args, plan) {}

  /// Ask for them where they are needed, so that they hold no registers in the main loop.
  [[nodiscard]] MLA_DEVICE const decode_args<Config>& args() const { return call_.args(); }

  /// Finds this workgroup's part of the batch. Call it once, before anything reads what an earlier kernel
  /// wrote: it is also where a kernel that was allowed to start early waits for the one before it.
  MLA_DEVICE void schedule() {
    if constexpr (compiled) {
      detail::chosen_launch::wait_for_previous();
      const bool prefetches =
          has_prefetch && wave_ >= scan_waves && wave_ < scan_waves + detail::prefetch_waves;
      detail::guessed_row<Config> guess;
      if (waves == scan_waves || wave_ < scan_waves)
        detail::assign<loops::has_small, has_idle_start>(shared_.schedule, call_);
      if (prefetches) guess.look_up(args(), call_.plan(), wave_ - scan_waves);
      if constexpr (loops::has_small) detail::arch::sync_workgroup();  // for is_small()
      if (wave_ == waves - 1) prepare_loop();
      detail::arch::sync_workgroup();
      detail::chosen_launch::allow_next();
      if (prefetches) guess.prefetch(args());
    }
  }

  /// Gives query tokens that belong to no request zeros and -inf: at once, or by the end of for_each_piece()
  /// if that is still to come.
  MLA_DEVICE void store_padding() const {
    if (has_idle_start || has_attended_) {
      clear_padding();
    } else {
      owes_padding_ = true;
    }
  }

  /// Calls body(state, piece) for each of the workgroup's pieces; call it once. `state` is opaque, and its
  /// type may differ between pieces, and between waves that have different roles. Those run at their own
  /// pace, so `body` must be generic and must hold no workgroup barrier.
  template <class Body>
  MLA_DEVICE void for_each_piece(Body body) {
    if constexpr (compiled) {
      if constexpr (has_idle_start) run_outside_loop(body);
      run_loop(body);
      if constexpr (!has_idle_start) {
        run_outside_loop(body);
        if (owes_padding_) clear_padding();
        has_attended_ = true;
      }
    }
  }

  /// Attends to the piece's tokens. Follow it with exactly one of the three functions below.
  template <class State>
  MLA_DEVICE void attend(State& state, const piece& current) const {
    State::loop::attend(state.inner, args(), current.inner_);
  }

  /// For a whole piece: calls visit(result), in some thread, for every four columns of every row.
  template <class State, class Visit>
  MLA_DEVICE void for_each_result(State& state, const piece& whole, Visit visit) const {
    const detail::piece& current = whole.inner_;
    const decode_args<Config>& given = args();
    State::loop::for_each_output(state.inner, given, current, [&](int row, float lse) {
      return detail::finishing(given, query_row_of(given, current, row), unless_corrupt(current, lse), visit);
    });
  }

  /// For a whole piece.
  template <class State>
  MLA_DEVICE void store_result(State& state, const piece& whole) const {
    const decode_args<Config>& given = args();
    for_each_result(state, whole, [&](const result& value) { block::store(given, value); });
  }

  /// For any other piece: leaves it in the workspace for `reduce`.
  template <class State>
  MLA_DEVICE void store_partial(State& state, const piece& cut) const {
    using workspace = detail::workspace<Config>;
    const detail::piece& current = cut.inner_;
    const workspace space(args(), call_.plan());
    const int first = current.partial_row(current.part);
    State::loop::for_each_output(state.inner, args(), current, [&](int row, float lse) {
      const auto own = static_cast<std::uint32_t>(first + row);
      return [&space, own, lse = unless_corrupt(current, lse),
              quads = space.quads(own * workspace::row_quads)](int column, const vec<float, 4>& values) {
        quads[static_cast<unsigned>(column) / 4] = values;
        if (column == 0) space.lse(own) = lse;
      };
    });
  }

 private:
  /// Only the loop that runs may be prepared. The two share their memory, and on Hopper, data in the
  /// place of an initialised barrier is at times corrupted when the kernel is preempted.
  MLA_DEVICE void prepare_loop() const {
    if (loops::has_small && is_small()) {
      loops::small::prepare(shared_.small, detail::arch::fresh_lane());
    } else {
      loop::prepare(shared_.main, detail::arch::fresh_lane());
    }
  }

  template <class Body>
  MLA_DEVICE void run_loop(Body& body) {
    if (detail::arch::uniform(assigned().first.rows) <= 0) return;
    const detail::piece_source<Config> pieces{call_, assigned(), shared_.schedule.call};
    if constexpr (loops::has_small) {
      if (is_small()) return loops::small::run(shared_.small, pieces, in_loop<typename loops::small>(body));
    }
    loop::run(shared_.main, pieces, in_loop<loop>(body));
  }

  /// Lists the first piece for the merge, and gives `body` the blank requests.
  template <class Body>
  MLA_DEVICE void run_outside_loop(Body& body) {
    using blanks = detail::blank_loop<Config>;
    if (!writes_blanks()) return;
    if (wave_ == 1) {
      detail::list_piece(args(), call_.plan(), assigned().first, assigned().first_is_last != 0,
                         {.slot = detail::arch::workgroup_index()});
    }
    if (detail::arch::uniform(assigned().has_blanks) != 0) [[unlikely]]
      blanks::run(args(), in_loop<blanks>(body));
  }

  MLA_DEVICE void clear_padding() const {
    if (writes_blanks() && args().qo_indptr != nullptr) [[unlikely]]
      detail::clear_padding(args());
  }

  [[nodiscard]] MLA_DEVICE detail::assignment& assigned() const { return shared_.schedule.assigned; }

  [[nodiscard]] MLA_DEVICE bool is_small() const {
    return detail::arch::uniform(assigned().layout.tile_rows) == detail::small_tile_rows;
  }

  [[nodiscard]] MLA_DEVICE bool writes_blanks() const {
    return wave_ < detail::blank_threads / detail::arch::wave_size;
  }

  MLA_DEVICE static float unless_corrupt(const detail::piece& current, float lse) {
    return current.request.tokens.corrupt != 0 ? detail::not_a_number : lse;
  }

  /// Adapts a body to what `Loop` calls.
  template <class Loop, class Body>
  MLA_DEVICE static auto in_loop(Body& body) {
    return [&body]<class State>(State& inner, const detail::piece& current) {
      detail::loop_state<Loop, State> state{inner};
      body(state, piece(current));
    };
  }

  detail::call_view<Config> call_;
  int wave_ = detail::arch::wave_index();
  storage& shared_ = detail::arch::shared_memory<storage>();
  // Constants, once everything is inlined.
  mutable bool owes_padding_ = false;
  bool has_attended_ = false;
};

}  // namespace block
}  // namespace mla
