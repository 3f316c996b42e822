// The reduce kernel: merges the requests that the decode kernel cut.
#pragma once

#include "mla/block/block.hpp"

namespace mla::detail {

template <class Config>
MLA_KERNEL(block::reduce<Config>::max_threads, block::reduce<Config>::workgroups_per_cu) void reduce_kernel(
    const decode_args<Config> args, const decode_plan plan) {
  reduce_block<Config, true>(args, plan).store_results();
}

}  // namespace mla::detail
