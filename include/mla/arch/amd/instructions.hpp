// One thin wrapper per CDNA instruction: all of the library's amdgcn builtins and asm, and no index
// arithmetic. The wave simulator under test/ replaces this file and no other.
//
// Where a layout is given, lane l has c = l % 16 and g = l / 16.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

#if defined(__gfx942__)
inline constexpr target compiled_target = target::gfx942;
#elif defined(__gfx950__)
inline constexpr target compiled_target = target::gfx950;
#else
inline constexpr target compiled_target = target::none;
#endif

/// False at -O0 and with -fno-inline, where lambdas stay functions.
#ifdef __NO_INLINE__
inline constexpr bool inlining = false;
#else
inline constexpr bool inlining = true;
#endif

/// N registers of one lane.
template <int N>
using words = vec<std::uint32_t, N>;

template <class T, int N>
using native = T __attribute__((ext_vector_type(N)));

template <class T, int N, class From>
MLA_DEVICE native<T, N> as_native(const From& from) {
  return detail::bit_cast<native<T, N>>(from);
}

template <class T>
MLA_DEVICE auto* in_lds(const void* pointer) {
  return (__attribute__((address_space(3)))
          T*)pointer;  // NOLINT(*-cast*): no named cast changes address space
}

// ---- The launch

/// What the HIP runtime knows a kernel by.
template <class... Parameters>
const void* kernel_handle(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}

MLA_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
MLA_DEVICE int workgroup_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
MLA_DEVICE int workgroup_count() { return static_cast<int>(gridDim.x); }

/// The launch's dynamic LDS.
MLA_DEVICE void* lds_base() {
  extern __shared__ __attribute__((aligned(1024))) unsigned char mla_shared_memory[];
  return mla_shared_memory;
}

// ---- Order

/// Orders LDS reads and writes. Loads from global memory, to registers or to LDS, stay in flight.
MLA_DEVICE void sync_workgroup() { __syncthreads(); }

/// s_setprio: of the waves of a SIMD that are ready to issue, the one with the highest priority does.
template <int Priority>
MLA_DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(Priority);
}

/// Orders the LDS reads and writes of one wave's lanes.
MLA_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

/// The compiler cannot see through the address, so it loads from it where the result is used and not at the
/// start. That needs inlining: in any function but the kernel itself, the address is null.
template <class T>
MLA_DEVICE const T& reread_parameter(const T& value, std::size_t offset) {
  if constexpr (inlining) {
    using in_constant = __attribute__((address_space(4))) const unsigned char*;
    auto* parameters =
        (in_constant)__builtin_amdgcn_kernarg_segment_ptr();  // NOLINT(*-cast*): across address spaces
    asm volatile("" : "+s"(parameters));
    return *(const T*)(parameters + offset);  // NOLINT(*-cast*)
  } else {
    return value;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary
  }
}

/// Brings all of the kernel's first `Bytes` of parameters into the scalar cache in one round trip. Read as
/// they are needed, each of their lines would miss in turn.
template <std::size_t Bytes>
MLA_DEVICE void prefetch_parameters() {
  if constexpr (inlining) {
    using in_constant = __attribute__((address_space(4))) const std::uint32_t*;
    auto* parameters = (in_constant)__builtin_amdgcn_kernarg_segment_ptr();  // NOLINT(*-cast*): as above
    std::uint32_t first_words[(Bytes + 63) / 64];
    MLA_UNROLL
    for (std::size_t byte = 0; byte < Bytes; byte += 64) first_words[byte / 64] = parameters[byte / 4];
    __builtin_amdgcn_sched_barrier(0);
    MLA_UNROLL
    for (const std::uint32_t word : first_words) asm volatile("" ::"s"(word));
  }
}

/// No instruction: the compiler's scheduler moves nothing across this point.
MLA_DEVICE void hold_order() { __builtin_amdgcn_sched_barrier(0); }

/// No instruction: asks the compiler to order the code since the last hold_order() as `Count` times one
/// matrix instruction and then `Between` vector ones.
template <int Count, int Between>
MLA_DEVICE void interleave() {
  MLA_UNROLL
  for (int i = 0; i < Count; ++i) {
    __builtin_amdgcn_sched_group_barrier(0b1000, 1, 0);
    __builtin_amdgcn_sched_group_barrier(0b10, Between, 0);
  }
}

/// No instruction: `value` is computed, and any load behind it waited for, before this point.
template <class T>
MLA_DEVICE void settle(T& value) {
  asm volatile("" : "+v"(value));
}

/// No instruction: `value`, but the compiler cannot tell, so it neither merges nor reuses what it came from.
template <class T>
MLA_DEVICE T opaque(T value) {
  asm("" : "+v"(value));
  return value;
}

/// As settle(), into the half of the register file that only matrix and memory instructions can use.
MLA_DEVICE void settle_for_matrix(std::uint32_t& word) { asm volatile("" : "+a"(word)); }

/// No instruction: keeps a branch a branch, and marks it in the assembly as one that few steps take. `Reason`
/// is an enumerator that tells such branches apart.
template <auto Reason>
MLA_DEVICE void rare_path() {
  asm volatile("; rare path %0" ::"n"(static_cast<int>(Reason)));
}

/// No instruction: marks the barrier before it as the end of a step, by which a reader of the assembly can
/// line up the loops of waves with different jobs.
MLA_DEVICE void mark_step() { asm volatile("; end of a step"); }

/// No instruction: marks the next load as a piece's first from the cache, for the same reader.
MLA_DEVICE void mark_first_rows() {
  hold_order();
  asm volatile("; first rows");
  hold_order();
}

// ---- Lanes

/// x of the first active lane, in a scalar register.
MLA_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

MLA_DEVICE bool any(bool x) { return __builtin_amdgcn_ballot_w64(x) != 0; }

/// ds_bpermute_b32: x of lane `byte_address` / 4.
MLA_DEVICE std::uint32_t read_lane_at(int byte_address, std::uint32_t x) {
  return static_cast<std::uint32_t>(__builtin_amdgcn_ds_bpermute(byte_address, static_cast<int>(x)));
}

// ---- Memory. T has 1, 4, 8 or 16 bytes, and the address is a multiple of that.

template <int Bytes>
using memory_word = std::conditional_t<Bytes == 1, std::uint8_t, native<std::uint32_t, (Bytes + 3) / 4>>;

/// `NonTemporal` sets the nt bit, which lets the line leave the caches first.
template <class T, bool NonTemporal = false>
MLA_DEVICE T global_load(const void* pointer) {
  using global = const __attribute__((address_space(1))) memory_word<sizeof(T)>;
  auto* source = (global*)pointer;  // NOLINT(*-cast*): as in in_lds
  const memory_word<sizeof(T)> value = NonTemporal ? __builtin_nontemporal_load(source) : *source;
  return detail::bit_cast<T>(value);
}

template <class T>
MLA_DEVICE T lds_load(const void* pointer) {
  const memory_word<sizeof(T)> value = *in_lds<memory_word<sizeof(T)>>(pointer);
  return detail::bit_cast<T>(value);
}

template <class T>
MLA_DEVICE void lds_store(void* pointer, const T& value) {
  *in_lds<memory_word<sizeof(T)>>(pointer) = detail::bit_cast<memory_word<sizeof(T)>>(value);
}

/// ds_max_f32: an atomic maximum. Neither value may be NaN.
MLA_DEVICE void lds_max(float* pointer, float value) {
  __builtin_amdgcn_ds_fmaxf(in_lds<float>(pointer), value, 0, 0, false);
}

/// ds_add_u32: an atomic sum.
MLA_DEVICE void lds_add(int* pointer, int value) {
  __hip_atomic_fetch_add(in_lds<int>(pointer), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

/// The byte address within LDS.
MLA_DEVICE int lds_address(const void* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(in_lds<char>(pointer)));
}

/// global_load_lds: starts to copy 4 bytes, or on gfx950 16, from each lane's `source` + Offset to LDS
/// address `destination` + Offset + lane * Bytes. `destination` is the same in all lanes.
/// gfx950's ring needs 18 bits of that address. The text of the CDNA4 guide gives 18, and aiter's kernels use
/// them, although a figure in that guide gives 16.
///
/// This is asm because the compiler, if it knew of the copy, would wait for it before the next read of LDS.
template <int Bytes, int Offset, bool NonTemporal = false>
MLA_DEVICE void copy_to_lds(const void* source, int destination) {
  static_assert(((Bytes == 4 && !NonTemporal) || Bytes == 16) && Offset >= 0 && Offset < 4096);
  // A write of m0 needs one wait state before the load. Without inlining, the compiler cannot tell that
  // `destination` fits in it.
  if constexpr (Bytes == 4) {
    asm volatile("s_nop 0\n\tglobal_load_lds_dword %0, off offset:%2" ::"v"(source),
                 "{m0}"(inlining ? destination : __builtin_amdgcn_readfirstlane(destination)), "n"(Offset)
                 : "memory");
  } else if constexpr (NonTemporal) {
    asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %0, off offset:%2 nt" ::"v"(source),
                 "{m0}"(inlining ? destination : __builtin_amdgcn_readfirstlane(destination)), "n"(Offset)
                 : "memory");
  } else {
    asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %0, off offset:%2" ::"v"(source),
                 "{m0}"(inlining ? destination : __builtin_amdgcn_readfirstlane(destination)), "n"(Offset)
                 : "memory");
  }
}

/// Waits until all of this wave's copies to LDS but the last `Pending` have landed. It relies on loads
/// completing in order, as LLVM's memory model has it.
template <int Pending>
MLA_DEVICE void wait_for_copies() {
  static_assert(Pending >= 0 && Pending < 64);
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(Pending) : "memory");
}

// ---- Arithmetic and conversions. "fp8" is the chip's own: e4m3fnuz on gfx942 and e4m3fn on gfx950.

MLA_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
MLA_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
MLA_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

/// v_pk_mul_f32
MLA_DEVICE vec<float, 2> multiply_pair(vec<float, 2> pair, float factor) {
  return detail::bit_cast<vec<float, 2>>(as_native<float, 2>(pair) * factor);
}

/// v_perm_b32: each byte of `selector`, 0 to 7, picks a byte of `low` (0 to 3) or of `high`.
MLA_DEVICE std::uint32_t permute_bytes(std::uint32_t high, std::uint32_t low, std::uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

MLA_DEVICE vec<float, 2> fp16_to_floats(std::uint32_t word) {
  const auto halves = as_native<_Float16, 2>(word);
  return {static_cast<float>(halves[0]), static_cast<float>(halves[1])};
}

/// Rounds to nearest even.
MLA_DEVICE std::uint32_t floats_to_fp16(float low, float high) {
  return detail::bit_cast<std::uint32_t>(
      native<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

/// Rounds to nearest even: one instruction on gfx950, and a dozen on gfx942.
MLA_DEVICE std::uint32_t floats_to_bf16(float low, float high) {
#ifdef __gfx950__
  return detail::bit_cast<std::uint32_t>(
      __builtin_convertvector((native<float, 2>{low, high}), native<__bf16, 2>));
#else
  return from_float<bf16>(low).bits | std::uint32_t{from_float<bf16>(high).bits} << 16;
#endif
}

/// v_cvt_pkrtz_f16_f32: rounds toward zero, in one instruction.
MLA_DEVICE std::uint32_t truncate_to_fp16(float low, float high) {
  return detail::bit_cast<std::uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

/// v_cvt_pk_f32_fp8: the two fp8 in half `Half` of `word`.
template <int Half>
MLA_DEVICE vec<float, 2> fp8_to_floats(std::uint32_t word) {
  return detail::bit_cast<vec<float, 2>>(__builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(word), Half == 1));
}

/// v_cvt_pk_fp8_f32: `word` with two new fp8, rounded to nearest even, in half `Half`. It does not saturate.
template <int Half>
MLA_DEVICE std::uint32_t floats_to_fp8(float low, float high, std::uint32_t word) {
  return static_cast<std::uint32_t>(
      __builtin_amdgcn_cvt_pk_fp8_f32(low, high, static_cast<int>(word), Half == 1));
}

// ---- Matrix instructions: the result is sum + A B, for A of 16 x K and B of K x 16.
//
// A lane holds K / 4 values of row c of A, and the matching ones of column c of B. Its sum[r] is [4g + r][c].

template <half_float T>
MLA_DEVICE vec<float, 4> mfma_16x16x16(words<2> a, words<2> b, vec<float, 4> sum) {
  if constexpr (std::is_same_v<T, bf16>) {
    return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        as_native<short, 4>(a), as_native<short, 4>(b), as_native<float, 4>(sum), 0, 0, 0));
  } else {
    return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_f32_16x16x16f16(
        as_native<_Float16, 4>(a), as_native<_Float16, 4>(b), as_native<float, 4>(sum), 0, 0, 0));
  }
}

MLA_DEVICE vec<float, 4> mfma_16x16x32_fp8(words<2> a, words<2> b, vec<float, 4> sum) {
  return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(
      detail::bit_cast<std::int64_t>(a), detail::bit_cast<std::int64_t>(b), as_native<float, 4>(sum), 0, 0,
      0));
}

/// Call it between MFMAs of 16 clocks and longer ones that add to their results. The matrix unit hands a sum
/// straight on only to an instruction of the same length. Others need six wait states, which LLVM leaves out.
template <int N>
MLA_DEVICE void await_sums(vec<vec<float, 4>, N>& sums) {
  const auto pin = [&] {
    MLA_UNROLL
    for (vec<float, 4>& sum : sums.values) {
      auto registers = as_native<float, 4>(sum);
      settle(registers);
      sum = detail::bit_cast<vec<float, 4>>(registers);
    }
  };
  pin();
  asm volatile("s_nop 5");
  pin();
}

// ---- gfx950 alone. Other passes see only the declarations: compilers before ROCm 7 lack the builtins.

/// v_cvt_scalef32_pk_bf16_fp8 or its fp16 twin: the two fp8 in half `Half` of `word`, times 2^(e - 127) for
/// the exponent field e of `scale`.
template <half_float T, int Half>
MLA_DEVICE std::uint32_t fp8_to_halves(std::uint32_t word, float scale);

/// v_cvt_scalef32_pk_bf16_fp4: the two fp4 in byte `Byte` of `word`, low nibble first, scaled likewise.
template <int Byte>
MLA_DEVICE std::uint32_t fp4_to_bf16(std::uint32_t word, float scale);

/// v_cvt_scalef32_pk_f32_fp4: the same as floats.
template <int Byte>
MLA_DEVICE vec<float, 2> fp4_to_floats(std::uint32_t word, float scale);

/// ds_read_b64_tr_b16 or _b8. Each lane fetches 8 bytes. Those of 16 lanes, end to end, are rows of 16
/// values, and lane c gets column c.
template <int Bits>
MLA_DEVICE words<2> lds_load_transposed(const void* pointer);

template <half_float T>
MLA_DEVICE vec<float, 4> mfma_16x16x32(words<4> a, words<4> b, vec<float, 4> sum);

/// v_mfma_f32_16x16x128_f8f6f4 without block scales. T is fp8_e4m3fn.
template <fp8_float T>
MLA_DEVICE vec<float, 4> mfma_16x16x128(words<8> a, words<8> b, vec<float, 4> sum);

/// v_mfma_f32_32x32x64_f8f6f4, likewise. Lane l holds 32 values of row l % 32 of A and of that column of B,
/// and its sum[r] is [8 (r / 4) + 4 (l / 32) + r % 4][l % 32].
template <fp8_float T>
MLA_DEVICE vec<float, 16> mfma_32x32x64(words<8> a, words<8> b, vec<float, 16> sum);

#ifdef __gfx950__

template <half_float T, int Half>
MLA_DEVICE std::uint32_t fp8_to_halves(std::uint32_t word, float scale) {
  if constexpr (std::is_same_v<T, bf16>) {
    return detail::bit_cast<std::uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, scale, Half == 1));
  } else {
    return detail::bit_cast<std::uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, scale, Half == 1));
  }
}

template <int Byte>
MLA_DEVICE std::uint32_t fp4_to_bf16(std::uint32_t word, float scale) {
  return detail::bit_cast<std::uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, Byte));
}

template <int Byte>
MLA_DEVICE vec<float, 2> fp4_to_floats(std::uint32_t word, float scale) {
  return detail::bit_cast<vec<float, 2>>(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, scale, Byte));
}

template <int Bits>
MLA_DEVICE words<2> lds_load_transposed(const void* pointer) {
  if constexpr (Bits == 16) {
    return detail::bit_cast<words<2>>(
        __builtin_amdgcn_ds_read_tr16_b64_v4i16(in_lds<native<short, 4>>(pointer)));
  } else {
    return detail::bit_cast<words<2>>(
        __builtin_amdgcn_ds_read_tr8_b64_v2i32(in_lds<native<int, 2>>(pointer)));
  }
}

template <half_float T>
MLA_DEVICE vec<float, 4> mfma_16x16x32(words<4> a, words<4> b, vec<float, 4> sum) {
  if constexpr (std::is_same_v<T, bf16>) {
    return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_f32_16x16x32_bf16(
        as_native<__bf16, 8>(a), as_native<__bf16, 8>(b), as_native<float, 4>(sum), 0, 0, 0));
  } else {
    return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_f32_16x16x32_f16(
        as_native<_Float16, 8>(a), as_native<_Float16, 8>(b), as_native<float, 4>(sum), 0, 0, 0));
  }
}

template <fp8_float T>
MLA_DEVICE vec<float, 4> mfma_16x16x128(words<8> a, words<8> b, vec<float, 4> sum) {
  static_assert(std::is_same_v<T, fp8_e4m3fn>);
  // Literal zeros for both scales select the form without scales.
  return detail::bit_cast<vec<float, 4>>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      as_native<int, 8>(a), as_native<int, 8>(b), as_native<float, 4>(sum), 0, 0, 0, 0, 0, 0));
}

template <fp8_float T>
MLA_DEVICE vec<float, 16> mfma_32x32x64(words<8> a, words<8> b, vec<float, 16> sum) {
  static_assert(std::is_same_v<T, fp8_e4m3fn>);
  return detail::bit_cast<vec<float, 16>>(__builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(
      as_native<int, 8>(a), as_native<int, 8>(b), as_native<float, 16>(sum), 0, 0, 0, 0, 0, 0));
}

#endif

}  // namespace mla::detail::arch
