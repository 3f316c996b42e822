// Hopper's warpgroup matrix product, D[64, N] += A[64, 16] B[16, N], on bf16 or fp16 with fp32 sums.
//
// Warp w holds rows 16w to 16w + 15 of A and D. For lane l, with g = l / 4 and t = l % 4:
//
//   D   value i is row g + 8 (i / 2 % 2), column 8 (i / 4) + 2t + i % 2
//   A   word i is row g + 8 (i % 2), columns 8 (i / 2) + 2t and the next
//
// Operands in shared memory are `swizzled` blocks. On e4m3fn the depth is 32, with four codes to a word of A;
// neither operand can be transposed, and the sums keep only 14 bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/sm90.hpp"
#include "mla/core/numbers.hpp"

namespace mla::detail::arch {

/// A thread's place in D. It holds an upper and a lower row, in a quarter of the columns: its own columns.
struct wgmma_layout {
  int lane = thread_index() % wave_size;
  int wave = thread_index() / wave_size % 4;

  /// With the lane read anew, so that what follows from it takes no registers until here.
  MLA_DEVICE static wgmma_layout fresh() { return {.lane = fresh_lane()}; }

  [[nodiscard]] MLA_DEVICE int row(int lower) const { return (16 * wave) + (8 * lower) + (lane / 4); }
  [[nodiscard]] MLA_DEVICE int own_column(int own) const {
    return (8 * (own / 2)) + (2 * (lane % 4)) + (own % 2);
  }
  [[nodiscard]] MLA_DEVICE int column(int index) const { return own_column(own_of(index)); }

  /// The value that is in an own column of the upper or lower row; and the inverses.
  MLA_DEVICE static constexpr int index(int own, int lower) {
    return (4 * (own / 2)) + (2 * lower) + (own % 2);
  }
  MLA_DEVICE static constexpr int own_of(int index) { return (2 * (index / 4)) + (index % 2); }
  MLA_DEVICE static constexpr int is_lower(int index) { return index / 2 % 2; }
};

/// A block has rows of 128 bytes and starts on a 1024-byte boundary. The eight 16-byte chunks of each row are
/// permuted, so that a column of chunks covers all banks.
inline constexpr int block_row_bytes = 128;
inline constexpr int chunk_bytes = 16;
inline constexpr int block_chunks = block_row_bytes / chunk_bytes;

MLA_DEVICE int swizzled(int row, int chunk) {
  return (row * block_row_bytes) + ((chunk ^ (row & 7)) * chunk_bytes);
}

/// The same, added to `block`, where a row has `Pitch` bytes: 32, 64 or 128. The eight rows that the hardware
/// reads together are permuted as one.
template <int Pitch>
MLA_DEVICE shared_address narrowly_swizzled(shared_address block, int row, int chunk) {
  const int line = row * Pitch / block_row_bytes;
  return (block + (row * Pitch) + (chunk * chunk_bytes)) ^ (line % (Pitch / chunk_bytes) * chunk_bytes);
}

/// block + swizzled(row, chunk), as the target of a copy. From a sum whose last term is uniform, ptxas 13.0
/// can make a copy that reads uniform registers which nothing wrote.
MLA_DEVICE shared_address swizzled_address(shared_address block, int row, int chunk) {
  return (block + (row * block_row_bytes) + (chunk * chunk_bytes)) ^ ((row & 7) * chunk_bytes);
}

/// An operand in shared memory. Plain, its rows are A's rows or B's columns, and it starts at a multiple of
/// 32 bytes into a block's first row. Transposed, its rows are the 16 steps of the sum.
template <bool Transposed = false, int Pitch = block_row_bytes>
struct shared_operand {
  std::uint32_t low;  // of the descriptor

  /// `block_stride` is the distance to the next 64 columns of a transposed operand that is wider than a
  /// block.
  MLA_DEVICE static shared_operand at(shared_address start, int block_stride = 1024) {
    return {(static_cast<std::uint32_t>(uniform(static_cast<int>(start))) >> 4) |
            static_cast<std::uint32_t>(block_stride >> 4) << 16};
  }

  MLA_DEVICE shared_operand operator+(int bytes) const {
    return {low + static_cast<std::uint32_t>(bytes >> 4)};
  }

  /// The high word has the kind of swizzle, and the distance from one group of eight rows to the next.
  [[nodiscard]] MLA_DEVICE std::uint64_t descriptor() const {
    constexpr std::uint64_t swizzle = Pitch == 128 ? 1 : Pitch == 64 ? 2 : 3;
    return swizzle << 62 | std::uint64_t{8 * Pitch >> 4} << 32 | low;
  }
};

using register_operand = vec<std::uint32_t, 4>;

/// Lets the products see what ordinary stores and copies put into shared memory.
MLA_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Comes between writing a product's registers and starting it.
MLA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a batch of products.
MLA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Pending` batches are still running.
template <int Pending>
MLA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of these sums across the fence or wait next to this call.
template <int Count>
MLA_DEVICE void pin(float (&sums)[Count]) {
  MLA_UNROLL
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

MLA_DEVICE void pin(register_operand& operand) {
  MLA_UNROLL
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

// An asm statement takes only literal text, so the shapes and types are spelled by macros.
// clang-format off
#define MLA_SUMS_8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                      "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define MLA_SUMS_32(i) MLA_SUMS_8(i), MLA_SUMS_8((i) + 8), MLA_SUMS_8((i) + 16), MLA_SUMS_8((i) + 24)
// `after_registers` and `after_shared` end the instruction, by where A is.
#define MLA_PRODUCT_OF(shape, sums, b_text, keep_text, a_registers, after_registers, a_shared, after_shared, ...) \
  if constexpr (std::is_same_v<A, register_operand>) {                                                          \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " keep_text ", 0;\n"                                   \
                 "wgmma.mma_async.sync.aligned." shape " {" sums "}, {" a_registers "}, " b_text                \
                 ", keep, 1, 1" after_registers ";\n}"                                                          \
                 : __VA_ARGS__                                                                                  \
                 : "l"(b.descriptor()), "r"(keep), "n"(int{TransposedB}), "r"(a[0]), "r"(a[1]), "r"(a[2]),      \
                   "r"(a[3]));                                                                                  \
  } else {                                                                                                      \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " keep_text ", 0;\n"                                   \
                 "wgmma.mma_async.sync.aligned." shape " {" sums "}, " a_shared ", " b_text                     \
                 ", keep, 1, 1" after_shared ";\n}"                                                             \
                 : __VA_ARGS__                                                                                  \
                 : "l"(b.descriptor()), "r"(keep), "n"(int{TransposedB}), "l"(a.descriptor()),                  \
                   "n"(int{std::is_same_v<A, shared_operand<true>>}));                                          \
  }
// The inputs follow the sums: B, keep, whether B is transposed, then A: four words, or its descriptor and
// whether it is transposed.
#define MLA_PRODUCT(n, sums, i0, i1, i2, i3, i4, i5, i6, ...)                                                   \
  if constexpr (std::is_same_v<T, bf16>) {                                                                      \
    MLA_PRODUCT_OF("m64n" #n "k16.f32.bf16.bf16", sums, i0, i1, i3 "," i4 "," i5 "," i6, "," i2,                \
                   i3, "," i4 "," i2, __VA_ARGS__)                                                              \
  } else if constexpr (std::is_same_v<T, fp16>) {                                                               \
    MLA_PRODUCT_OF("m64n" #n "k16.f32.f16.f16", sums, i0, i1, i3 "," i4 "," i5 "," i6, "," i2,                  \
                   i3, "," i4 "," i2, __VA_ARGS__)                                                              \
  } else {                                                                                                      \
    static_assert(std::is_same_v<T, fp8_e4m3fn> && !TransposedB && !std::is_same_v<A, shared_operand<true>>);   \
    MLA_PRODUCT_OF("m64n" #n "k32.f32.e4m3.e4m3", sums, i0, i1, i3 "," i4 "," i5 "," i6, "",                    \
                   i3, "", __VA_ARGS__)                                                                         \
  }

/// Starts d = a b, or d += a b if `accumulate`. N is twice the number of sums per thread.
template <class T, int Sums, class A, bool TransposedB, int Pitch>
MLA_DEVICE void wgmma(float (&d)[Sums], const A& a, shared_operand<TransposedB, Pitch> b, bool accumulate = true) {
  const int keep = accumulate ? 1 : 0;
  if constexpr (Sums == 8) {
    MLA_PRODUCT(16, "%0,%1,%2,%3,%4,%5,%6,%7", "%8", "%9", "%10", "%11", "%12", "%13", "%14", MLA_SUMS_8(0))
  } else if constexpr (Sums == 16) {
    MLA_PRODUCT(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15",
                "%16", "%17", "%18", "%19", "%20", "%21", "%22", MLA_SUMS_8(0), MLA_SUMS_8(8))
  } else if constexpr (Sums == 32) {
    MLA_PRODUCT(64, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,"
                "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31",
                "%32", "%33", "%34", "%35", "%36", "%37", "%38",
                MLA_SUMS_32(0))
  } else if constexpr (Sums == 64) {
    MLA_PRODUCT(128, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,"
                "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,"
                "%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,"
                "%60,%61,%62,%63",
                "%64", "%65", "%66", "%67", "%68", "%69", "%70",
                MLA_SUMS_32(0), MLA_SUMS_32(32))
  } else {
    static_assert(Sums == 128);  // ptxas wants a launch bound that gives at least 154 registers
    MLA_PRODUCT(256, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
                "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
                "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
                "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
                "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
                "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
                "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
                "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127",
                "%128", "%129", "%130", "%131", "%132", "%133", "%134",
                MLA_SUMS_32(0), MLA_SUMS_32(32), MLA_SUMS_32(64), MLA_SUMS_32(96))
  }
}

#undef MLA_PRODUCT
#undef MLA_PRODUCT_OF
#undef MLA_SUMS_32
#undef MLA_SUMS_8
// clang-format on

}  // namespace mla::detail::arch
