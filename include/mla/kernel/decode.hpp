// The decode kernel: every workgroup attends to its share of the batch.
#pragma once

#include "mla/block/block.hpp"

namespace mla::detail {

template <class Config, int Rows>
MLA_KERNEL((decode_block<Config, Rows, true>::max_threads),
           (decode_block<Config, Rows, true>::workgroups_per_cu)) void
decode_kernel(const decode_args<Config> args, const decode_plan plan) {
  decode_block<Config, Rows, true> workgroup(args, plan);
  workgroup.schedule();
  workgroup.store_padding();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    if (piece.is_whole()) {
      workgroup.store_result(state, piece);
    } else {
      workgroup.store_partial(state, piece);
    }
  });
}

}  // namespace mla::detail
