// The part of the HIP runtime that the library and its tests use. Device memory is host memory, and work on a
// stream is done before the call returns, unless the stream is capturing a graph.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): HIP's names
enum hipError_t {
  hipSuccess,
  hipErrorInvalidValue,
  hipErrorOutOfMemory,
  hipErrorInvalidConfiguration,
  hipErrorInsufficientDriver,
  hipErrorInvalidDeviceFunction,
  hipErrorNoDevice,
  hipErrorInvalidDevice,
  hipErrorInvalidImage,
  hipErrorNoBinaryForGpu,
  hipErrorInvalidKernelFile,
  hipErrorStreamCaptureUnsupported,
};
enum hipDeviceAttribute_t {
  hipDeviceAttributeComputeCapabilityMajor,
  hipDeviceAttributeComputeCapabilityMinor,
  hipDeviceAttributeMultiprocessorCount,
};
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDefault };
enum hipStreamCaptureMode { hipStreamCaptureModeGlobal };

using hipStream_t = struct ihipStream_t*;
using hipGraph_t = struct ihipGraph*;
using hipGraphExec_t = hipGraph_t;
using hipGraphNode_t = struct hipGraphNode*;

struct dim3 {
  unsigned x;
  explicit dim3(unsigned count) : x(count) {}
};

struct hipFuncAttributes {
  int maxThreadsPerBlock;
};

hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);
hipError_t hipGetDevice(int* device);
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device);

hipError_t hipMalloc(void** pointer, std::size_t bytes);
hipError_t hipFree(void* pointer);
hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream);
hipError_t hipMemsetAsync(void* to, int value, std::size_t bytes, hipStream_t stream);

hipError_t hipStreamCreate(hipStream_t* stream);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph);

hipError_t hipGraphGetNodes(hipGraph_t graph, hipGraphNode_t* nodes, std::size_t* count);
hipError_t hipGraphInstantiate(hipGraphExec_t* ready, hipGraph_t graph, hipGraphNode_t* failed, char* log,
                               std::size_t log_bytes);
hipError_t hipGraphLaunch(hipGraphExec_t ready, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
hipError_t hipGraphExecDestroy(hipGraphExec_t ready);

hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* kernel);
hipError_t hipLaunchKernel(const void* kernel, dim3 workgroups, dim3 threads, void** arguments,
                           std::size_t lds_bytes, hipStream_t stream);
// NOLINTEND(readability-identifier-naming)

namespace mla::sim {

struct bound_kernel {
  std::function<void()> body;         ///< what each lane is to run
  std::vector<std::byte> parameters;  ///< as the GPU has them: in order, each at its own alignment
};

/// Copies a launch's arguments.
using kernel_binder = std::function<bound_kernel(void** arguments)>;

template <class T>
void append_parameter(std::vector<std::byte>& parameters, const T& value) {
  const std::size_t offset = (parameters.size() + alignof(T) - 1) / alignof(T) * alignof(T);
  parameters.resize(offset + sizeof(T));
  std::memcpy(parameters.data() + offset, static_cast<const void*>(&value), sizeof(T));
}

void register_kernel(const void* handle, kernel_binder bind);

/// Makes a host function known to hipLaunchKernel, as a HIP compiler does for each kernel.
template <class... Parameters>
const void* register_kernel(void (*kernel)(Parameters...)) {
  const void* handle = reinterpret_cast<const void*>(kernel);
  register_kernel(handle, [kernel](void** arguments) {
    const auto copies = [&]<std::size_t... I>(std::index_sequence<I...>) {
      return std::tuple<Parameters...>(*static_cast<const Parameters*>(arguments[I])...);
    }(std::index_sequence_for<Parameters...>{});
    bound_kernel bound{[kernel, copies] { std::apply(kernel, copies); }, {}};
    std::apply([&](const Parameters&... each) { (append_parameter(bound.parameters, each), ...); }, copies);
    return bound;
  });
  return handle;
}

}  // namespace mla::sim
