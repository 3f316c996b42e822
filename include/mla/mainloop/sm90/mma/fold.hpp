// Folds a run of batch-invariant parts in an accumulator's registers; see schedule/parts.hpp.
#pragma once

#include "mla/mainloop/sm90/mma/values.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::mma {

/// For one band. The rows' softmax waits in shared memory, since the sums leave it no registers.
template <class Config, int Rows>
class output_fold {
  using columns = output_columns<Config, Rows>;
  static constexpr int products = columns::chunks * columns::per_unit;
  static_assert(columns::bands == 1);

 public:
  MLA_DEVICE explicit output_fold(run_rows& shared) : shared_(shared) { store({}); }

  /// The part is normalised first, as its partial would be.
  MLA_DEVICE void add(columns& part) {
    vec<softmax_row, 2> rows = own_rows();
    const fold_step steps[2] = {fold_in(rows[0], part.lse_[0][0]), fold_in(rows[1], part.lse_[0][1])};
    store(rows);
    MLA_UNROLL
    for (int i = 0; i < 4 * products; ++i) {
      const int lower = lane_place::is_lower(i);
      float& sum = sums_[i / 4][i % 4];
      sum = steps[lower](sum, part.sums(i / 4)[i % 4] * part.normalisers_[0][lower]);
    }
  }

  /// Leaves the run where the last part was.
  MLA_DEVICE void finish(columns& output) const {
    const vec<softmax_row, 2> rows = own_rows();
    output.normalisers_[0] = {rows[0].normaliser(), rows[1].normaliser()};
    output.lse_[0] = {rows[0].lse(), rows[1].lse()};
    MLA_UNROLL
    for (int i = 0; i < 4 * products; ++i) output.sums(i / 4)[i % 4] = folded(sums_[i / 4][i % 4]);
  }

 private:
  /// The upper and the lower. Four lanes have the same, and all of them store it.
  [[nodiscard]] MLA_DEVICE vec<softmax_row, 2>& own_rows() const { return shared_[arch::fresh_thread() / 4]; }

  MLA_DEVICE void store(const vec<softmax_row, 2>& rows) const {
    arch::sync_wave();
    own_rows() = rows;
    arch::sync_wave();
  }

  run_rows& shared_;
  arch::mma_accumulator sums_[products] = {};
};

}  // namespace mla::detail::sm90::mma
