// A wave's part in the first half of a step: from a tile of the cache to probabilities in LDS.
#pragma once

#include "mla/mainloop/cdna/query.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// Has some groups of query rows, and one share of each tile's blocks. A lane has one row of each group and
/// four tokens of each block. A row's running maximum lives in LDS, where all the lanes and waves that have
/// the row raise it.
template <class Layout>
class scorer {
  using config = typename Layout::config;
  using storage = typename Layout::storage;
  using tile_type = typename Layout::tile_type;
  using weight = typename Layout::weight;
  static constexpr int groups = Layout::share_groups;
  static constexpr int blocks = Layout::share_blocks;

  using per_token = vec<float, 4>;

 public:
  struct scores {
    per_token logits[blocks][groups];
    per_token scales[blocks][Layout::weight_copies];  // only with Layout::scales_sums
  };

  /// Returns when q has arrived.
  MLA_DEVICE scorer(storage& shared, const decode_args<config>& args, const piece& piece)
      : shared_(shared), to_logit_(args, power_of_two(-Layout::latent::exponent)) {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      visible_[g] = visible_tokens(args, piece, row(g));
      query_[g].load(args, piece, row(g));
    }
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) query_[g].wait();
  }

  /// A barrier must pass before score().
  MLA_DEVICE void prepare() {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      query_[g].prepare();
      if (token_share() == 0) arch::lds_store(&shared_.maxima[row(g)], softmax_[g].max);
    }
  }

  /// The logits, with the table's masks.
  [[nodiscard]] MLA_DEVICE scores score(const tile_type& tile) const {
    scores result{};
    if (!takes_part()) return result;
    per_token masks[blocks];
    MLA_UNROLL
    for (int b = 0; b < blocks; ++b) masks[b] = arch::lds_load<per_token>(&tile.masks[token(b)]);
    key_stream<Layout> keys(tile, block(0));
    MLA_UNROLL
    for (int b = 0; b < blocks; ++b) {
      if constexpr (Layout::scales_sums) read_scales(result.scales[b], tile, b);
      const vec<accumulator, groups> dots = multiply(keys, b, result.scales[b]);
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          result.logits[b][g][t] = to_logit_(dots[g][t] * query_[g].unit, masks[b][t]);
        }
      }
    }
    return result;
  }

  /// Applies the causal mask to the tile that starts at token `first`, and raises the rows' maxima. A barrier
  /// must pass before publish().
  MLA_DEVICE void raise_maxima(scores& scored, int first) const {
    if (!takes_part()) return;
    // Later rows see no fewer tokens than earlier ones.
    if (!paging_of<config>::per_query_token && arch::any_lane(first + Layout::tokens > visible_[0])) {
      arch::rare_path();
      hide_later_tokens(scored, first);
    }
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) raise_maximum(scored, g);
  }

  /// Writes the probabilities, relative to the rows' maxima as they now stand.
  MLA_DEVICE void publish(const scores& scored) {
    if (!takes_part()) return;
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) softmax_[g].raise(arch::lds_load<float>(&shared_.maxima[row(g)]));
    MLA_UNROLL
    for (int b = 0; b < blocks; ++b) {
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        per_token weights;
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) weights[t] = softmax_[g].add(scored.logits[b][g][t]);
        write_weights(scaled(weights, power_of_two(Layout::weight_exponent)), scored.scales[b], b, g);
      }
    }
  }

  /// Writes this share's sum of each row's probabilities.
  MLA_DEVICE void finish() const {
    if (!takes_part()) return;
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      float sum = softmax_[g].sum;
      sum += arch::shuffle_xor(sum, 16);
      sum += arch::shuffle_xor(sum, 32);
      arch::lds_store(&shared_.sums[token_share()][row(g)], sum);
    }
  }

 private:
  using block_scales = per_token[Layout::weight_copies];

  [[nodiscard]] MLA_DEVICE int token_share() const { return wave_ / Layout::row_shares; }
  [[nodiscard]] MLA_DEVICE bool takes_part() const {
    return Layout::all_waves_score || token_share() < Layout::token_shares;
  }

  // From this wave's numbering to the tile's. token() is the first of the lane's four.
  [[nodiscard]] MLA_DEVICE int group(int g) const { return (wave_ % Layout::row_shares * groups) + g; }
  [[nodiscard]] MLA_DEVICE int row(int g) const { return (group(g) * group_rows) + arch::lane_in_group(); }
  [[nodiscard]] MLA_DEVICE int block(int b) const { return (token_share() * blocks) + b; }
  [[nodiscard]] MLA_DEVICE int token(int b) const {
    return (block(b) * block_tokens) + (4 * arch::lane_group());
  }

  /// By an addition, which keeps the NaN of a corrupt entry.
  MLA_DEVICE void hide_later_tokens(scores& scored, int first) const {
    MLA_UNROLL
    for (int b = 0; b < blocks; ++b) {
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          scored.logits[b][g][t] += t < visible_[g] - first - token(b) ? 0.0F : -infinity;
        }
      }
    }
  }

  MLA_DEVICE void read_scales(block_scales& scales, const tile_type& tile, int b) const {
    MLA_UNROLL
    for (int t = 0; t < 4; ++t) {
      const auto of_token = arch::lds_load<vec<float, 4>>(&tile.scales[token(b) + t]);
      MLA_UNROLL
      for (int i = 0; i < Layout::weight_copies; ++i) scales[i][t] = of_token[i];
    }
  }

  /// The dot products of a block's tokens and each group's rows.
  [[nodiscard]] MLA_DEVICE vec<accumulator, groups> multiply(key_stream<Layout>& stream, int b,
                                                             const block_scales& scales) const {
    using latent = typename Layout::latent;
    using rope = typename Layout::rope;
    vec<accumulator, groups> sums{};
    if constexpr (Layout::has_rope) {
      const auto keys = stream.rope(b);
      MLA_UNROLL
      for (int g = 0; g < groups; ++g)
        sums[g] = scaled(query_[g].rope.dot(keys, 0, {}), power_of_two(latent::exponent - rope::exponent));
    }
    MLA_UNROLL
    for (int run = 0; run < latent::runs; ++run) {
      const auto keys = stream.latent(b, run);
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        if constexpr (Layout::scales_sums) {
          const accumulator part = query_[g].latent.dot(keys, run, {});
          MLA_UNROLL
          for (int t = 0; t < 4; ++t) sums[g][t] += part[t] * scales[run][t];
        } else {
          sums[g] = query_[g].latent.dot(keys, run, sums[g]);
        }
      }
    }
    return sums;
  }

  MLA_DEVICE void raise_maximum(const scores& scored, int g) const {
    const float current = softmax_[g].max;
    float largest = current;
    MLA_UNROLL
    for (int b = 0; b < blocks; ++b) {
      MLA_UNROLL
      for (int t = 0; t < 4; ++t) largest = arch::fmax(largest, scored.logits[b][g][t]);
    }
    const bool tolerated = Layout::slack > 0 && largest - current <= Layout::slack;
    arch::lds_max(&shared_.maxima[row(g)], tolerated ? current : largest);
  }

  /// In the second product a lane group has eight tokens of a span, so this lane's four are half a fragment.
  MLA_DEVICE void write_weights(const per_token& weights, const block_scales& scales, int b, int g) const {
    const int reader = (block(b) % 2 * 32) + (arch::lane_group() / 2 * 16) + arch::lane_in_group();
    const int word = arch::lane_group() % 2 * int{sizeof(weight)};
    MLA_UNROLL
    for (int copy = 0; copy < Layout::weight_copies; ++copy) {
      per_token copied = weights;
      if constexpr (Layout::scales_sums) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) copied[t] *= scales[copy][t];
      }
      arch::lds_store(&shared_.weights[copy][group(g)][block(b) / 2][reader][word], round_to<weight>(copied));
    }
  }

  storage& shared_;
  int wave_ = arch::wave_index();
  query_operand<Layout> query_[groups];
  logit_scale<config> to_logit_;
  int visible_[groups];  // tokens
  softmax_row softmax_[groups];
};

}  // namespace mla::detail::cdna
