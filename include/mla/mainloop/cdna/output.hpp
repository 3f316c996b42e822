// A wave's part in the second half of a step: from probabilities in LDS to its strip of the output.
#pragma once

#include "mla/mainloop/cdna/values.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// A lane has one row of each group.
template <class Layout>
class output_strip {
  using storage = typename Layout::storage;
  using weight = typename Layout::weight;
  static constexpr int depth = fp8_float<weight> ? Layout::spans : 1;  // spans in one multiplication
  using operand = vec<fragment<weight>, depth>;
  static constexpr int products = Layout::strip_products;

 public:
  using values = value_strip<Layout>;
  using row_maxima = vec<float, Layout::row_groups>;

  [[nodiscard]] MLA_DEVICE values read_values(const typename Layout::tile_type& tile) const {
    return {tile, strip_};
  }

  /// Call it while no scorer is raising them.
  [[nodiscard]] MLA_DEVICE static row_maxima read_maxima(const storage& shared) {
    row_maxima maxima;
    MLA_UNROLL
    for (int group = 0; group < Layout::row_groups; ++group) {
      maxima[group] = arch::lds_load<float>(&shared.maxima[row(group)]);
    }
    return maxima;
  }

  MLA_DEVICE void rescale(const row_maxima& maxima) {
    bool raised = false;
    MLA_UNROLL
    for (int group = 0; group < Layout::row_groups; ++group) raised |= maxima[group] != softmax_[group].max;
    if (!arch::any_lane(raised)) return;
    arch::rare_path();
    MLA_UNROLL
    for (int group = 0; group < Layout::row_groups; ++group) {
      const float factor = softmax_[group].raise(maxima[group]);
      MLA_UNROLL
      for (int p = 0; p < products; ++p) sums_[group][p] = scaled(sums_[group][p], factor);
    }
  }

  /// Adds the probabilities in LDS times the values.
  MLA_DEVICE void accumulate(const storage& shared, const values& strip) {
    const auto& all_weights = shared.weights[strip_ * Layout::weight_copies / Layout::shape.waves];
    MLA_UNROLL
    for (int first = 0; first < Layout::spans; first += depth) {
      operand weights[Layout::row_groups];
      MLA_UNROLL
      for (int group = 0; group < Layout::row_groups; ++group) {
        MLA_UNROLL
        for (int i = 0; i < depth; ++i) {
          weights[group][i] =
              arch::lds_load<fragment<weight>>(&all_weights[group][first + i][arch::lane_index()]);
        }
      }
      MLA_UNROLL
      for (int p = 0; p < products; ++p) {
        operand columns;
        MLA_UNROLL
        for (int i = 0; i < depth; ++i) columns[i] = strip.operand(p, first + i);
        MLA_UNROLL
        for (int group = 0; group < Layout::row_groups; ++group) {
          sums_[group][p] = arch::multiply<weight>(columns, weights[group], sums_[group][p]);
        }
      }
    }
  }

  /// Collects the scorers' sums of the probabilities.
  MLA_DEVICE void finish(const storage& shared) {
    MLA_UNROLL
    for (int group = 0; group < Layout::row_groups; ++group) {
      MLA_UNROLL
      for (int share = 0; share < Layout::token_shares; ++share) {
        softmax_[group].sum += arch::lds_load<float>(&shared.sums[share][row(group)]);
      }
    }
  }

  /// Calls visit(row, lse)(column, values) for the rows below `rows`, with the values times `scale`.
  template <class Visit>
  MLA_DEVICE void for_each(int rows, float scale, Visit& visit) const {
    const float unit = scale * power_of_two(-Layout::latent::exponent - Layout::weight_exponent);
    // Settled here, or what the visitor derives from them is computed early and takes registers in the main
    // loop.
    int first_row = row(0);
    int first_column = (strip_ * Layout::strip_columns) + values::first_column();
    arch::settle(first_row);
    arch::settle(first_column);
    MLA_UNROLL
    for (int group = 0; group < Layout::row_groups; ++group) {
      if (first_row + (group * group_rows) >= rows) continue;
      const float factor = softmax_[group].normaliser() * unit;
      const auto visit_quad = visit(first_row + (group * group_rows), softmax_[group].lse());
      MLA_UNROLL
      for (int index = 0; index < products; ++index) {
        visit_quad(first_column + (index * values::quad_stride),
                   scaled(values::quad(sums_[group], index), factor));
      }
    }
  }

 private:
  MLA_DEVICE static int row(int group) { return (group * group_rows) + arch::lane_in_group(); }

  int strip_ = arch::wave_index();
  softmax_row softmax_[Layout::row_groups];
  accumulator sums_[Layout::row_groups][products] = {};
};

}  // namespace mla::detail::cdna
