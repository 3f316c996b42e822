// The device functions of one workgroup. kernel/decode.hpp and kernel/reduce.hpp show how they compose.
//
// Every thread of a workgroup calls each of them, with the same arguments. Launch with the grid, threads and
// shared memory of the `decode_plan` that `make_plan` gives.
#pragma once

#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/block/early_start.hpp"
#include "mla/block/merge.hpp"
#include "mla/block/output.hpp"
#include "mla/block/plan.hpp"
#include "mla/block/schedule.hpp"
#include "mla/mainloop/select.hpp"

namespace mla {
namespace detail {

template <class Loop>
struct decode_storage {
  typename Loop::storage loop;
  static constexpr int threads = max(Loop::threads, arch::wave_size);
  std::conditional_t<arch::overlaps_launches, early_storage<threads>, schedule_storage<threads>> schedule;
};

template <int Threads>
struct reduce_storage {
  static constexpr int capacity = 8;
  schedule_storage<Threads> schedule;
  share rest;  // kept here to leave the registers to the merge
  piece pieces[capacity];

  /// Fills `pieces` with the next ones of `rest` that have several parts, and returns how many.
  template <class Config>
  MLA_DEVICE int list_cut_pieces(const decode_args<Config>& args, const schedule_plan& plan) {
    arch::sync_workgroup();
    piece_cursor cursor(args, plan, rest);
    int count = 0;
    MLA_NO_UNROLL
    for (piece current; count < capacity && cursor.next(current);) {
      if (current.parts == 1) continue;
      if (arch::thread_index() == 0) pieces[count] = current;
      ++count;
    }
    arch::sync_workgroup();
    if (arch::thread_index() == 0) rest = cursor.rest();
    return count;
  }
};

}  // namespace detail

namespace block {

/// Some query rows of one request against a range of its cache. Of its fields, `parts` is public: if it is 1,
/// the piece sees all of its request's tokens and its result is final.
using piece = detail::piece;

/// Four neighbouring columns of a final result.
struct result {
  int token;
  int head;
  int column;
  vec<float, 4> values;
  float lse;  ///< of the whole row, in the base that the arguments ask for
};

/// Writes a result to args.out and args.lse.
template <class Config>
MLA_DEVICE void store(const decode_args<Config>& args, const result& value) {
  detail::write_output(args, {value.token, value.head}, value.column, value.values, value.lse);
}

}  // namespace block

namespace detail {

/// Adapts a visitor of block::result to what the main loops and the merge hand out.
template <class Config, class Visit>
MLA_DEVICE auto finishing(const decode_args<Config>& args, const piece& piece, Visit& visit) {
  return [&](int row, float lse) {
    const query_row place = query_row_of(args, piece, row);
    const finished_row finished = finish_row(args, piece.request, place.head, lse);
    return [&visit, place, finished](int column, const vec<float, 4>& values) {
      visit(block::result{place.token, place.head, column, scaled(values, finished.factor), finished.lse});
    };
  };
}

}  // namespace detail

namespace block {

/// The first half of a call. `Rows` is for the library's own kernels; leave it automatic.
template <class Config, int Rows = automatic>
class decode {
  using loop = detail::select_mainloop<Config, detail::arch::compiled_target, Rows>;
  static constexpr bool compiled = detail::arch::compiled_target != target::none;

 public:
  /// The kernel's launch bounds. They set its registers; the threads to launch are the plan's.
  static constexpr int max_threads = detail::launch_bound_of<loop>();
  static constexpr int workgroups_per_cu = loop::workgroups_per_cu;

  /// Takes the launch's dynamic shared memory. Both arguments must outlive the object.
  MLA_DEVICE decode(const decode_args<Config>& args, const decode_plan& plan)
      : args_(args),
        plan_(plan.schedule),
        shared_(detail::arch::shared_memory<detail::decode_storage<loop>>()) {}

  /// Finds this workgroup's share of the batch. Call it once, before anything reads what an earlier kernel
  /// wrote: it is also where a kernel that was allowed to start early waits for the one before it.
  MLA_DEVICE void schedule() {
    if constexpr (compiled && detail::arch::overlaps_launches) {
      loop::prepare(shared_.loop);
      detail::find_share_early(shared_.schedule, args_, plan_);
    } else if constexpr (compiled) {
      share_ = detail::find_share(shared_.schedule, args_, plan_);
    }
  }

  /// Gives query tokens that belong to no request zeros and -inf.
  MLA_DEVICE void store_padding() const { detail::clear_padding<loop::threads>(args_); }

  /// Calls body(state, piece) for each piece of the share; call it once. `state` is opaque, and its type may
  /// differ between waves that have different jobs. Those run at their own pace, so `body` must be generic
  /// and must hold no workgroup barrier.
  template <class Body>
  MLA_DEVICE void for_each_piece(Body body) {
    if constexpr (detail::arch::overlaps_launches) {
      detail::stored_cursor<Config> cursor{args_, plan_, shared_.schedule.first, shared_.schedule.rest};
      loop::run(shared_.loop, cursor, body);
    } else {
      detail::piece_cursor cursor(args_, plan_, share_);
      loop::run(shared_.loop, cursor, body);
    }
  }

  /// Attends to the piece's tokens. Follow it with exactly one of the three functions below.
  template <class State>
  MLA_DEVICE void attend(State& state, const piece& current) const {
    loop::attend(state, args_, current);
  }

  /// For a piece with one part: calls visit(result), in some thread, for every four columns of every row.
  template <class State, class Visit>
  MLA_DEVICE void for_each_result(State& state, const piece& current, Visit visit) const {
    loop::for_each_output(state, args_, current, detail::finishing(args_, current, visit));
  }

  /// For a piece with one part.
  template <class State>
  MLA_DEVICE void store_result(State& state, const piece& current) const {
    for_each_result(state, current, [&](const result& value) { store(args_, value); });
  }

  /// For a piece with several parts: leaves it in the workspace for `reduce`.
  template <class State>
  MLA_DEVICE void store_partial(State& state, const piece& current) const {
    const detail::partial_buffer<Config> partials(args_, plan_);
    const int first = current.partial_row(current.part);
    loop::for_each_output(state, args_, current, [&](int row, float lse) {
      return [&, row, lse](int column, const vec<float, 4>& values) {
        partials.values(partials.place(first + row, column)) = values;
        if (column == 0) partials.lse(partials.place(first + row, 0)) = lse;
      };
    });
  }

 private:
  const decode_args<Config>& args_;
  const detail::schedule_plan& plan_;
  detail::decode_storage<loop>& shared_;
  detail::share share_;  // unless it is in shared memory
};

/// The second half of a call, in a later kernel with the same arguments and plan. Launch plan.workgroups
/// workgroups with this class's `threads` and `shared_bytes`.
template <class Config>
class reduce {
 public:
  static constexpr int threads = 256;
  static constexpr int workgroups_per_cu = detail::arch::overlaps_launches ? 4 : 2;
  static constexpr int shared_bytes = sizeof(detail::reduce_storage<threads>);

  MLA_DEVICE reduce(const decode_args<Config>& args, const decode_plan& plan)
      : args_(args), plan_(plan.schedule) {}

  /// Merges this workgroup's share of the requests that were cut, and calls visit(result), in some thread,
  /// for every four columns of it. Call it once.
  template <class Visit>
  MLA_DEVICE void for_each_result(Visit visit) const {
    // Where this kernel starts early, it does so after the decode kernel's own wait: the lengths are final.
    detail::arch::allow_next_kernel();
    auto& shared = detail::arch::shared_memory<detail::reduce_storage<threads>>();

    const detail::share found = detail::find_share(shared.schedule, args_, plan_);
    if (detail::arch::thread_index() == 0) shared.rest = found;
    const detail::partial_buffer<Config> partials(args_, plan_);
    // The pieces are listed first, so that nothing but merging is left for when the decode kernel ends.
    MLA_NO_UNROLL
    for (int count = shared.capacity; count == shared.capacity;) {
      count = shared.list_cut_pieces(args_, plan_);
      MLA_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        detail::merge_slice<threads>(partials, shared.pieces[i],
                                     detail::finishing(args_, shared.pieces[i], visit));
      }
    }
    // The next kernel waits for this one alone, so this one must not end before the decode kernel.
    if (detail::arch::workgroup_index() == 0) detail::arch::wait_for_previous_kernel();
  }

 private:
  const decode_args<Config>& args_;
  const detail::schedule_plan& plan_;
};

}  // namespace block
}  // namespace mla
