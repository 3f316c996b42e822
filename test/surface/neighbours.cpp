// The vendor's headers and types beside ours. It needs no GPU: each call is refused before it would use one.
#if TEST_MAIN
#include <mla/mla.hpp>  // first in one translation unit, and last in the other
#endif

#ifdef __HIP__
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
using vendor_bf16 = hip_bfloat16;
using vendor_stream = hipStream_t;
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
using vendor_bf16 = __nv_bfloat16;
using vendor_stream = cudaStream_t;
#endif

#include <mla/mla.hpp>  // NOLINT(readability-duplicate-include)
#include <mla/reference.hpp>

namespace {

bool takes_the_vendors_types() {
  const vendor_stream queue = nullptr;  // NOLINT(misc-misplaced-const)
  alignas(16) __half halves[16] = {};
  mla::merge_args<mla::fp16> merged{.parts = 1, .tokens = 1, .heads = 1, .width = 8};
  merged.outs = {mla::pointer_cast<mla::fp16>(halves), 8, 8};
  merged.out = {mla::pointer_cast<mla::fp16>(halves + 8), 8, 8};

  const vendor_bf16 three(3.0F);
  mla::decode_args<> decoded;
  decoded.q = mla::packed_query<mla::default_config>(static_cast<const vendor_bf16*>(nullptr), 1);
  decoded.out = mla::packed_output<mla::default_config>(static_cast<vendor_bf16*>(nullptr), 1);

  return mla::merge(merged, queue).message() == "lses: must not be null" &&
         mla::cpu::decode(decoded).message() == "heads: must be from 1 to 256" &&
         mla::to_float(*mla::pointer_cast<mla::bf16>(&three)) == 3.0F;
}

}  // namespace

bool the_other_unit_does();

#if TEST_MAIN
int main() { return takes_the_vendors_types() && the_other_unit_does() ? 0 : 1; }
#else
bool the_other_unit_does() { return takes_the_vendors_types(); }
#endif
