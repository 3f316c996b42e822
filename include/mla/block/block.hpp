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

/// A piece_cursor that holds nothing of the call between pieces.
template <class Call>
struct call_cursor {
  Call call;
  share rest;

  MLA_DEVICE bool next(piece& result) {
    piece_cursor cursor(call.args(), call.plan(), rest);
    const bool found = cursor.next(result);
    rest = cursor.rest();
    return found;
  }
};

template <int Threads>
struct reduce_storage {
  static constexpr int capacity = 8;
  schedule_storage<Threads> schedule;
  share rest;  // kept here to leave the registers to the merge
  piece pieces[capacity];

  /// Fills `pieces` with the next ones of `rest` that have several parts, and returns how many.
  template <class Call>
  MLA_DEVICE int list_cut_pieces(const Call& call) {
    arch::sync_workgroup();
    call_cursor<Call> cursor{call, rest};
    int count = 0;
    MLA_NO_UNROLL
    for (piece current; count < capacity && cursor.next(current);) {
      if (current.parts == 1) continue;
      if (arch::thread_index() == 0) pieces[count] = current;
      ++count;
    }
    arch::sync_workgroup();
    if (arch::thread_index() == 0) rest = cursor.rest;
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

/// The arguments and the plan. If they are the kernel's first two parameters, each stage of the work reads
/// what it needs of them anew: held throughout, they would not fit in an AMD wave's scalar registers.
template <class Config, bool AreParameters>
class decode_call {
 public:
  MLA_DEVICE decode_call(const decode_args<Config>& args, const decode_plan& plan)
      : args_(args), plan_(plan) {}

  [[nodiscard]] MLA_DEVICE const decode_args<Config>& args() const {
    return AreParameters ? arch::reread_parameter(args_, 0) : args_;
  }
  [[nodiscard]] MLA_DEVICE const schedule_plan& plan() const {
    static_assert(sizeof(decode_args<Config>) % alignof(decode_plan) == 0);
    return (AreParameters ? arch::reread_parameter(plan_, sizeof(decode_args<Config>)) : plan_).schedule;
  }

 private:
  const decode_args<Config>& args_;
  const decode_plan& plan_;
};

/// See block::decode.
template <class Config, int Rows, bool AreParameters>
class decode_block {
  using loop = select_mainloop<Config, arch::compiled_target, Rows>;
  static constexpr bool compiled = arch::compiled_target != target::none;

 public:
  /// The kernel's launch bounds. They set its registers; the threads to launch are the plan's.
  static constexpr int max_threads = launch_bound_of<loop>();
  static constexpr int workgroups_per_cu = loop::workgroups_per_cu;

  /// Takes the launch's dynamic shared memory. Both arguments must outlive the object.
  MLA_DEVICE decode_block(const decode_args<Config>& args, const decode_plan& plan)
      : call_(args, plan), shared_(arch::shared_memory<decode_storage<loop>>()) {}

  /// Finds this workgroup's share of the batch. Call it once, before anything reads what an earlier kernel
  /// wrote: it is also where a kernel that was allowed to start early waits for the one before it.
  MLA_DEVICE void schedule() {
    if constexpr (compiled && arch::overlaps_launches) {
      loop::prepare(shared_.loop);
      find_share_early(shared_.schedule, call_.args(), call_.plan());
    } else if constexpr (compiled) {
      share_ = find_share(shared_.schedule, call_.args(), call_.plan());
    }
  }

  /// Gives query tokens that belong to no request zeros and -inf.
  MLA_DEVICE void store_padding() const { clear_padding<loop::threads>(call_.args()); }

  /// Calls body(state, piece) for each piece of the share; call it once. `state` is opaque, and its type may
  /// differ between waves that have different jobs. Those run at their own pace, so `body` must be generic
  /// and must hold no workgroup barrier.
  template <class Body>
  MLA_DEVICE void for_each_piece(Body body) {
    if constexpr (arch::overlaps_launches) {
      stored_cursor<Config> cursor{call_.args(), call_.plan(), shared_.schedule.first, shared_.schedule.rest};
      loop::run(shared_.loop, cursor, body);
    } else {
      call_cursor<decltype(call_)> cursor{call_, share_};
      loop::run(shared_.loop, cursor, body);
    }
  }

  /// Attends to the piece's tokens. Follow it with exactly one of the three functions below.
  template <class State>
  MLA_DEVICE void attend(State& state, const piece& current) const {
    loop::attend(state, call_.args(), current);
  }

  /// For a piece with one part: calls visit(result), in some thread, for every four columns of every row.
  template <class State, class Visit>
  MLA_DEVICE void for_each_result(State& state, const piece& current, Visit visit) const {
    const decode_args<Config>& args = call_.args();
    loop::for_each_output(state, args, current, finishing(args, current, visit));
  }

  /// For a piece with one part.
  template <class State>
  MLA_DEVICE void store_result(State& state, const piece& current) const {
    const decode_args<Config>& args = call_.args();
    for_each_result(state, current, [&](const block::result& value) { block::store(args, value); });
  }

  /// For a piece with several parts: leaves it in the workspace for `reduce`.
  template <class State>
  MLA_DEVICE void store_partial(State& state, const piece& current) const {
    const partial_buffer<Config> partials(call_.args(), call_.plan());
    const int first = current.partial_row(current.part);
    loop::for_each_output(state, call_.args(), current, [&](int row, float lse) {
      return [&, row, lse](int column, const vec<float, 4>& values) {
        partials.values(partials.place(first + row, column)) = values;
        if (column == 0) partials.lse(partials.place(first + row, 0)) = lse;
      };
    });
  }

 private:
  decode_call<Config, AreParameters> call_;
  decode_storage<loop>& shared_;
  share share_;  // unless it is in shared memory
};

/// See block::reduce.
template <class Config, bool AreParameters>
class reduce_block {
 public:
  static constexpr int threads = 256;
  static constexpr int workgroups_per_cu = arch::overlaps_launches ? 4 : 2;
  static constexpr int shared_bytes = sizeof(reduce_storage<threads>);

  MLA_DEVICE reduce_block(const decode_args<Config>& args, const decode_plan& plan) : call_(args, plan) {}

  /// Merges this workgroup's share of the requests that were cut, and calls visit(result), in some thread,
  /// for every four columns of it. Call it once.
  template <class Visit>
  MLA_DEVICE void for_each_result(Visit visit) const {
    // Where this kernel starts early, it does so after the decode kernel's own wait: the lengths are final.
    arch::allow_next_kernel();
    auto& shared = arch::shared_memory<reduce_storage<threads>>();
    const share found = find_share(shared.schedule, call_.args(), call_.plan());
    if (arch::thread_index() == 0) shared.rest = found;

    // The pieces are listed first, so that nothing but merging is left for when the decode kernel ends.
    MLA_NO_UNROLL
    for (int count = shared.capacity; count == shared.capacity;) {
      count = shared.list_cut_pieces(call_);
      MLA_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const decode_args<Config>& args = call_.args();
        merge_slice<threads>(partial_buffer<Config>(args, call_.plan()), shared.pieces[i],
                             finishing(args, shared.pieces[i], visit));
      }
    }
    // The next kernel waits for this one alone, so this one must not end before the decode kernel.
    if (arch::workgroup_index() == 0) arch::wait_for_previous_kernel();
  }

  /// The same, writing the results to args.out and args.lse.
  MLA_DEVICE void store_results() const {
    for_each_result([&](const block::result& value) { block::store(call_.args(), value); });
  }

 private:
  decode_call<Config, AreParameters> call_;
};

}  // namespace detail

namespace block {

/// The first half of a call. The public members of detail::decode_block are its interface.
template <class Config>
using decode = detail::decode_block<Config, automatic, false>;

/// The second half, in a later kernel with the same arguments and plan. Launch plan.workgroups workgroups
/// with its `threads` and `shared_bytes`. The public members of detail::reduce_block are its interface.
template <class Config>
using reduce = detail::reduce_block<Config, false>;

}  // namespace block
}  // namespace mla
