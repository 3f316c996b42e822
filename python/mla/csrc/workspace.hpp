// A call's workspace. It comes from torch's allocator, which orders its reuse by stream and knows about
// graphs.
#pragma once

#include <dlfcn.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstddef>
#include <cstdint>

#include "argument.hpp"
#include "mla/core/platform.hpp"

namespace mla::python {

/// Thrown where the FFI already holds the error.
struct error_already_set {};

/// The GPU allocator in torch's stable C interface, which is quicker than making a tensor. It serves the
/// current device and stream. Both functions return 0 on success, and are null where torch lacks them.
struct raw_allocator {
  std::int32_t (*allocate)(std::uint64_t bytes, void** memory) = nullptr;
  std::int32_t (*release)(void* memory) = nullptr;
};

inline raw_allocator find_raw_allocator() {
  void* torch =
      MLA_GPU ? dlopen(MLA_HIP ? "libtorch_hip.so" : "libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (torch == nullptr) return {};
  void* allocate = dlsym(torch, "aoti_torch_cuda_caching_allocator_raw_alloc");
  void* release = dlsym(torch, "aoti_torch_cuda_caching_allocator_raw_delete");
  if (allocate == nullptr || release == nullptr) return {};
  return {reinterpret_cast<decltype(raw_allocator::allocate)>(allocate),
          reinterpret_cast<decltype(raw_allocator::release)>(release)};
}

/// Holds one allocation until `release`.
class workspace {
 public:
  /// `device` is current.
  void* allocate(std::size_t bytes, DLDevice device) {
    if (raw().allocate != nullptr && raw().allocate(bytes, &memory_) == 0) return memory_;
    // The raw interface keeps its errors to itself, so this also gives the reason for a failure.
    auto size = static_cast<std::int64_t>(bytes);
    DLTensor wanted{nullptr, device, 1, dtype_of<std::uint8_t>(), &size, nullptr, 0};
    if (TVMFFIEnvTensorAlloc(&wanted, &tensor_) != 0) throw error_already_set{};
    return argument("workspace", TVMFFITensorGetDLTensorPtr(tensor_)).data<void>();
  }

  void release() const {
    if (memory_ != nullptr) raw().release(memory_);
    if (tensor_ != nullptr) TVMFFIObjectDecRef(tensor_);
  }

 private:
  static const raw_allocator& raw() {
    static const raw_allocator found = find_raw_allocator();
    return found;
  }

  void* memory_ = nullptr;
  TVMFFIObjectHandle tensor_ = nullptr;
};

}  // namespace mla::python
