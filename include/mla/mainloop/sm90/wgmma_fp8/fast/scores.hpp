// The first product under precision::fast, with q and the keys as they lie in shared memory:
//
//   scores [64 rows, 64 tokens] = q cache^T
//
// With 32 query rows, the last two warps multiply whatever follows q, and their results are not used.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/query.hpp"

namespace mla::detail::sm90::wgmma_fp8::fast {

using tile_scores = float[tile_tokens / 2];

/// An fp8 product cuts its sums, and the terms that it adds to them, to 14 bits of the sum, which makes a
/// large logit too small. So a score is summed in two halves, and those are added in fp32.
template <class Config, int Rows>
class score_product {
  using types = number_types<Config>;
  using cache = cache_tile<Config>;
  using query = query_part<Config, Rows>;
  static constexpr int latent_spans = types::latent_width / span_bytes;
  static constexpr int spans = latent_spans + (types::rope_width / span_bytes);

 public:
  MLA_DEVICE void start(const cache& tile, const unsigned char* stored_query) {
    const auto queries = arch::shared_operand<>::at(arch::address_of(stored_query));
    const auto latent = arch::shared_operand<>::at(arch::address_of(&tile));
    const auto rope = arch::shared_operand<false, cache::rope_pitch>{latent.low} + cache::rope_start;
    arch::fence_proxy_async();
    arch::wgmma_fence();
    MLA_UNROLL
    for (int k = 0; k < spans * query::fp8_terms; ++k) {
      const int span = k / query::fp8_terms;
      const int half = span < spans / 2 ? 0 : 1;
      const bool adds = k != half * (spans / 2) * query::fp8_terms;
      if (span < latent_spans) {
        arch::wgmma<fp8_e4m3fn>(halves_[half], queries + query::offset_of(k),
                                latent + cache::latent_offset(0, 2 * span), adds);
      } else {
        arch::wgmma<fp8_e4m3fn>(halves_[half], queries + query::offset_of(k),
                                rope + ((span - latent_spans) * span_bytes), adds);
      }
    }
    arch::wgmma_commit();
  }

  MLA_DEVICE void finish(tile_scores& scores) {
    arch::wgmma_wait<0>();
    arch::pin(halves_[0]);
    arch::pin(halves_[1]);
    MLA_UNROLL
    for (int i = 0; i < tile_tokens / 2; ++i) scores[i] = halves_[0][i] + halves_[1][i];
  }

 private:
  tile_scores halves_[2];
};

}  // namespace mla::detail::sm90::wgmma_fp8::fast
