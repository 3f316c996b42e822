// The first product of an 8-bit tile:
//
//   scores [64 tokens, rows] = cache [64 tokens, key width] q^T
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/query.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/scales.hpp"
#include "mla/mainloop/sm90/wgmma_fp8/spans.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

/// With the keys widened to fp16.
template <class Config, int Rows>
class score_product {
  using types = number_types<Config>;
  using query = query_part<Config, Rows>;
  using scales = block_scales<Config>;
  using words = arch::register_operand;

 public:
  MLA_DEVICE score_product(const cache_tile<Config>& stage, const stage_header<Config>& header)
      : scales_(header), tile_(arch::address_of(&stage)) {}

  MLA_DEVICE void score(accumulator<Rows>& scores, const unsigned char* stored_query) const {
    constexpr int spans = types::fp8_width / span_bytes;
    if constexpr (types::bf16_rope) arch::fence_proxy_async();
    const auto queries = arch::shared_operand<>::at(arch::address_of(stored_query));
    const auto between = [&](int k) { scales_.before_product(scores, k); };
    start_from_spans<spans, scales::template batch<Rows>>(
        [&](int span) { return load_keys(span * span_bytes); }, key_operand, between,
        [&](const words& keys, int k) {
          arch::wgmma<fp16>(scores, keys, queries + query::offset_of(k), k > 0);
        });
    between(2 * spans);
    if constexpr (types::bf16_rope) {
      constexpr int steps = types::rope_width / step;
      const auto keys = arch::shared_operand<>::at(tile_ + cache_tile<Config>::rope_start);
      arch::wgmma_fence();
      MLA_UNROLL
      for (int k = 0; k < query::rope_terms * steps; ++k)
        arch::wgmma<bf16>(scores, keys + (k % steps * span_bytes),
                          queries + query::offset_of((2 * spans) + k));
      arch::wgmma_commit();
    }
    arch::wgmma_wait<0>();
    arch::pin(scores);
  }

 private:
  /// The span of this warp's tokens that starts at `byte` of a row.
  [[nodiscard]] MLA_DEVICE words load_keys(int byte) const {
    if (byte < types::latent_bytes) return arch::ldmatrix(tile_ + place_.span_offset(16 * place_.wave, byte));
    return arch::ldmatrix(
        tile_ + place_.template rope_span_offset<Config>((byte - types::latent_bytes) / span_bytes));
  }

  /// The operand in the first or second chunk of a span.
  MLA_DEVICE static words key_operand(const words& span, int second) {
    words operand;
    MLA_UNROLL
    for (int w = 0; w < 4; ++w) operand[w] = types::keys(span[(2 * second) + (w % 2)], w / 2);
    return operand;
  }

  scales scales_;
  arch::shared_address tile_;
  lane_place place_;
};

}  // namespace mla::detail::sm90::wgmma_fp8
