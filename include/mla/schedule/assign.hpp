// Gives a workgroup its part of the batch.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/schedule/call_copy.hpp"
#include "mla/schedule/partition.hpp"
#include "mla/schedule/quick.hpp"

namespace mla::detail {

template <class Config, int Threads>
struct schedule_storage {
  assignment assigned;
  union {
    typename quick_scan<Threads>::storage quick;
    partition_storage<Threads> general;
  };
  call_copy<Config> call;
};

/// For any batch.
template <class Config, int Threads, class Call>
MLA_OUT_OF_LINE void assign_generally(schedule_storage<Config, Threads>& shared, const Call& given) {
  const call_view<Config> call = given.view();
  assignment& result = shared.assigned;
  partition<Config, Threads>(shared.general, call).find_range(result);
  quick_scan<Threads>::sync();
  if (arch::wave_index() != 0) return;

  const schedule_plan& plan = call.plan();
  piece first;
  work_range rest = result.range;
  if (!piece_cursor(call.args(), plan, result.layout).next(rest, first)) first.rows = 0;
  rest.listed = after_listing(plan, first, rest.listed);
  arch::sync_wave();  // every lane has read them
  result.first = first;
  result.range = rest;
  result.first_is_last = rest.length <= 0 ? 1 : 0;
}

/// The first `Threads` threads call this. A barrier must follow. Without `TrimsHoles` the first piece may
/// keep the holes at its end, which spares a round trip to memory if the main loop looks for them itself.
template <bool HasSmallTile, bool TrimsHoles = true, int Threads, class Config>
MLA_DEVICE void assign(schedule_storage<Config, Threads>& shared, const call_view<Config>& call) {
  assignment& result = shared.assigned;
  const call_view<Config> start = call.at_start();
  if (arch::thread_index() == 0) result.has_blanks = 0;  // either scan has a barrier before it is set
  if (!may_be_quick<Threads>(start.args(), start.plan()) ||
      !assign_quickly<Threads, HasSmallTile>(shared.quick, start, result)) [[unlikely]] {
    shared.call.template take<Threads>(call, arch::thread_index());
    quick_scan<Threads>::sync();  // also for the scan's storage, which is used again
    assign_generally(shared, shared.call.in_place_of(call));
  } else if constexpr (TrimsHoles && decltype(reader_of(call.args()))::has_holes) {
    quick_scan<Threads>::sync();
    if (arch::wave_index() != 0) return;
    piece first = result.first;
    if (first.rows > 0) trim(call.args(), first);
    arch::sync_wave();             // every lane has read it
    result.first.end = first.end;  // copied back whole, it would go through AMD's scratch memory
  }
}

}  // namespace mla::detail
