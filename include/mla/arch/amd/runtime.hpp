// The host-side names of arch/arch.hpp, on the HIP runtime.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>

#include "mla/arch/amd/instructions.hpp"
#include "mla/arch/launch.hpp"
#include "mla/core/status.hpp"

namespace mla::detail::arch {

using stream = hipStream_t;

inline constexpr status not_compiled_for_device{
    status_code::unsupported_device, "device",
    "needs a program compiled with --offload-arch=gfx942 (MI300) or --offload-arch=gfx950 (MI350)"};

inline status to_status(hipError_t error, const char* call) {
  if (error == hipSuccess) return {};
  static_cast<void>(hipGetLastError());  // reported here, so the caller's next check must not find it
  // Which of these means that there is no code for the device depends on the runtime's version and on the
  // call.
  if (error == hipErrorNoBinaryForGpu || error == hipErrorInvalidDeviceFunction ||
      error == hipErrorInvalidKernelFile || error == hipErrorInvalidImage) {
    return not_compiled_for_device;
  }
  if (error == hipErrorNoDevice || error == hipErrorInvalidDevice || error == hipErrorInsufficientDriver) {
    return {status_code::unsupported_device, "device", "no AMD GPU was found"};
  }
  return {status_code::runtime_error, call, hipGetErrorString(error)};
}

/// Describes the calling thread's current device.
inline status query_device(device_info& info) {
  int device = 0;
  int major = 0;
  int minor = 0;
  hipError_t error = hipGetDevice(&device);
  const auto query = [&](int& value, hipDeviceAttribute_t attribute) {
    if (error == hipSuccess) error = hipDeviceGetAttribute(&value, attribute, device);
  };
  query(major, hipDeviceAttributeComputeCapabilityMajor);
  query(minor, hipDeviceAttributeComputeCapabilityMinor);
  query(info.compute_units, hipDeviceAttributeMultiprocessorCount);
  if (error != hipSuccess) return to_status(error, "hipDeviceGetAttribute");
  if (major != 9 || (minor != 4 && minor != 5)) {
    return {status_code::unsupported_device, "device", "must be a gfx942 (MI300) or gfx950 (MI350) GPU"};
  }
  info.target = minor == 4 ? target::gfx942 : target::gfx950;
  return {};
}

template <class... Parameters>
status launch(void (*kernel)(Parameters...), launch_shape shape, stream queue, Parameters... arguments) {
  hipFuncAttributes compiled{};
  const hipError_t error = hipFuncGetAttributes(&compiled, kernel_handle(kernel));
  if (error != hipSuccess) return to_status(error, "hipFuncGetAttributes");
  if (compiled.maxThreadsPerBlock < shape.threads) return not_compiled_for_device;

  // Unlike a <<<>>> launch, this returns its own error and never one that the caller left behind.
  void* addresses[] = {static_cast<void*>(&arguments)...};
  return to_status(hipLaunchKernel(kernel_handle(kernel), dim3(static_cast<unsigned>(shape.workgroups)),
                                   dim3(static_cast<unsigned>(shape.threads)), addresses,
                                   static_cast<std::size_t>(shape.shared_bytes), queue),
                   "hipLaunchKernel");
}

/// Waits for the stream.
inline status copy_to_host(void* host, const void* device, std::size_t bytes, stream queue) {
  const hipError_t error = hipMemcpyAsync(host, device, bytes, hipMemcpyDeviceToHost, queue);
  return to_status(error == hipSuccess ? hipStreamSynchronize(queue) : error, "hipMemcpyAsync");
}

}  // namespace mla::detail::arch
