// The host-side names of arch/arch.hpp, on the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "mla/arch/launch.hpp"
#include "mla/core/status.hpp"

namespace mla::detail::arch {

using stream = cudaStream_t;

inline constexpr status not_compiled_for_device{
    status_code::unsupported_device, "device",
    "needs a program compiled with -gencode=arch=compute_90a,code=sm_90a"};

inline status to_status(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return {};
  static_cast<void>(cudaGetLastError());  // reported here, so the caller's next check must not find it
  if (error == cudaErrorNoKernelImageForDevice) return not_compiled_for_device;
  const bool unsupported =
      error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary;
  if (unsupported) return {status_code::unsupported_device, "device", cudaGetErrorString(error)};
  return {status_code::runtime_error, call, cudaGetErrorString(error)};
}

/// Describes the calling thread's current device.
inline status query_device(device_info& info) {
  int device = 0;
  int major = 0;
  int bus_bits = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (error == cudaSuccess) {
    error = cudaDeviceGetAttribute(&info.compute_units, cudaDevAttrMultiProcessorCount, device);
  }
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, device);
  if (error != cudaSuccess) return to_status(error, "cudaDeviceGetAttribute");
  if (major != 9) return {status_code::unsupported_device, "device", "must be a Hopper GPU (H100 or H200)"};
  info.target = target::sm_90a;
  // An H100 SXM has 39 bits to a CU, and an H200 has 46, which are also quicker. Asking for the clock is
  // slow.
  info.cus_outrun_memory = bus_bits <= 40 * info.compute_units;
  return {};
}

template <class... Parameters>
status launch(void (*kernel)(Parameters...), launch_shape shape, stream queue,
              const Parameters&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.shared_bytes > 32 * 1024) {
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
    if (error != cudaSuccess) return to_status(error, "cudaFuncSetAttribute");
  } else if (shape.overlap) {
    // To run beside a large kernel, it must divide the SM's memory between L1 and shared memory in the same
    // way.
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (shape.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.workgroups));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes);
  config.stream = queue;
  config.attrs = attributes;
  config.numAttrs = count;
  const status launched = to_status(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
  if (launched.ok()) return launched;
  cudaFuncAttributes compiled{};
  const status described = to_status(cudaFuncGetAttributes(&compiled, kernel), "cudaFuncGetAttributes");
  return described.ok() && compiled.maxThreadsPerBlock < shape.threads ? not_compiled_for_device : launched;
}

/// Waits for the stream.
inline status copy_to_host(void* host, const void* device, std::size_t bytes, stream queue) {
  const cudaError_t error = cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue);
  return to_status(error == cudaSuccess ? cudaStreamSynchronize(queue) : error, "cudaMemcpyAsync");
}

}  // namespace mla::detail::arch
