// Joins attention results one after another, with the same bits wherever it is compiled.
//
// Batch invariance rests on it: a main loop may fold parts in its registers that the merge would otherwise
// fold from the workspace. So every product and sum is spelled out, and none is left to the compiler to fuse.
#pragma once

#include <cmath>

#include "mla/softmax/online.hpp"

namespace mla::detail {

/// Takes one column of one more result into its sum.
struct fold_step {
  float kept;
  float weight;

  MLA_HOST_DEVICE float operator()(float sum, float value) const { return ::fmaf(weight, value, sum * kept); }
};

/// For a normalised result whose LSE, in base 2, is `lse`. One that saw no token changes only a zero's sign.
template <class Math>
MLA_HOST_DEVICE fold_step fold_in(online_softmax<Math>& row, float lse) {
  const float raised = Math::fmax(row.max, lse);
  const fold_step step{Math::exp2(row.max - raised), Math::exp2(lse - raised)};
  row = {raised, ::fmaf(row.sum, step.kept, step.weight)};
  return step;
}

/// A column's sum after the last step, in which every zero is positive.
MLA_HOST_DEVICE float folded(float sum) { return sum + 0.0F; }

}  // namespace mla::detail
