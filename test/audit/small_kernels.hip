// The quantize, append and merge kernels, with every cache format that append writes.
#include "mla/device/elementwise.hpp"

namespace mla {

template <class Cache>
struct config_with : default_config {
  using cache = Cache;
};

template status quantize(const quantize_args<bf16, fp8_e4m3fn>&, detail::arch::stream);
template status quantize(const quantize_args<fp16, fp8_e4m3fnuz>&, detail::arch::stream);
template status append(const append_args<config_with<bf16>>&, detail::arch::stream);
template status append(const append_args<config_with<fp8_e4m3fn>>&, detail::arch::stream);
template status append(const append_args<config_with<fp8_e4m3fnuz>>&, detail::arch::stream);
template status append(const append_args<config_with<mxfp4>>&, detail::arch::stream);
template status append(const append_args<config_with<ds_v32>>&, detail::arch::stream);
template status merge(const merge_args<bf16>&, detail::arch::stream);
template status merge(const merge_args<fp16>&, detail::arch::stream);

}  // namespace mla
