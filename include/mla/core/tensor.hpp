// The view that q, the output and every plane of a cache are made of.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/core/platform.hpp"

namespace mla {

/// A tensor [outer, inner, width] whose rows are contiguous: [tokens, heads, width] for q and the output,
/// [pages, page_size, width] for a cache. Strides count elements of T.
template <class T>
struct tensor {
  T* data = nullptr;
  std::int64_t outer_stride = 0;
  std::int64_t inner_stride = 0;

  [[nodiscard]] MLA_HOST_DEVICE constexpr T* row(std::int64_t outer, std::int64_t inner) const {
    return data + (outer * outer_stride) + (inner * inner_stride);
  }

  template <class Const>
    requires std::is_same_v<Const, const T>
  MLA_HOST_DEVICE constexpr operator tensor<Const>() const {  // NOLINT(*-explicit-*): as T* to const T*
    return {data, outer_stride, inner_stride};
  }
};

/// A pointer to another library's type of the same bits, such as __nv_bfloat16, __half or at::BFloat16, or to
/// void, as a pointer to T. It keeps const, and refuses a type of another size.
template <class T, class From>
MLA_HOST_DEVICE auto* pointer_cast(From* pointer) {
  if constexpr (!std::is_void_v<From>) {
    static_assert(sizeof(From) == sizeof(T), "pointer_cast needs two types of the same size.");
  }
  return reinterpret_cast<std::conditional_t<std::is_const_v<From>, const T, T>*>(pointer);
}

}  // namespace mla
