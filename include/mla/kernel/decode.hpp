// The decode kernel: every workgroup attends to its part of the batch.
#pragma once

#include "mla/block/decode.hpp"

namespace mla::detail {

/// A program may be compiled for several chips, each with its own tiles. A kernel has code only on its own.
template <class Config, target Target, int Rows>
using kernel_loop = select_mainloop<Config, Target == arch::compiled_target ? Target : target::none, Rows>;

template <class Config, target Target, int Rows>
MLA_KERNEL((kernel_loop<Config, Target, Rows>::threads),
           (kernel_loop<Config, Target, Rows>::workgroups_per_cu)) void
decode_kernel([[maybe_unused]] const block::parameters<Config, Rows> call) {
  if constexpr (Target == arch::compiled_target) {
    block::decode<Config, Rows> workgroup(call);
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
}

}  // namespace mla::detail
