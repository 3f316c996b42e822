// The cache formats that the wgmma_fp8 loop reads, and the number types of its products.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/arch/nvidia/fp8.hpp"
#include "mla/arch/nvidia/wgmma.hpp"
#include "mla/core/config.hpp"
#include "mla/mainloop/sm90/operands.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

template <class Config>
constexpr bool reads() {
  using ops = operands<Config>;
  using latent = typename ops::latent_type;
  if constexpr (Config::sliding_window) {
    return false;  // the softmax has none
  } else if constexpr (ops::scales == scale_kind::none) {
    return fp8_float<latent> && std::is_same_v<latent, typename ops::rope_type>;
  } else {
    // Both planes add to one sum, and only e4m3fn keys have no exponent, like bf16 ones.
    return std::is_same_v<latent, fp8_e4m3fn> && std::is_same_v<typename ops::rope_type, bf16> &&
           !ops::scaled_rope && std::is_same_v<typename ops::scale_type, float> &&
           ops::scale_block == arch::block_row_bytes;
  }
}

/// How an 8-bit cache reaches the matrix units. Widening it is what limits the loop, so each product takes
/// the cheapest way that its accuracy allows:
///
///                 scores                                     output
///   accurate      fp16, with q scaled to fit                 bf16, for the range of the weights
///   fast          e4m3fn as it is, q as two such terms       e4m3fn
template <class Config>
struct number_types : operands<Config> {
  using ops = operands<Config>;
  using code = typename ops::latent_type;
  /// Whether the conversion units know the encoding. For the other one, bits are moved.
  static constexpr bool native = std::is_same_v<code, fp8_e4m3fn>;
  static constexpr bool fast =
      Config::precision == precision::fast && native && ops::scales == scale_kind::none;
  /// A bf16 rope part is read from shared memory as it is.
  static constexpr bool bf16_rope = ops::rope_width > 0 && !fp8_float<typename ops::rope_type>;
  static constexpr int fp8_width = ops::latent_width + (bf16_rope ? 0 : ops::rope_width);

  /// The accurate products see keys and values times 2 to these powers.
  static constexpr int key_exponent = native ? 0 : fp8_magnitude<code>::bias - fp16_magnitude::bias;
  static constexpr int value_exponent = element<code>::widened_exponent;

  /// The codes in one half of a word, as fp16.
  MLA_DEVICE static std::uint32_t keys(std::uint32_t word, int half) {
    if constexpr (native) {
      return arch::fp8_to_fp16(word, half);
    } else {
      return (arch::extend_bytes(word, 2 * half, (2 * half) + 1) << 7) & 0xBF80BF80U;
    }
  }
};

}  // namespace mla::detail::sm90::wgmma_fp8
