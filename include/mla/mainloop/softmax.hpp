// What every GPU main loop needs between its two products.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/mask/mask.hpp"
#include "mla/softmax/fold.hpp"
#include "mla/softmax/logits.hpp"
#include "mla/softmax/online.hpp"

namespace mla::detail {

using softmax_row = online_softmax<arch::fast_math>;

}  // namespace mla::detail
