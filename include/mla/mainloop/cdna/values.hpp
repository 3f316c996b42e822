// A wave's part in the second product: from probabilities in LDS to its strip of the output.
#pragma once

#include <cstdint>

#include "mla/mainloop/cdna/output.hpp"
#include "mla/mainloop/cdna/value_reader.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// A lane has one row of each group of Layout::product_side.
template <class Layout>
class output_strip {
  using storage = typename Layout::storage;
  using weight = typename Layout::weight;
  static constexpr int side = Layout::product_side;
  static constexpr int groups = Layout::shape.rows / side;
  static constexpr int depth = fp8_float<weight> ? Layout::fragments : 1;  // fragments in one multiplication
  using operand = vec<fragment<weight>, depth>;
  using row_weights = vec<operand, groups>;
  static constexpr int products = Layout::strip_products;
  static constexpr int lane_quads = side * Layout::strip_columns / (4 * arch::wave_size);  // of a group

 public:
  using values = value_strip<Layout>;
  using row_maxima = vec<float, groups>;

  /// With specialized waves, the last tokens' products are late: they wait for the second half of a step.
  /// Their operands need neither LDS nor the strip any more.
  struct late_operands {
    row_weights weights;
    operand columns[products];
  };

  [[nodiscard]] MLA_DEVICE thread_id id() const { return id_; }

  [[nodiscard]] MLA_DEVICE values read_values(const typename Layout::tile_type& tile) const {
    return {tile, id_};
  }

  /// Call it while no scorer is raising them.
  [[nodiscard]] MLA_DEVICE row_maxima read_maxima(const storage& shared) const {
    row_maxima maxima;
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      maxima[group] = arch::lds_load<float>(&shared.maxima[row(group)]);
    }
    return maxima;
  }

  MLA_DEVICE void rescale(const row_maxima& maxima) {
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      if (!arch::any(maxima[group] != softmax_[group].max)) continue;
      arch::rare_path<rare::rescale_output>();
      const float factor = softmax_[group].raise(maxima[group]);
      MLA_UNROLL
      for (product_sums<Layout>& sums : sums_[group]) {
        MLA_UNROLL
        for (float& sum : sums.values) sum *= factor;
      }
    }
  }

  /// In place of the first rescale(), when the sums are still zero.
  MLA_DEVICE void start_from(const row_maxima& maxima) {
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) softmax_[group].max = maxima[group];
  }

  /// Adds the probabilities in LDS times the values.
  MLA_DEVICE void accumulate(const storage& shared, const values& strip) {
    MLA_UNROLL
    for (int first = 0; first < Layout::fragments; first += depth) {
      const row_weights weights = read_weights(shared, first);
      MLA_UNROLL
      for (int p = 0; p < products; ++p) add(p, columns(strip, p, first), weights);
    }
  }

  /// The same but for the late products. As `strip` is used up, it takes in the values of tile `next`.
  [[nodiscard]] MLA_DEVICE late_operands accumulate_early(const storage& shared, values& strip,
                                                          const typename Layout::tile_type& next) {
    constexpr int last = Layout::fragments - depth;
    // Setting operands aside needs no probabilities, so it goes on while the first are on their way.
    late_operands late{read_weights(shared, 0), {}};
    MLA_UNROLL
    for (int p = 0; p < products; ++p) {
      late.columns[p] = settled(columns(strip, p, last));
      renew(strip, next, p, last);
    }
    MLA_UNROLL
    for (int first = 0; first < last; first += depth) {
      // Each product's MFMAs take turns with the widening for the next.
      operand ahead = columns(strip, 0, first);
      MLA_UNROLL
      for (int p = 0; p < products; ++p) {
        const operand current = ahead;
        renew(strip, next, p, first);
        if (p + 1 < products) ahead = columns(strip, p + 1, first);
        add(p, current, late.weights);
        if constexpr (Layout::latent::widened) arch::interleave<groups, 1>();
      }
      late.weights = read_weights(shared, first + depth);
    }
    return late;
  }

  /// Adds late products [first, end).
  MLA_DEVICE void accumulate_late(const late_operands& late, int first, int end) {
    MLA_UNROLL
    for (int i = first; i < end; ++i) add(i, late.columns[i], late.weights);
  }

  /// Collects the scorers' sums of the probabilities.
  MLA_DEVICE void finish(const storage& shared) {
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      softmax_[group].sum = 0.0F;
      MLA_UNROLL
      for (int wave = 0; wave < Layout::token_waves; ++wave) {
        softmax_[group].sum += arch::lds_load<float>(&shared.sums[wave][row(group)]);
      }
    }
  }

  /// Calls visit(row, lse)(column, values) for the rows below `rows`, with the values times `scale`.
  template <class Visit>
  MLA_DEVICE void for_each(storage& shared, int rows, float scale, Visit& visit) const {
    const float unit = scale * power_of_two(-Layout::latent::exponent - Layout::weight_exponent);
    const thread_id id = thread_id::find();
    const output_exchange<Layout> exchange(shared, id);
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      if (group * side >= rows) continue;
      const float factor = softmax_[group].normaliser() * unit;
      exchange.write_lse(id.lane() % side, softmax_[group].lse());
      MLA_UNROLL
      for (int index = 0; index < lane_quads; ++index) {
        exchange.write(id.lane() % side, values::first_column(id) + (index * values::quad_stride),
                       scaled(values::quad(sums_[group], index), factor));
      }
      exchange.hand_over(group * side, rows, visit);
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int row(int group) const { return (group * side) + (id_.lane() % side); }

  [[nodiscard]] MLA_DEVICE row_weights read_weights(const storage& shared, int first) const {
    const auto& all_weights = shared.weights[id_.wave * Layout::weight_copies / wave_group_waves];
    row_weights weights;
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      MLA_UNROLL
      for (int i = 0; i < depth; ++i) {
        const int token = (first + i) * Layout::fragment_tokens;
        const int place = Layout::weight_place(row(0), id_.lane() / side) + (token % span_tokens * 2);
        weights[group][i] = arch::lds_load<fragment<weight>>(
            &all_weights[(group * side / group_rows) + (row(0) / group_rows)][token / span_tokens][place]);
      }
    }
    return weights;
  }

  [[nodiscard]] MLA_DEVICE static operand columns(const values& strip, int product, int first) {
    operand result;
    MLA_UNROLL
    for (int i = 0; i < depth; ++i) result[i] = strip.operand(product, first + i);
    return result;
  }

  [[nodiscard]] MLA_DEVICE static operand settled(operand value) {
    MLA_UNROLL
    for (fragment<weight>& part : value.values) {
      MLA_UNROLL
      for (std::uint32_t& word : part.values) arch::settle(word);
    }
    return value;
  }

  MLA_DEVICE void renew(values& strip, const typename Layout::tile_type& next, int product, int first) const {
    arch::hold_order();
    MLA_UNROLL
    for (int i = 0; i < depth; ++i) strip.renew(next, id_, product, first + i);
  }

  MLA_DEVICE void add(int product, const operand& of_strip, const row_weights& weights) {
    MLA_UNROLL
    for (int group = 0; group < groups; ++group) {
      sums_[group][product] = arch::multiply<weight>(of_strip, weights[group], sums_[group][product]);
    }
  }

  thread_id id_ = thread_id::find();
  softmax_row softmax_[groups];
  product_sums<Layout> sums_[groups][products] = {};
};

}  // namespace mla::detail::cdna
