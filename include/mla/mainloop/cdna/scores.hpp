// A wave's part in the first product: from a tile of the cache to probabilities in LDS.
#pragma once

#include "mla/mainloop/cdna/query.hpp"
#include "mla/mainloop/cdna/scales.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// Has some row groups, and some of each tile's subtiles. A lane has one row of each row group and four
/// tokens of each subtile. A row's running maximum lives in LDS, where all the lanes and waves that have the
/// row raise it.
template <class Layout>
class scorer {
  using config = typename Layout::config;
  using storage = typename Layout::storage;
  using tile_type = typename Layout::tile_type;
  using weight = typename Layout::weight;
  static constexpr int groups = Layout::wave_row_groups;
  static constexpr int subtiles = Layout::wave_subtiles;

  /// A wave that only scores is what the others wait for, so it branches round the work of a raised maximum
  /// if that is rare.
  static constexpr bool lazy = Layout::specialized && Layout::spare_range > 0;

 public:
  using row_maxima = vec<float, groups>;

  struct scores {
    per_token logits[subtiles][groups];
    subtile_scales<Layout> scales[subtiles];
  };

  /// Starts to load q.
  MLA_DEVICE scorer(storage& shared, const decode_args<config>& args, const piece& piece, thread_id id)
      : shared_(shared),
        id_(id),
        to_logit_(args, power_of_two(-Layout::latent::exponent)),
        threshold_(rescale_threshold<config>(Layout::spare_range, arch::uniform(piece.request.rows))),
        window_(args) {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) query_[g].load(id_, args, piece, row(g));
  }

  /// Call it once before raise_maxima(). For a shard it waits for a load.
  MLA_DEVICE void find_visible(const decode_args<config>& args, const piece& piece) {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) visible_[g] = visible_to_row(args, piece, row(g));
  }

  /// Returns when q and the scales have arrived.
  MLA_DEVICE void wait() {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) query_[g].wait();
  }

  /// A barrier must pass before score().
  MLA_DEVICE void prepare() {
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      query_[g].prepare();
      if (token_wave() == 0) arch::lds_store(&shared_.maxima[row(g)], softmax_[g].max);
    }
  }

  /// The logits, with the table's masks.
  [[nodiscard]] MLA_DEVICE scores score(const tile_type& tile) const {
    scores result{};
    if (!takes_part()) return result;
    per_token masks[subtiles];
    MLA_UNROLL
    for (int s = 0; s < (Layout::reads_late ? 0 : subtiles); ++s) masks[s] = read_masks(tile, s);
    key_stream<Layout> keys(id_, tile, subtile(0));
    MLA_UNROLL
    for (int s = 0; s < subtiles; ++s) {
      if constexpr (Layout::reads_late) {
        masks[s] = read_masks(tile, s);
      } else {
        result.scales[s].read(tile, token(s));
      }
      const dot_products<Layout> dots =
          result.scales[s].complete(tile, token(s), rope_products(keys, s), latent_products{query_, keys, s});
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          result.logits[s][g][t] = unpaired<Layout>(to_logit_(dots[g][t] * query_[g].unit, masks[s][t]));
        }
      }
    }
    MLA_UNROLL
    for (int s = 0; s < (Layout::reads_late ? subtiles : 0); ++s) result.scales[s].read(tile, token(s));
    return result;
  }

  /// Applies the rows' mask to the tile that starts at token `first`, and raises the rows' maxima. A barrier
  /// must pass before publish().
  MLA_DEVICE void raise_maxima(scores& scored, int first) const {
    if (!takes_part()) return;
    // What a later row sees neither ends nor starts sooner.
    if (mask_of<config>::can_hide && arch::any(!visible_[0].sees_all(first + Layout::tokens) ||
                                               window_.has_passed(visible_[groups - 1], first))) {
      arch::rare_path<rare::masked_tokens>();
      apply_mask(scored, first);
    }
    row_maxima largest;
    bool exceeded = false;
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      largest[g] = largest_logit(scored, g);
      exceeded |= !tolerated(largest[g], g);
    }
    if constexpr (lazy) {
      if (!arch::any(exceeded)) return;
      arch::rare_path<rare::raise_maxima>();
    }
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      arch::lds_max(&shared_.maxima[row(g)], tolerated(largest[g], g) ? softmax_[g].max : largest[g]);
    }
  }

  /// Call it while no scorer is raising them.
  [[nodiscard]] MLA_DEVICE row_maxima read_maxima() const {
    row_maxima maxima{};
    if (!takes_part()) return maxima;
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) maxima[g] = arch::lds_load<float>(&shared_.maxima[row(g)]);
    return maxima;
  }

  /// Writes the probabilities, relative to the rows' maxima as they now stand.
  MLA_DEVICE void publish(const scores& scored, const row_maxima& maxima) {
    if (!takes_part()) return;
    follow(maxima);
    MLA_UNROLL
    for (int s = 0; s < subtiles; ++s) {
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        per_token weights;
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          weights[t] = softmax_[g].add(scored.logits[s][g][t]);
          softmax_[g].sum = unpaired<Layout>(softmax_[g].sum);
        }
        write_weights(scaled(weights, power_of_two(Layout::weight_exponent)), scored.scales[s], s, g);
      }
    }
  }

  /// Writes this wave's sum of each row's probabilities.
  MLA_DEVICE void finish() const {
    if (!takes_part()) return;
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) {
      float sum = softmax_[g].sum;
      sum += arch::shuffle_xor(sum, 16);
      sum += arch::shuffle_xor(sum, 32);
      arch::lds_store(&shared_.sums[token_wave()][row(g)], sum);
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int token_wave() const { return id_.wave / Layout::row_waves; }
  [[nodiscard]] MLA_DEVICE bool takes_part() const {
    return Layout::all_waves_score || token_wave() < Layout::token_waves;
  }

  // From this wave's numbering to the tile's. token() is the first of the lane's four.
  [[nodiscard]] MLA_DEVICE int group(int g) const { return (id_.wave % Layout::row_waves * groups) + g; }
  [[nodiscard]] MLA_DEVICE int row(int g) const { return (group(g) * group_rows) + id_.lane_in_group(); }
  [[nodiscard]] MLA_DEVICE int subtile(int s) const { return (token_wave() * subtiles) + s; }
  [[nodiscard]] MLA_DEVICE int token(int s) const {
    return (subtile(s) * subtile_tokens) + (4 * id_.lane_group());
  }

  MLA_DEVICE void apply_mask(scores& scored, int first) const {
    MLA_UNROLL
    for (int s = 0; s < subtiles; ++s) {
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          scored.logits[s][g][t] += window_.bias(visible_[g].from(first).from(token(s)), t);
        }
      }
    }
  }

  [[nodiscard]] MLA_DEVICE per_token read_masks(const tile_type& tile, int s) const {
    return arch::lds_load<per_token>(&tile.masks[token(s)]);
  }

  /// Over the rope part, in the unit of the latent part's.
  [[nodiscard]] MLA_DEVICE dot_products<Layout> rope_products(key_stream<Layout>& stream, int s) const {
    using latent = typename Layout::latent;
    using rope = typename Layout::rope;
    dot_products<Layout> sums{};
    if constexpr (Layout::has_rope) {
      const auto keys = stream.rope(s);
      MLA_UNROLL
      for (int g = 0; g < groups; ++g)
        sums[g] = scaled(query_[g].rope.dot(keys, 0, {}), power_of_two(latent::exponent - rope::exponent));
      if constexpr (arch::deep_product<typename latent::key, latent::run_fragments>) arch::await_sums(sums);
    }
    return sums;
  }

  /// Adds the dot products over some runs of the latent part. A lambda would be inlined later, which costs
  /// registers.
  struct latent_products {
    const query_operand<Layout>* query;
    key_stream<Layout>& stream;
    int s;

    MLA_DEVICE dot_products<Layout> operator()(dot_products<Layout> sums, int first, int count) const {
      MLA_UNROLL
      for (int i = 0; i < count; ++i) {
        const auto keys = stream.latent(s, first + i);
        MLA_UNROLL
        for (int g = 0; g < groups; ++g) sums[g] = query[g].latent.dot(keys, first + i, sums[g]);
      }
      return sums;
    }
  };

  /// Or the running maximum, so that it is never NaN.
  [[nodiscard]] MLA_DEVICE float largest_logit(const scores& scored, int g) const {
    float largest = softmax_[g].max;
    MLA_UNROLL
    for (int s = 0; s < subtiles; ++s) {
      MLA_UNROLL
      for (int t = 0; t < 4; ++t)
        largest = arch::fmax(largest, scored.scales[s].ceiling(scored.logits[s][g][t], t));
    }
    return largest;
  }

  [[nodiscard]] MLA_DEVICE bool tolerated(float logit, int g) const {
    return Layout::spare_range > 0 && logit - softmax_[g].max <= threshold_;
  }

  MLA_DEVICE void follow(const row_maxima& maxima) {
    if constexpr (lazy) {
      bool raised = false;
      MLA_UNROLL
      for (int g = 0; g < groups; ++g) raised |= maxima[g] != softmax_[g].max;
      if (!arch::any(raised)) return;
      arch::rare_path<rare::rescale_sums>();
    }
    MLA_UNROLL
    for (int g = 0; g < groups; ++g) softmax_[g].raise(maxima[g]);
  }

  /// In the second product a lane group has eight tokens of a span, so this lane's four are half a fragment.
  MLA_DEVICE void write_weights(const per_token& weights, const subtile_scales<Layout>& scales, int s,
                                int g) const {
    const int reader = Layout::weight_place(row(g), (subtile(s) % 2 * 2) + (id_.lane_group() / 2));
    const int word = id_.lane_group() % 2 * int{sizeof(weight)};
    MLA_UNROLL
    for (int copy = 0; copy < Layout::weight_copies; ++copy) {
      arch::lds_store(&shared_.weights[copy][group(g)][subtile(s) / 2][reader][word],
                      round_to<weight>(scales.weigh(weights, copy)));
    }
  }

  storage& shared_;
  thread_id id_;
  query_operand<Layout> query_[groups];
  logit_scale<config> to_logit_;
  float threshold_;
  [[no_unique_address]] token_window<config> window_;
  visible_tokens visible_[groups];
  softmax_row softmax_[groups];
};

}  // namespace mla::detail::cdna
