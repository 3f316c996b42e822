// One call from Python: its arguments, its device and stream, its workspace and its errors.
//
// This is TVM FFI's stable C interface. Its C++ wrappers would add seconds to every first call.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>

#include "argument.hpp"
#include "mla/core/status.hpp"
#include "mla/mla.hpp"
#include "workspace.hpp"

namespace mla::python {

#if MLA_GPU
namespace backend = mla;
#else
namespace backend = mla::cpu;
#endif

#if MLA_HIP
inline constexpr DLDeviceType device_type = kDLROCM;
inline bool get_device(int& index) { return hipGetDevice(&index) == hipSuccess; }
inline bool set_device(int index) { return hipSetDevice(index) == hipSuccess; }
#elif MLA_CUDA
inline constexpr DLDeviceType device_type = kDLCUDA;
inline bool get_device(int& index) { return cudaGetDevice(&index) == cudaSuccess; }
inline bool set_device(int index) { return cudaSetDevice(index) == cudaSuccess; }
#else
inline constexpr DLDeviceType device_type = kDLCPU;
inline bool get_device(int& /*index*/) { return true; }
inline bool set_device(int /*index*/) { return true; }
#endif

inline void raise_unless_ok(status result) {
  if (result.ok()) return;
  const bool callers_fault =
      result.code == status_code::invalid_argument || result.code == status_code::invalid_table;
  if (std::string_view(result.argument) == "splits") result.argument = "num_splits";
  if (std::string_view(result.argument) == "pages.positions") result.argument = "pages.slots";
  if (std::string_view(result.argument) == "codes") result.argument = "out";
  throw error{callers_fault ? "ValueError" : "RuntimeError", result.message()};
}

/// Thrown to have Python convert the tables to int32 and call again.
struct int64_table {};

/// What Python passed, as far as the FFI tells.
inline const char* kind_of(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return "bool";
    case kTVMFFIInt:
      return "int";
    case kTVMFFIFloat:
      return "float";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr:
      return "str";
    case kTVMFFITensor:
      return "Tensor";
    case kTVMFFIArray:
      return "a list or tuple";
    default:
      return "another kind of object";
  }
}

/// Hands out the arguments in the order in which Python passes them. On the CPU, the number of threads comes
/// first. The first tensor's device is current from when it is read until the call ends.
class call {
 public:
  explicit call(std::span<const TVMFFIAny> values)
      : values_(values), threads_(MLA_GPU ? 0 : integer("threads")) {}
  call(const call&) = delete;
  call(call&&) = delete;
  call& operator=(const call&) = delete;
  call& operator=(call&&) = delete;

  ~call() {
    workspace_.release();
    if (previous_device_ != device_.device_id) set_device(previous_device_);
  }

  argument optional_tensor(const char* name) {
    const TVMFFIAny& value = next();
    if (value.type_index == kTVMFFINone) return {name, nullptr};
    if (value.type_index != kTVMFFITensor) refuse(name, "a tensor", value);
    const DLTensor* tensor = TVMFFITensorGetDLTensorPtr(value.v_obj);
    const argument result(name, tensor);
    if (first_tensor_ == nullptr) enter(name, tensor->device);
    if (tensor->device.device_type != device_.device_type || tensor->device.device_id != device_.device_id) {
      result.refuse("device " + describe(device_) + ", as " + first_tensor_ + " has",
                    describe(tensor->device));
    }
    return result;
  }

  argument tensor(const char* name) {
    const argument result = optional_tensor(name);
    if (!result) result.refuse("a tensor", "None", "TypeError");
    return result;
  }

  /// A tensor of indices, which kernels read as int32.
  argument table(const char* name) { return unless_int64(tensor(name)); }
  argument optional_table(const char* name) { return unless_int64(optional_tensor(name)); }

  int integer(const char* name) {
    const TVMFFIAny& value = next();
    if (!is_integer(value)) refuse(name, "an integer", value);
    // Every integer has a rule that the clamped value breaks too.
    return static_cast<int>(detail::clamp<std::int64_t>(value.v_int64, -detail::max_int, detail::max_int));
  }

  bool flag(const char* name) {
    const TVMFFIAny& value = next();
    if (!is_integer(value)) refuse(name, "True or False", value);
    return value.v_int64 != 0;
  }

  float real(const char* name) {
    const TVMFFIAny& value = next();
    if (is_integer(value)) return static_cast<float>(value.v_int64);
    if (value.type_index != kTVMFFIFloat) refuse(name, "a number", value);
    return static_cast<float>(value.v_float64);
  }

  /// The last argument of an entry point: torch's current stream, or the number of CPU threads.
  [[nodiscard]] auto executor() const {
#if MLA_GPU
    return static_cast<stream>(TVMFFIEnvGetStream(device_.device_type, device_.device_id));
#else
    return threads_;
#endif
  }

  template <class Args>
  void provide_workspace(Args& args) {
    raise_unless_ok(backend::workspace_size(args, args.workspace_bytes));
    if (args.workspace_bytes > 0) args.workspace = workspace_.allocate(args.workspace_bytes, device_);
  }

 private:
  static argument unless_int64(const argument& table) {
    if (table && table.holds<std::int64_t>()) throw int64_table{};
    return table;
  }

  static bool is_integer(const TVMFFIAny& value) {
    return value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool;
  }

  [[noreturn]] static void refuse(const char* name, const char* expected, const TVMFFIAny& value) {
    throw error{"TypeError", std::string(name) + ": expected " + expected + ", got " + kind_of(value)};
  }

  const TVMFFIAny& next() {
    if (position_ == values_.size()) throw error{"TypeError", "too few arguments"};
    return values_[position_++];
  }

  void enter(const char* name, DLDevice device) {
    int current = device.device_id;
    if (device.device_type != device_type || !get_device(current) ||
        (current != device.device_id && !set_device(device.device_id))) {
      throw error{"RuntimeError", std::string(name) + ": this build cannot use device " + describe(device)};
    }
    first_tensor_ = name;
    device_ = device;
    previous_device_ = current;
  }

  std::span<const TVMFFIAny> values_;
  std::size_t position_ = 0;
  [[maybe_unused]] int threads_;
  const char* first_tensor_ = nullptr;
  DLDevice device_{kDLCPU, 0};
  int previous_device_ = 0;
  workspace workspace_;
};

/// The body of a library's one exported function. It returns None to Python, or True for an `int64_table`.
inline int serve(void (*operation)(call&), const TVMFFIAny* values, std::int32_t count, TVMFFIAny& result) {
  try {
    call arguments({values, static_cast<std::size_t>(count)});
    operation(arguments);
    return 0;
  } catch (const int64_table&) {
    result.type_index = kTVMFFIBool;
    result.v_int64 = 1;
    return 0;
  } catch (const error& failure) {
    TVMFFIErrorSetRaisedFromCStr(failure.kind, failure.message.c_str());
  } catch (const std::exception& failure) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", failure.what());
  } catch (const error_already_set&) {
    return -1;
  }
  return -1;
}

}  // namespace mla::python
