// Hopper's asynchronous copies, barriers and matrix moves. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/device.hpp"
#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

inline constexpr int warpgroup_size = 128;

using shared_address = std::uint32_t;

MLA_DEVICE shared_address address_of(const void* pointer) {
  return static_cast<shared_address>(__cvta_generic_to_shared(pointer));
}

/// `lane` counts within each group of `Lanes`.
template <int Lanes = wave_size>
MLA_DEVICE const unsigned char* from_lane(const unsigned char* x, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const unsigned char*>(
      __shfl_sync(~0U, reinterpret_cast<unsigned long long>(x), lane, Lanes));
}

/// x, which the compiler then holds in one register rather than working it out again from its parts.
MLA_DEVICE int opaque(int x) { return from_lane(x, fresh_lane()); }

MLA_DEVICE unsigned ballot(bool x) { return __ballot_sync(~0U, static_cast<int>(x)); }

/// A barrier of `Threads` threads. Ids go from 1 to 15; 0 is the whole workgroup's.
template <int Threads>
MLA_DEVICE void bar_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

/// A warpgroup hands registers to the others of its workgroup, or takes them.
template <int Registers>
MLA_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
MLA_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// How long L2 keeps what a copy reads. What is read once leaves first, and spares the tables and the
/// partials.
struct l2_policy {
  std::uint64_t bits;

  /// The descriptors that CUTLASS names EVICT_FIRST and EVICT_NORMAL. The PTX manual calls a descriptor
  /// opaque; the first of these is also what ptxas 13.0 makes of createpolicy.
  MLA_DEVICE explicit l2_policy(bool read_once)
      : bits(uniform(static_cast<int>(read_once)) != 0 ? 0x12F0000000000000 : 0x1000000000000000) {}
};

/// Starts a copy of 16 bytes, or of zeros if not `present`.
MLA_DEVICE void cp_async_16(shared_address to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

/// The same with a cache hint. `to` must be a swizzled_address() plus a constant.
MLA_DEVICE void cp_async_16(shared_address to, const void* from, bool present, l2_policy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0), "l"(policy.bits)
               : "memory");
}

/// Starts a copy of the first `bytes` of an aligned word. The rest become zeros.
MLA_DEVICE void cp_async_4(shared_address to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// For an address that came from another lane, of which the compiler no longer knows the kind of memory.
MLA_DEVICE std::uint32_t global_word(const std::uint32_t* address) {
  std::uint32_t word = 0;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

/// Closes a batch of copies.
MLA_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's batches are in flight.
template <int Pending>
MLA_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// A barrier in shared memory. A phase ends when the count given to init() has arrived.
struct mbarrier {
  std::uint64_t state;

  /// Let one lane do them all: lanes with different barriers take turns, in a slow loop.
  MLA_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(count) : "memory");
  }

  MLA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }

  /// As `count` arrivals.
  MLA_DEVICE void arrive(int count) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(count) : "memory");
  }

  /// Arrives when the copies that this thread has started have landed.
  MLA_DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_of(this)) : "memory");
  }

  MLA_DEVICE void arrive_and_wait() {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        ".reg .b64 phase;\n"
        "mbarrier.arrive.shared.b64 phase, [%0];\n"
        "again: mbarrier.try_wait.shared.b64 done, [%0], phase;\n"
        "@!done bra again;\n"
        "}" ::"r"(address_of(this))
        : "memory");
  }

  /// Waits for the end of a phase with this parity. A new barrier counts as having ended an odd one.
  MLA_DEVICE void wait(int parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(address_of(this)),
        "r"(parity)
        : "memory");
  }
};

/// Four 8x8 matrices of 16-bit units. Lane l gives the address of row l % 8 of matrix l / 8, and word m of
/// lane l gets units 2 (l % 4) and the next of row l / 4 of matrix m.
MLA_DEVICE vec<std::uint32_t, 4> ldmatrix(shared_address row) {
  vec<std::uint32_t, 4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
  return m;
}

/// The same with each matrix transposed: a lane gets unit l / 4 of rows 2 (l % 4) and the next.
MLA_DEVICE vec<std::uint32_t, 4> ldmatrix_trans(shared_address row) {
  vec<std::uint32_t, 4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
  return m;
}

/// The inverse of ldmatrix.
MLA_DEVICE void stmatrix(shared_address row, const vec<std::uint32_t, 4>& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

/// The inverse of ldmatrix_trans.
MLA_DEVICE void stmatrix_trans(shared_address row, const vec<std::uint32_t, 4>& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

/// to_float on the conversion units, where they know the type.
template <class T>
MLA_DEVICE float widen(T x) {
  if constexpr (std::is_same_v<T, fp16>) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
  } else {
    return to_float(x);
  }
}

/// Bytes `low` and `high` of `word`, each sign-extended to fill a 16-bit half.
MLA_DEVICE std::uint32_t extend_bytes(std::uint32_t word, int low, int high) {
  std::uint32_t halves = 0;
  asm("prmt.b32 %0, %1, %1, %2;" : "=r"(halves) : "r"(word), "r"(0x8080 | (low * 0x11) | (high * 0x1100)));
  return halves;
}

/// Byte `i` of `low` and of `high`, each sign-extended to fill a 16-bit half.
MLA_DEVICE std::uint32_t extend_byte_of_each(std::uint32_t low, std::uint32_t high, int i) {
  std::uint32_t halves = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(halves) : "r"(low), "r"(high), "r"(0xC480 + (i * 0x1111)));
  return halves;
}

/// A word whose low half is half `a_half` of `a`, and whose high half is half `b_half` of `b`.
MLA_DEVICE std::uint32_t select_halves(std::uint32_t a, int a_half, std::uint32_t b, int b_half) {
  return __byte_perm(a, b, (a_half == 0 ? 0x10 : 0x32) | (b_half == 0 ? 0x5400 : 0x7600));
}

/// Of a pair of bf16.
MLA_DEVICE std::uint32_t abs_bf16(std::uint32_t pair) {
  asm("abs.bf16x2 %0, %0;" : "+r"(pair));
  return pair;
}

/// The larger magnitudes of two pairs of bf16, with arbitrary signs. A NaN is passed over.
MLA_DEVICE std::uint32_t larger_bf16(std::uint32_t a, std::uint32_t b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

/// Multiplies two pairs of bf16, keeping subnormals.
MLA_DEVICE std::uint32_t multiply_bf16(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product;
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

}  // namespace mla::detail::arch
