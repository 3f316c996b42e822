// The vendor-neutral types of the host-side runtime calls.
#pragma once

#include "mla/core/platform.hpp"

namespace mla::detail::arch {

struct device_info {
  detail::target target = detail::target::none;
  int compute_units = 0;
  bool cus_outrun_memory = false;  // whether fewer CUs than all can use memory's whole bandwidth
};

struct launch_shape {
  int workgroups = 0;
  int threads = 0;  // equal to the kernel's launch bound; a kernel compiled for no target has a bound of 1
  int shared_bytes = 0;
  bool overlap = false;  // the kernel waits for the one before it, so it may start early
};

}  // namespace mla::detail::arch
