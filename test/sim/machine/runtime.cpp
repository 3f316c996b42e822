// The HIP runtime calls of hip/hip_runtime.h.
#include <hip/hip_runtime.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "sim/control.hpp"

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): HIP's names
struct ihipGraph {
  std::vector<std::function<void()>> nodes;
};

struct ihipStream_t {
  std::unique_ptr<ihipGraph> capture;
};
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

namespace {

constexpr int max_threads = 1024;
constexpr std::size_t allocation_alignment = 256;

std::mutex kernels_mutex;
std::map<const void*, mla::sim::kernel_binder> kernels;
thread_local hipError_t last_error = hipSuccess;

hipError_t fail(hipError_t error) { return last_error = error; }

bool is_capturing(hipStream_t stream) { return stream != nullptr && stream->capture != nullptr; }

hipError_t enqueue(hipStream_t stream, std::function<void()> work) {
  if (is_capturing(stream)) {
    stream->capture->nodes.push_back(std::move(work));
  } else {
    work();
  }
  return hipSuccess;
}

mla::sim::kernel_binder find_kernel(const void* handle) {
  const std::scoped_lock lock(kernels_mutex);
  const auto found = kernels.find(handle);
  return found == kernels.end() ? nullptr : found->second;
}

}  // namespace

void mla::sim::register_kernel(const void* handle, kernel_binder bind) {
  const std::scoped_lock lock(kernels_mutex);
  kernels[handle] = std::move(bind);
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorString(hipError_t error) {
  switch (error) {
    case hipSuccess:
      return "no error";
    case hipErrorOutOfMemory:
      return "out of memory";
    case hipErrorInvalidConfiguration:
      return "invalid configuration argument";
    case hipErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      return "invalid argument";
  }
}

hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (device != 0) return fail(hipErrorInvalidDevice);
  if (attribute == hipDeviceAttributeMultiprocessorCount) {
    *value = mla::sim::settings().compute_units;
  } else if (attribute == hipDeviceAttributeComputeCapabilityMajor) {
    *value = 9;
  } else {
    *value = mla::sim::chip == mla::sim::target::gfx942 ? 4 : 5;
  }
  return hipSuccess;
}

hipError_t hipMalloc(void** pointer, std::size_t bytes) {
  return posix_memalign(pointer, allocation_alignment, bytes) == 0 ? hipSuccess : fail(hipErrorOutOfMemory);
}

hipError_t hipFree(void* pointer) {
  std::free(pointer);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind /*kind*/,
                          hipStream_t stream) {
  return bytes == 0 ? hipSuccess : enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

hipError_t hipMemsetAsync(void* to, int value, std::size_t bytes, hipStream_t stream) {
  return bytes == 0 ? hipSuccess : enqueue(stream, [=] { std::memset(to, value, bytes); });
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  *stream = new ihipStream_t;
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return is_capturing(stream) ? fail(hipErrorStreamCaptureUnsupported) : hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  if (stream == nullptr || is_capturing(stream)) return fail(hipErrorStreamCaptureUnsupported);
  stream->capture = std::make_unique<ihipGraph>();
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  if (!is_capturing(stream)) return fail(hipErrorInvalidValue);
  *graph = stream->capture.release();
  return hipSuccess;
}

hipError_t hipGraphGetNodes(hipGraph_t graph, hipGraphNode_t* nodes, std::size_t* count) {
  if (nodes != nullptr) return fail(hipErrorInvalidValue);  // nodes can be counted, not inspected
  *count = graph->nodes.size();
  return hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t* ready, hipGraph_t graph, hipGraphNode_t* /*failed*/,
                               char* /*log*/, std::size_t /*log_bytes*/) {
  *ready = new ihipGraph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t ready, hipStream_t stream) {
  return enqueue(stream, [nodes = ready->nodes] {
    for (const auto& node : nodes) node();
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t ready) { return hipGraphDestroy(ready); }

hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* kernel) {
  if (!find_kernel(kernel)) return fail(hipErrorInvalidDeviceFunction);
  attributes->maxThreadsPerBlock = max_threads;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* kernel, dim3 workgroups, dim3 threads, void** arguments,
                           std::size_t lds_bytes, hipStream_t stream) {
  const mla::sim::kernel_binder bind = find_kernel(kernel);
  if (!bind) return fail(hipErrorInvalidDeviceFunction);
  if (workgroups.x == 0 || threads.x == 0 || threads.x > max_threads ||
      lds_bytes > mla::sim::lds_capacity()) {
    return fail(hipErrorInvalidConfiguration);
  }
  return enqueue(stream, [=, bound = bind(arguments)] {
    mla::sim::run({static_cast<int>(workgroups.x), static_cast<int>(threads.x), lds_bytes, bound.parameters},
                  bound.body);
  });
}
