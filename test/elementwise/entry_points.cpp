#include "elementwise/entry_points.hpp"

#if MLA_GPU
#include "mla/device/elementwise.hpp"
#else
#include "mla/cpu/elementwise.hpp"
#endif

namespace mla::test {
namespace {

#if MLA_GPU
namespace api = mla;
auto where(const backend::stream& queue) { return static_cast<detail::arch::stream>(queue.handle()); }
#else
namespace api = mla::cpu;
int where(const backend::stream& queue) { return queue.threads(); }
#endif

}  // namespace

template <class In, class Out>
status size_workspace(const quantize_args<In, Out>& args, std::size_t& bytes) {
  return api::workspace_size(args, bytes);
}

template <class In, class Out>
status enqueue(const quantize_args<In, Out>& args, const backend::stream& queue) {
  return api::quantize(args, where(queue));
}

template <class In, class Out>
status enqueue(const quantize_output_args<In, Out>& args, const backend::stream& queue) {
  return api::quantize_output(args, where(queue));
}

template <class Config, class Input>
status enqueue(const append_args<Config, Input>& args, const backend::stream& queue) {
  return api::append(args, where(queue));
}

template <class Config, class Output>
status enqueue(const gather_args<Config, Output>& args, const backend::stream& queue) {
  return api::gather(args, where(queue));
}

template <class T, class Out>
status enqueue(const merge_args<T, Out>& args, const backend::stream& queue) {
  return api::merge(args, where(queue));
}

template status size_workspace(const quantize_args<bf16, fp8_e4m3fn>&, std::size_t&);
template status size_workspace(const quantize_args<fp16, fp8_e4m3fnuz>&, std::size_t&);
template status size_workspace(const quantize_args<float, fp8_e4m3fn>&, std::size_t&);
template status size_workspace(const quantize_args<float, fp8_e4m3fnuz>&, std::size_t&);
template status enqueue(const quantize_args<bf16, fp8_e4m3fn>&, const backend::stream&);
template status enqueue(const quantize_args<fp16, fp8_e4m3fnuz>&, const backend::stream&);
template status enqueue(const quantize_args<float, fp8_e4m3fn>&, const backend::stream&);
template status enqueue(const quantize_args<float, fp8_e4m3fnuz>&, const backend::stream&);

template status enqueue(const quantize_output_args<bf16, fp8_e4m3fn>&, const backend::stream&);
template status enqueue(const quantize_output_args<float, fp8_e4m3fnuz>&, const backend::stream&);

template status enqueue(const append_args<row_config<bf16>, float>&, const backend::stream&);
template status enqueue(const append_args<row_config<fp16, 256, 64>, float>&, const backend::stream&);
template status enqueue(const append_args<row_config<fp8_e4m3fn, 512, 0>, fp16>&, const backend::stream&);
template status enqueue(const append_args<row_config<fp8_e4m3fnuz>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<mxfp4>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<mxfp4, 256, 32>, float>&, const backend::stream&);
template status enqueue(const append_args<row_config<ds_v32>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<int8>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<token_fp8>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<fp8_blocks<512, false>>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<fp8_blocks<96, true>>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<ds_v4, 512, 0>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<ds_v4_fnuz, 512, 0>, float>&, const backend::stream&);
template status enqueue(const append_args<row_config<ds_v41, 512, 0>, bf16>&, const backend::stream&);
template status enqueue(const append_args<row_config<ds_v41_fp4, 512, 0>, bf16>&, const backend::stream&);

template status enqueue(const gather_args<row_config<fp16, 256, 64>, fp16>&, const backend::stream&);
template status enqueue(const gather_args<row_config<mxfp4>, bf16>&, const backend::stream&);
template status enqueue(const gather_args<row_config<ds_v32>, float>&, const backend::stream&);
template status enqueue(const gather_args<row_config<ds_v4, 512, 0>, bf16>&, const backend::stream&);
template status enqueue(const gather_args<row_config<ds_v41_fp4, 512, 0>, float>&, const backend::stream&);

template status enqueue(const merge_args<float, bf16>&, const backend::stream&);
template status enqueue(const merge_args<bf16>&, const backend::stream&);
template status enqueue(const merge_args<fp16>&, const backend::stream&);
template status enqueue(const merge_args<float>&, const backend::stream&);

}  // namespace mla::test
