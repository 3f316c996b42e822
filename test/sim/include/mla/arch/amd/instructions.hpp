// Stands in for the library's file of the same name, with a model of each instruction, in the same order.
#pragma once

#include <hip/hip_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "mla/core/numbers.hpp"
#include "sim/lane.hpp"

namespace mla::sim {

template <class T>
inline constexpr number half_number = std::is_same_v<T, bf16> ? number::bf16 : number::fp16;

/// The transcendental unit takes subnormals for zero and makes none.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }

inline std::uint32_t encode_pair(number type, float low, float high) {
  return encode(type, low) | encode(type, high) << 16;
}

template <class Registers>
vec<float, 4> mfma(int k, number type, const Registers& a, const Registers& b, vec<float, 4> sum) {
  const float* product = multiply(k, type, gather("v_mfma", std::array{a, b}));
  return {sum[0] + product[0], sum[1] + product[1], sum[2] + product[2], sum[3] + product[3]};
}

}  // namespace mla::sim

namespace mla::detail::arch {

#ifdef __gfx950__
inline constexpr target compiled_target = target::gfx950;
#else
inline constexpr target compiled_target = target::gfx942;
#endif

template <int N>
using words = vec<std::uint32_t, N>;

// ---- The launch

template <class... Parameters>
const void* kernel_handle(void (*kernel)(Parameters...)) {
  return sim::register_kernel(kernel);
}

inline int thread_index() { return sim::here().thread; }
inline int workgroup_index() { return sim::here().workgroup; }
inline int workgroup_count() { return sim::here().workgroups; }
inline void* lds_base() { return sim::lds_base(); }

// ---- Order

inline void sync_workgroup(sim::site where = sim::site::current()) { sim::barrier(where); }
template <int Priority>
void set_priority() {}
inline void sync_wave() { sim::converge("sync_wave"); }
inline void hold_order() {}
template <int Count, int Between>
void interleave() {}
template <class T>
void settle(T& /*value*/) {}
template <class T>
T opaque(T value) {
  return value;
}
inline void settle_for_matrix(std::uint32_t& /*word*/) {}
inline void mark_step() {}
inline void mark_first_rows() {}
template <auto Reason>
void rare_path() {
  sim::enter_rare_path(static_cast<int>(Reason));
}

template <class T>
const T& reread_parameter(const T& /*value*/, std::size_t offset) {
  const std::span<const std::byte> parameters = sim::here().parameters;
  if (offset + sizeof(T) > parameters.size()) sim::violation("a read is outside the kernel's parameters");
  return *reinterpret_cast<const T*>(parameters.data() + offset);
}

template <std::size_t Bytes>
void prefetch_parameters() {}

// ---- Lanes

/// The hardware would take the first lane's value. The callers promise that it is every lane's.
inline int uniform(int x) {
  if (sim::gather("v_readfirstlane_b32", x)[0] != x)
    sim::violation("uniform() of a value that lanes differ in");
  return x;
}

inline bool any(bool x) {
  const bool* all = sim::gather("a ballot", x);
  return std::find(all, all + sim::lanes, true) != all + sim::lanes;
}

inline std::uint32_t read_lane_at(int byte_address, std::uint32_t x) {
  return sim::gather("ds_bpermute_b32", x)[byte_address >> 2 & 63];
}

// ---- Memory

template <class T, bool NonTemporal = false>
T global_load(const void* pointer) {
  sim::note_global_read(pointer, sizeof(T));
  T value;
  std::memcpy(&value, pointer, sizeof(T));
  return value;
}

template <class T>
T lds_load(const void* pointer) {
  sim::note_lds_access(pointer, sizeof(T), sim::lds_access::read);
  T value;
  std::memcpy(&value, pointer, sizeof(T));
  return value;
}

template <class T>
void lds_store(void* pointer, const T& value) {
  sim::note_lds_access(pointer, sizeof(T), sim::lds_access::write);
  std::memcpy(pointer, &value, sizeof(T));
}

inline void lds_max(float* pointer, float value) {
  sim::note_lds_access(pointer, sizeof(float), sim::lds_access::atomic);
  if (std::isnan(*pointer) || std::isnan(value)) sim::violation("lds_max of a NaN, or of poisoned LDS");
  *pointer = std::max(*pointer, value);
}

inline void lds_add(int* pointer, int value) {
  sim::note_lds_access(pointer, sizeof(int), sim::lds_access::atomic);
  *pointer += value;
}

inline int lds_address(const void* pointer) {
  return static_cast<int>(static_cast<const std::byte*>(pointer) - static_cast<const std::byte*>(lds_base()));
}

template <int Bytes, int Offset, bool NonTemporal = false>
void copy_to_lds(const void* source, int destination) {
  static_assert(Offset >= 0 && Offset < 4096, "The instruction's offset has 13 bits and a sign.");
  sim::load_to_lds(destination + Offset, static_cast<const std::byte*>(source) + Offset, Bytes);
}

template <int Pending>
void wait_for_copies(sim::site where = sim::site::current()) {
  static_assert(Pending >= 0 && Pending < 64, "vmcnt has six bits.");
  sim::wait_for_loads(Pending, where);
}

// ---- Arithmetic and conversions

inline float exp2(float x) { return sim::flushed(std::exp2(x)); }
inline float log2(float x) { return std::log2(sim::flushed(x)); }
inline float reciprocal(float x) { return sim::flushed(1.0F / sim::flushed(x)); }

/// Selectors 8 to 11 spread the sign of byte 1, 3, 5 or 7; 12 gives 0x00, and all above it 0xFF.
inline std::uint32_t permute_bytes(std::uint32_t high, std::uint32_t low, std::uint32_t selector) {
  const std::uint64_t source = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const std::uint32_t choice = selector >> shift & 0xFF;
    std::uint64_t byte = choice == 12 ? 0x00 : 0xFF;
    if (choice < 8) {
      byte = source >> (choice * 8) & 0xFF;
    } else if (choice < 12) {
      byte = (source >> (((choice - 8) * 16) + 15) & 1) * 0xFF;
    }
    result |= static_cast<std::uint32_t>(byte) << shift;
  }
  return result;
}

inline vec<float, 2> fp16_to_floats(std::uint32_t word) {
  return {sim::decode(sim::number::fp16, word & 0xFFFF), sim::decode(sim::number::fp16, word >> 16)};
}

inline std::uint32_t floats_to_fp16(float low, float high) {
  return sim::encode_pair(sim::number::fp16, low, high);
}

inline std::uint32_t floats_to_bf16(float low, float high) {
  return sim::encode_pair(sim::number::bf16, low, high);
}

inline std::uint32_t truncate_to_fp16(float low, float high) {
  const auto truncated = [](float x) {
    const std::uint32_t nearest = sim::encode(sim::number::fp16, x);
    return std::abs(sim::decode(sim::number::fp16, nearest)) > std::abs(x) ? nearest - 1 : nearest;
  };
  return truncated(low) | truncated(high) << 16;
}

template <int Half>
vec<float, 2> fp8_to_floats(std::uint32_t word) {
  const std::uint32_t pair = word >> (Half * 16);
  return {sim::decode(sim::number::e4m3, pair & 0xFF), sim::decode(sim::number::e4m3, pair >> 8 & 0xFF)};
}

template <int Half>
std::uint32_t floats_to_fp8(float low, float high, std::uint32_t word) {
  const std::uint32_t pair = sim::encode(sim::number::e4m3, low) | sim::encode(sim::number::e4m3, high) << 8;
  return Half == 0 ? (word & 0xFFFF0000) | pair : pair << 16 | (word & 0xFFFF);
}

// ---- Matrix instructions

template <half_float T>
vec<float, 4> mfma_16x16x16(words<2> a, words<2> b, vec<float, 4> sum) {
  return sim::mfma(16, sim::half_number<T>, a, b, sum);
}

inline vec<float, 4> mfma_16x16x32_fp8(words<2> a, words<2> b, vec<float, 4> sum) {
  return sim::mfma(32, sim::number::e4m3, a, b, sum);
}

template <int N>
void await_sums(vec<vec<float, 4>, N>& /*sums*/) {}

// ---- gfx950 alone. As with the real file, a use on gfx942 fails the HIP build.

inline vec<float, 2> multiply_pair(vec<float, 2> pair, float factor) {
  return {pair[0] * factor, pair[1] * factor};
}

/// A conversion reads its scale's exponent field as E8M0; the sign and mantissa take no part.
inline float conversion_factor(float scale) {
  const std::uint32_t exponent = detail::bit_cast<std::uint32_t>(scale) & 0x7F800000;
  const float factor = exponent == 0 ? 0x1p-127F : detail::bit_cast<float>(exponent);
  return std::isinf(factor) ? not_a_number : factor;
}

template <half_float T, int Half>
std::uint32_t fp8_to_halves(std::uint32_t word, float scale) {
  if (scale != 1.0F) {
    const vec<float, 2> pair = fp8_to_floats<Half>(word);
    const float factor = conversion_factor(scale);
    return (std::is_same_v<T, bf16> ? floats_to_bf16 : floats_to_fp16)(pair[0] * factor, pair[1] * factor);
  }
  const std::uint16_t* halves = sim::e4m3_as(sim::half_number<T>);
  const std::uint32_t pair = word >> (Half * 16);
  return halves[pair & 0xFF] | std::uint32_t{halves[pair >> 8 & 0xFF]} << 16;
}

template <int Byte>
vec<float, 2> fp4_to_floats(std::uint32_t word, float scale) {
  const float factor = conversion_factor(scale);
  const std::uint32_t pair = word >> (Byte * 8);
  return {sim::decode(sim::number::e2m1, pair & 15) * factor,
          sim::decode(sim::number::e2m1, pair >> 4 & 15) * factor};
}

template <int Byte>
std::uint32_t fp4_to_bf16(std::uint32_t word, float scale) {
  const vec<float, 2> pair = fp4_to_floats<Byte>(word, scale);
  return floats_to_bf16(pair[0], pair[1]);
}

/// The fetches of 16 lanes, end to end, are rows of 16 elements, and lane c of them gets column c.
template <int Bits>
words<2> lds_load_transposed(const void* pointer) {
  if (compiled_target != target::gfx950) sim::violation("only gfx950 has transposing LDS reads");
  constexpr int rows = 64 / Bits;
  using fetch = vec<std::conditional_t<Bits == 16, std::uint16_t, std::uint8_t>, rows>;
  const fetch* group = sim::gather("ds_read_b64_tr", lds_load<fetch>(pointer)) + (sim::lane() & ~15);
  fetch column;
  for (int row = 0; row < rows; ++row) {
    const int index = (row * 16) + (sim::lane() % 16);
    column[row] = group[index / rows][index % rows];
  }
  return detail::bit_cast<words<2>>(column);
}

template <half_float T>
vec<float, 4> mfma_16x16x32(words<4> a, words<4> b, vec<float, 4> sum) {
  return sim::mfma(32, sim::half_number<T>, a, b, sum);
}

template <fp8_float T>
vec<float, 4> mfma_16x16x128(words<8> a, words<8> b, vec<float, 4> sum) {
  static_assert(std::is_same_v<T, fp8_e4m3fn>);
  return sim::mfma(128, sim::number::e4m3, a, b, sum);
}

template <fp8_float T>
vec<float, 16> mfma_32x32x64(words<8> a, words<8> b, vec<float, 16> sum) {
  static_assert(std::is_same_v<T, fp8_e4m3fn>);
  sim::add_wide_product(sim::gather("v_mfma_32x32", std::array{a, b}), sum.values);
  return sum;
}

}  // namespace mla::detail::arch
