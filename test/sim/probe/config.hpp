// The config that the build names: MLA_PROBE_CONFIG holds the members that differ from the defaults.
#pragma once

#include <type_traits>

#include "mla/device/decode.hpp"

namespace mla::sim {

#ifdef __gfx950__
using own_fp8 = fp8_e4m3fn;
using other_fp8 = fp8_e4m3fnuz;
#else
using own_fp8 = fp8_e4m3fnuz;
using other_fp8 = fp8_e4m3fn;
#endif

struct probed_config : default_config {
#ifdef MLA_PROBE_CONFIG
  MLA_PROBE_CONFIG
#endif
};

}  // namespace mla::sim
