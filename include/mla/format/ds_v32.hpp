// DeepSeek V3.2's 656-byte rows: 512 e4m3fn values, four fp32 scales (one per 128), then 64 bf16 rope values.
// The scales need not be powers of two, so a scaled value does not fit in bf16.
#pragma once

#include "mla/format/fp8.hpp"
#include "mla/format/half.hpp"

namespace mla {

struct ds_v32 {};

template <>
struct detail::format<ds_v32> {
  using latent_type = fp8_e4m3fn;
  using rope_type = bf16;
  using scale_type = float;
  static constexpr int scale_block = 128;
  static constexpr bool scaled_rope = false;
  static constexpr bool inline_scales = true;

  MLA_HOST_DEVICE static float block_scale(float largest) {
    return largest == infinity ? not_a_number : fp8_scale<fp8_e4m3fn>(largest);
  }
};

}  // namespace mla
