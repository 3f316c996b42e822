// The elementwise kernels, with every cache format that append writes, and the
// indexer's, with each kind of key and number of heads.
#include "mla/device/elementwise.hpp"
#include "mla/device/select.hpp"

namespace mla {

template <class Cache>
struct config_with : default_config {
  using cache = Cache;
};

template <class Cache>
struct whole_rows : config_with<Cache> {
  static constexpr int rope = 0;
};

template <class Keys, int Heads>
struct indexer_with : default_select_config {
  using keys = Keys;
  static constexpr int heads = Heads;
};

template status quantize(const quantize_args<bf16, fp8_e4m3fn>&, detail::arch::stream);
template status quantize(const quantize_args<fp16, fp8_e4m3fnuz>&, detail::arch::stream);
template status append(const append_args<config_with<bf16>>&, detail::arch::stream);
template status append(const append_args<config_with<fp8_e4m3fn>>&, detail::arch::stream);
template status append(const append_args<config_with<fp8_e4m3fnuz>>&, detail::arch::stream);
template status append(const append_args<config_with<mxfp4>>&, detail::arch::stream);
template status append(const append_args<config_with<ds_v32>>&, detail::arch::stream);
template status append(const append_args<whole_rows<ds_v4>>&, detail::arch::stream);
template status append(const append_args<whole_rows<ds_v41>>&, detail::arch::stream);
template status append(const append_args<whole_rows<ds_v41_fp4>>&, detail::arch::stream);
template status gather(const gather_args<whole_rows<ds_v4>>&, detail::arch::stream);
template status gather(const gather_args<config_with<mxfp4>>&, detail::arch::stream);
template status select_tokens(const select_args<indexer_with<fp8_e4m3fn, 64>>&, detail::arch::stream);
template status select_tokens(const select_args<indexer_with<fp8_e4m3fnuz, 32>>&, detail::arch::stream);
template status select_tokens(const select_args<indexer_with<mxfp4, 16>>&, detail::arch::stream);
template status append(const append_keys_args<mxfp4>&, detail::arch::stream);
template status quantize_output(const quantize_output_args<bf16, fp8_e4m3fn>&, detail::arch::stream);
template status merge(const merge_args<bf16>&, detail::arch::stream);
template status merge(const merge_args<fp16>&, detail::arch::stream);

}  // namespace mla
