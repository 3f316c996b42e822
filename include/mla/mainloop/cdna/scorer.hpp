// A wave's part in the first half of a step: from a tile of the cache to probabilities in LDS.
#pragma once

#include "mla/mainloop/cdna/keys.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// Has one group of query rows, and one share of each tile's blocks. A lane has one row, and four tokens of
/// each block. A row's running maximum lives in LDS, where all the lanes and waves that have the row raise
/// it.
template <class Layout>
class scorer {
  using config = typename Layout::config;
  using storage = typename Layout::storage;
  using weight = typename Layout::weight;

 public:
  struct scores {
    vec<float, 4> logits[Layout::share_blocks];
    token_scales scales[Layout::share_blocks];
  };

  /// A barrier must pass before score().
  MLA_DEVICE scorer(storage& shared, const decode_args<config>& args, const piece& piece)
      : shared_(shared),
        query_(args, piece, row()),
        to_logit_(args, query_.unit()),
        visible_(visible_tokens(args, piece, row())) {
    if (share() == 0) arch::lds_store(&shared_.maxima[row()], softmax_.max);
  }

  /// Scores the tile that starts at token `first`. A barrier must pass before publish().
  [[nodiscard]] MLA_DEVICE scores score(const typename Layout::tile_type& tile, int first) const {
    scores result{};
    if (!takes_part()) return result;
    const auto masks = read_masks(tile, first);
    float largest = softmax_.max;
    MLA_UNROLL
    for (int b = 0; b < Layout::share_blocks; ++b) {
      if constexpr (Layout::scales_sums) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t)
          result.scales[b][t] = arch::lds_load<vec<float, 4>>(&tile.scales[token(b) + t]);
      }
      const accumulator dots = query_.dots(tile, block(b), result.scales[b]);
      MLA_UNROLL
      for (int t = 0; t < 4; ++t) {
        result.logits[b][t] = to_logit_(dots[t], masks[b][t]);
        largest = arch::fmax(largest, result.logits[b][t]);
      }
    }
    arch::lds_max(&shared_.maxima[row()], largest > softmax_.max + Layout::slack ? largest : softmax_.max);
    return result;
  }

  /// Writes the probabilities, relative to the rows' maxima as they now stand.
  MLA_DEVICE void publish(const scores& scored) {
    if (!takes_part()) return;
    softmax_.raise(arch::lds_load<float>(&shared_.maxima[row()]));
    MLA_UNROLL
    for (int b = 0; b < Layout::share_blocks; ++b) {
      vec<float, 4> weights;
      MLA_UNROLL
      for (int t = 0; t < 4; ++t)
        weights[t] = softmax_.add(scored.logits[b][t]) * power_of_two(Layout::weight_exponent);
      MLA_UNROLL
      for (int copy = 0; copy < Layout::weight_copies; ++copy) {
        vec<float, 4> copied = weights;
        if constexpr (Layout::scales_sums) {
          MLA_UNROLL
          for (int t = 0; t < 4; ++t) copied[t] *= scored.scales[b][t][copy];
        }
        arch::lds_store(weights_place(copy, block(b)), round_to<weight>(copied));
      }
    }
  }

  /// Writes this share's sum of each row's probabilities.
  MLA_DEVICE void finish() const {
    if (!takes_part()) return;
    float sum = softmax_.sum;
    sum += arch::shuffle_xor(sum, 16);
    sum += arch::shuffle_xor(sum, 32);
    arch::lds_store(&shared_.sums[share()][row()], sum);
  }

 private:
  [[nodiscard]] MLA_DEVICE int row_group() const { return wave_ % Layout::row_groups; }
  [[nodiscard]] MLA_DEVICE int row() const { return (row_group() * group_rows) + arch::lane_in_group(); }
  [[nodiscard]] MLA_DEVICE int share() const { return wave_ / Layout::row_groups; }
  [[nodiscard]] MLA_DEVICE bool takes_part() const {
    return Layout::all_waves_score || share() < Layout::token_shares;
  }
  [[nodiscard]] MLA_DEVICE int block(int index) const { return (share() * Layout::share_blocks) + index; }

  /// The first of this lane's four tokens in a block.
  [[nodiscard]] MLA_DEVICE int token(int index) const {
    return (block(index) * block_tokens) + (4 * arch::lane_group());
  }

  /// The table's masks, and the causal one.
  [[nodiscard]] MLA_DEVICE auto read_masks(const typename Layout::tile_type& tile, int first) const {
    vec<vec<float, 4>, Layout::share_blocks> masks;
    MLA_UNROLL
    for (int b = 0; b < Layout::share_blocks; ++b)
      masks[b] = arch::lds_load<vec<float, 4>>(&tile.masks[token(b)]);
    if (!paging_of<config>::per_query_token && arch::any_lane(first + Layout::tokens > visible_)) {
      arch::rare_path();
      MLA_UNROLL
      for (int b = 0; b < Layout::share_blocks; ++b) {
        // Added, not selected, so that the NaN of a corrupt entry reaches every row.
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) masks[b][t] += first + token(b) + t < visible_ ? 0.0F : -infinity;
      }
    }
    return masks;
  }

  /// In the second product a lane group has eight tokens of a span, so this lane's four are half a fragment.
  [[nodiscard]] MLA_DEVICE void* weights_place(int copy, int block) const {
    const int reader = (block % 2 * 32) + (arch::lane_group() / 2 * 16) + arch::lane_in_group();
    return &shared_
                .weights[copy][row_group()][block / 2][reader][arch::lane_group() % 2 * int{sizeof(weight)}];
  }

  storage& shared_;
  int wave_ = arch::wave_index();
  query_group<Layout> query_;
  logit_scale<config> to_logit_;
  int visible_;
  softmax_row softmax_;
};

}  // namespace mla::detail::cdna
