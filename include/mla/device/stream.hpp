// What the GPU's entry points enqueue their work on.
#pragma once

#include "mla/arch/arch.hpp"

namespace mla {

/// hipStream_t or cudaStream_t.
using stream = detail::arch::stream;

}  // namespace mla
