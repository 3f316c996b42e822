// The decode kernel: every workgroup attends to its share of the batch.
#pragma once

#include "mla/block/block.hpp"

namespace mla::detail {

template <class Config, int Rows>
MLA_KERNEL((block::decode<Config, Rows>::max_threads), (block::decode<Config, Rows>::workgroups_per_cu)) void
decode_kernel(const decode_args<Config> args, const decode_plan plan) {
  block::decode<Config, Rows> workgroup(args, plan);
  workgroup.schedule();
  workgroup.store_padding();
  workgroup.for_each_piece([&](auto& state, const block::piece& piece) {
    workgroup.attend(state, piece);
    if (piece.parts == 1) {
      workgroup.store_result(state, piece);
    } else {
      workgroup.store_partial(state, piece);
    }
  });
}

}  // namespace mla::detail
