// Makes q an operand of the scores.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/vote.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/formats.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/layout.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

/// One consumer thread's part of a piece's q, on its way to shared memory. There a row takes 32 bytes for
/// each product, in blocks of [Rows, 128 bytes].
///
/// All of q is scaled by one power of two, which takes its largest value to the top of the operand's range.
/// In fp16 that is exact for every value down to 2^-32 of the largest.
template <class Config, int Rows>
class query_part {
  using types = number_types<Config>;
  using query = typename Config::query;
  static constexpr int run_values = 16;
  static constexpr int lanes = consumer_waves * arch::wave_size / Rows;  // to a row
  static constexpr int latent_runs = types::latent_width / run_values / lanes;
  static constexpr int own_runs = latent_runs + (types::rope_width > 0 ? 1 : 0);
  static constexpr int top_exponent = types::fast ? 7 : 14;
  using run = float[run_values];
  using chunk = vec<std::uint32_t, 4>;

 public:
  /// A 16-bit q is the sum of two fp8 terms, nearly, and an fp16 q is that of two bf16 terms.
  static constexpr int fp8_terms = fp8_float<query> ? 1 : 2;
  static constexpr int rope_terms = types::bf16_rope && std::is_same_v<query, fp16> ? 2 : 1;

  static constexpr int block_bytes = Rows * arch::block_row_bytes;
  static constexpr int bytes =
      ceil_div(2 * (types::latent_width + (rope_terms * types::rope_width)), arch::block_row_bytes) *
      block_bytes;

  /// Where the operand of the k-th product starts.
  MLA_DEVICE static constexpr int offset_of(int k) {
    return (k * span_bytes / arch::block_row_bytes * block_bytes) + (k * span_bytes % arch::block_row_bytes);
  }

  /// Rows that the piece lacks repeat its last.
  MLA_DEVICE query_part(const decode_args<Config>& args, const piece& piece) {
    const query_row place = query_row_of(args, piece, min(row_, piece.rows - 1));
    const query* latent = args.q.latent.row(place.token, place.head);
    const query* rope = args.q.rope.row(place.token, place.head);
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      const int first = run_index(i) * run_values;
      const auto words = *reinterpret_cast<const vec<std::uint32_t, run_values * sizeof(query) / 4>*>(
          i < latent_runs ? latent + first : rope + (first - types::latent_width));
      MLA_UNROLL
      for (int j = 0; j < run_values; ++j) values_[i][j] = value_of(words[j / per_word], j % per_word);
    }
  }

  /// The exponent of the warp's largest value.
  [[nodiscard]] MLA_DEVICE int largest_exponent() const {
    float largest[2] = {0x1p-100F, 0.0F};
    MLA_UNROLL
    for (int i = 0; i < own_runs * run_values; ++i)
      largest[i % 2] = arch::fmax(largest[i % 2], ::fabsf(values_[i / run_values][i % run_values]));
    return (arch::wave_max(bit_cast<int>(arch::fmax(largest[0], largest[1]))) >> 23) - 127;
  }

  /// Takes the largest exponent of all warps. Returns what the scores must be multiplied by.
  MLA_DEVICE float store(unsigned char* operand, int exponent) {
    const float scale = power_of_two(top_exponent - exponent);
    MLA_UNROLL
    for (int i = 0; i < own_runs; ++i) {
      MLA_UNROLL
      for (float& value : values_[i]) value *= scale;
      if constexpr (types::fast) {
        store_fp8(operand, run_index(i), values_[i]);
      } else if (i < latent_runs || !types::bf16_rope) {
        store_fp16(operand, run_index(i), values_[i]);
      } else {
        store_bf16(operand, run_index(i), values_[i]);
      }
    }
    return power_of_two(exponent - top_exponent) * power_of_two(-types::key_exponent);
  }

 private:
  static constexpr int per_word = 4 / sizeof(query);

  MLA_DEVICE static float value_of(std::uint32_t word, int i) {
    if constexpr (fp8_float<query>) {
      const std::uint32_t pair = types::template widen<query>(word, i % 2);
      return upper_bf16(pair << (i < 2 ? 16 : 0)) * power_of_two(-element<query>::widened_exponent);
    } else if constexpr (std::is_same_v<query, bf16>) {
      return upper_bf16(word << (i == 0 ? 16 : 0));
    } else {
      return fp16_of(word, i);
    }
  }
  MLA_DEVICE static float upper_bf16(std::uint32_t word) { return bit_cast<float>(word & 0xFFFF0000U); }
  MLA_DEVICE static float fp16_of(std::uint32_t word, int i) {
    return arch::widen(fp16{static_cast<std::uint16_t>(word >> (16 * i))});
  }

  /// The thread's i-th run. Where the rope part has fewer runs than a row has lanes, some are done twice.
  [[nodiscard]] MLA_DEVICE int run_index(int i) const {
    return (i * lanes) + (i < latent_runs ? lane_ : lane_ % max(types::rope_width / run_values, 1));
  }

  /// One of the two chunks of the k-th product.
  [[nodiscard]] MLA_DEVICE chunk& at(unsigned char* operand, int k, int second) const {
    constexpr int block_products = arch::block_row_bytes / span_bytes;
    return reinterpret_cast<chunk&>(operand[(k / block_products * block_bytes) +
                                            arch::swizzled(row_, (2 * (k % block_products)) + second)]);
  }

  /// A lane gets four neighbouring codes of a key, and gives the first two to the first half of a product.
  MLA_DEVICE void store_fp16(unsigned char* operand, int index, const run& values) const {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      chunk words;
      MLA_UNROLL
      for (int w = 0; w < 4; ++w)
        words[w] = arch::pack<fp16>(values[(4 * w) + (2 * half)], values[(4 * w) + (2 * half) + 1]);
      at(operand, index, half) = words;
    }
  }

  /// The rope part in its own order, and then all of its second term.
  MLA_DEVICE void store_bf16(unsigned char* operand, int index, run& values) const {
    MLA_UNROLL
    for (int i = 0; i < 2 * rope_terms; ++i) {
      chunk words;
      MLA_UNROLL
      for (int w = 0; w < 4; ++w) {
        float* pair = &values[(8 * (i % 2)) + (2 * w)];
        words[w] = arch::pack<bf16>(pair[0], pair[1]);
        pair[0] -= upper_bf16(words[w] << 16);
        pair[1] -= upper_bf16(words[w]);
      }
      at(operand, index + (i / 2 * types::rope_width / run_values), i % 2) = words;
    }
  }

  /// Two runs make a product, and the next product is their second term.
  MLA_DEVICE void store_fp8(unsigned char* operand, int index, run& values) const {
    MLA_UNROLL
    for (int term = 0; term < fp8_terms; ++term) {
      chunk words;
      MLA_UNROLL
      for (int w = 0; w < 4; ++w) {
        const int i = 4 * w;
        words[w] = arch::pack_fp8({values[i], values[i + 1], values[i + 2], values[i + 3]});
        MLA_UNROLL
        for (int j = 0; j < 4; ++j) values[i + j] -= fp16_of(arch::fp8_to_fp16(words[w], j / 2), j % 2);
      }
      at(operand, (index / 2 * fp8_terms) + term, index % 2) = words;
    }
  }

  // Read anew, or the addresses that follow from it would be held from piece to piece.
  int thread_ = arch::fresh_thread();
  int row_ = thread_ / lanes;
  int lane_ = thread_ % lanes;
  run values_[own_runs];
};

/// Whether q is an operand as it is stored.
template <class Config>
inline constexpr bool copies_query =
    number_types<Config>::fast && std::is_same_v<typename Config::query, fp8_e4m3fn>;

/// Starts a consumer thread's copies of such a q, eight lanes to a row. Rows that the piece lacks repeat its
/// last.
template <class Config, int Rows>
MLA_DEVICE void copy_query(const decode_args<Config>& args, const piece& piece, unsigned char* operand) {
  using types = number_types<Config>;
  constexpr int block_bytes = query_part<Config, Rows>::block_bytes;
  constexpr int blocks = types::latent_width / arch::block_row_bytes;
  constexpr int rows_at_once = consumer_waves * arch::wave_size / arch::block_chunks;
  const int thread = arch::fresh_thread();
  const int chunk = thread % arch::block_chunks;
  const int byte = chunk * arch::chunk_bytes;
  MLA_NO_UNROLL
  for (int first = 0; first < Rows; first += rows_at_once) {
    const int row = first + (thread / arch::block_chunks);
    const query_row place = query_row_of(args, piece, min(row, piece.rows - 1));
    const arch::shared_address to = arch::swizzled_address(arch::address_of(operand), row, chunk);
    const auto* latent = args.q.latent.row(place.token, place.head) + byte;
    MLA_UNROLL
    for (int block = 0; block < blocks; ++block)
      arch::cp_async_16(to + (block * block_bytes), latent + (block * arch::block_row_bytes), true);
    if constexpr (types::rope_width > 0) {
      const auto* rope = args.q.rope.row(place.token, place.head) + (byte % types::rope_width);
      arch::cp_async_16(to + (blocks * block_bytes), rope, byte < types::rope_width);
    }
  }
  arch::cp_async_commit();
}

}  // namespace mla::detail::sm90::wgmma_fp8
