// The kernels of the CPU's main loop, above all a matrix product and a softmax, for vectors of any width.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "mla/core/numbers.hpp"
#include "mla/cpu/instructions.hpp"

namespace mla::detail::host {

/// Query rows that share one read of the cache. They lie across the SIMD lanes, as on the GPUs.
inline constexpr int tile_rows = 16;

/// One word for each query row.
template <class Word>
struct alignas(64) lanes_of : std::array<Word, tile_rows> {};
using lanes = lanes_of<float>;

/// Two bf16 that are neighbours along a product's depth, the first in the low half.
using bf16_pair = std::uint32_t;

template <class Simd>
inline constexpr std::size_t simd_width = sizeof(typename Simd::floats) / sizeof(float);

/// Vectors go by reference, since their calling convention depends on the instruction set.
template <class To, class From>
[[gnu::always_inline]] inline void copy_vector(To& to, const From& from) {
  std::memcpy(&to, &from, sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From));
}

/// c[i] = keep * c[i] + the sum over j < depth of a[i * RowStride + j * DepthStride] * b[j], for i below
/// `rows`, which is a multiple of 16. The sum is complete before it joins c, which keeps the rounding error
/// of a long product small. Words are floats, or for simd512 also bf16 pairs.
template <std::size_t RowStride, std::size_t DepthStride>
struct product {
  template <class Simd, class Word>
  [[gnu::always_inline]] static void run(lanes* c, const lanes* keep, const Word* a, const lanes_of<Word>* b,
                                         std::size_t rows, std::size_t depth) {
    constexpr std::size_t at_once = Simd::sums * simd_width<Simd> / tile_rows;
    for (std::size_t i = 0; i < rows; i += at_once) {
      block<Simd>(c + i, *keep, a + (i * RowStride), b, depth, std::make_index_sequence<Simd::sums>{});
    }
  }

 private:
  /// Sum number K covers vector K % vectors of row K / vectors.
  template <class Simd, class Word, std::size_t... K>
  [[gnu::always_inline]] static void block(lanes* c, const lanes& keep, const Word* a,
                                           const lanes_of<Word>* b, std::size_t depth,
                                           std::index_sequence<K...> /*sums*/) {
    constexpr std::size_t width = simd_width<Simd>;
    constexpr std::size_t vectors = tile_rows / width;
    typename Simd::floats sums[Simd::sums] = {};
    for (const lanes_of<Word>* end = b + depth; b < end; ++b, a += DepthStride) {
      (add(sums[K], a[K / vectors * RowStride], b->data()[K % vectors * width]), ...);
    }
    (join(c[K / vectors].data()[K % vectors * width], keep.data()[K % vectors * width], sums[K]), ...);
  }

  template <class Floats, class Word>
  [[gnu::always_inline]] static void add(Floats& sum, const Word& factor, const Word& first) {
    Floats values;
    copy_vector(values, first);
    if constexpr (std::is_same_v<Word, bf16_pair>) {
      add_pair_products(sum, factor, values);
    } else {
      sum += factor * values;
    }
  }

  template <class Floats>
  [[gnu::always_inline]] static void join(float& first, const float& first_keep, Floats& sum) {
    Floats old;
    Floats keep;
    copy_vector(old, first);
    copy_vector(keep, first_keep);
    sum += keep * old;
    copy_vector(first, sum);
  }
};

/// The `keep` of a product that only adds.
inline constexpr lanes keep_all{{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}};

/// to[i] = from[i] * factor, rounded to T. They may be the same array.
template <class T, std::size_t Count>
struct scale_values {
  template <class Simd, class Factor>
  [[gnu::always_inline]] static void run(const float* from, Factor factor, T* to) {
    for (std::size_t i = 0; i < Count; ++i) to[i] = from_float<T>(static_cast<float>(from[i] * factor));
  }
};

/// sums[i] += weight * values[i]
template <std::size_t Count>
struct add_weighted {
  template <class Simd>
  [[gnu::always_inline]] static void run(float* __restrict sums, float weight,
                                         const float* __restrict values) {
    for (std::size_t i = 0; i < Count; ++i) sums[i] += weight * values[i];
  }
};

/// Turns scores into logits in base 2.
template <bool Capped>
struct scale_logits {
  template <class Simd>
  [[gnu::always_inline]] static void run(lanes* logits, std::size_t tokens, float factor,
                                         [[maybe_unused]] float cap) {
    for (std::size_t t = 0; t < tokens; ++t) {
      for (float& logit : logits[t]) {
        logit *= factor;
        if constexpr (Capped) logit = cap * std::tanh(logit / cap);
        logit *= log2_e;
      }
    }
  }
};

/// A running softmax for each query row, in base 2.
struct softmax_rows {
  lanes largest;  // of all logits so far; finite
  lanes keep;     // takes what was summed before the last step to the new `largest`
  lanes sum;      // of the last step's weights

  /// One step: turns the logits of `tokens` tokens into weights.
  template <class Simd>
  [[gnu::always_inline]] static void run(softmax_rows* rows, lanes* logits, std::size_t tokens) {
    using floats = Simd::floats;
    for (std::size_t lane = 0; lane < tile_rows; lane += simd_width<Simd>) {
      floats before;
      floats x;
      copy_vector(before, rows->largest[lane]);
      floats largest = before;
      for (std::size_t t = 0; t < tokens; ++t) {
        copy_vector(x, logits[t][lane]);
        largest = x > largest ? x : largest;
      }
      floats sum{};
      for (std::size_t t = 0; t < tokens; ++t) {
        copy_vector(x, logits[t][lane]);
        x -= largest;
        raise<Simd>(x);
        sum += x;
        copy_vector(logits[t][lane], x);
      }
      before -= largest;
      raise<Simd>(before);
      copy_vector(rows->keep[lane], before);
      copy_vector(rows->largest[lane], largest);
      copy_vector(rows->sum[lane], sum);
    }
  }

 private:
  /// x = 2^x for x <= 0, to 2e-7 and exactly for a whole x. It keeps a NaN.
  template <class Simd>
  [[gnu::always_inline]] static void raise(Simd::floats& x) {
    using floats = Simd::floats;
    constexpr int bias =
        24;  // until the last step, so that results down to the least subnormal have an exponent
    const floats lowest = floats{} - (127.0F + bias);
    x = lowest > x ? lowest : x;
    // Floats of this size are one apart, so the addition rounds, and leaves an exponent field in the low
    // bits.
    constexpr float shift = 0x1.8p23F + 127 + bias;
    floats whole = x + shift;
    const floats f = x - (whole - shift);
    typename Simd::words bits;
    copy_vector(bits, whole);
    bits <<= 23;
    copy_vector(whole, bits);
    floats series = (f * 1.535336188319500e-4F) + 1.339887440266574e-3F;
    series = (series * f) + 9.618437357674640e-3F;
    series = (series * f) + 5.550332471162809e-2F;
    series = (series * f) + 2.402264791363012e-1F;
    series = (series * f) + 6.931472028550421e-1F;
    x = ((series * f) + 1.0F) * whole * (1.0F / (1 << bias));
  }
};

}  // namespace mla::detail::host
