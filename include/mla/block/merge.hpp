// Joins the parts of a request.
//
// Of n parts, the workgroup that is given part j merges the j-th n-th of the output over all n. So each
// workgroup reads as much as it wrote, whether there are two parts or hundreds. The order of the additions
// depends on n alone.
#pragma once

#include "mla/arch/arch.hpp"
#include "mla/block/output.hpp"
#include "mla/block/plan.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail {

/// Four columns of one row, merged over some parts: a softmax whose logits are the parts' LSE.
struct merged_quad {
  softmax_row softmax;
  vec<float, 4> values{};

  template <int N>
  MLA_DEVICE void add(const vec<float, 4> (&parts)[N], const float (&lse)[N]) {
    float largest = lse[0];
    MLA_UNROLL
    for (int p = 1; p < N; ++p) largest = arch::fmax(largest, lse[p]);
    values = scaled(values, softmax.raise(largest));
    MLA_UNROLL
    for (int p = 0; p < N; ++p) {
      const float weight = softmax.add(lse[p]);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) values[i] += weight * parts[p][i];
    }
  }

  /// Joins the lanes that are a multiple of `distance` apart.
  MLA_DEVICE void join_lanes(int distance) {
    float largest = softmax.max;
    for (int mask = distance; mask < arch::wave_size; mask *= 2) {
      largest = arch::fmax(largest, arch::shuffle_xor(largest, mask));
    }
    values = scaled(values, softmax.raise(largest));
    for (int mask = distance; mask < arch::wave_size; mask *= 2) {
      softmax.sum += arch::shuffle_xor(softmax.sum, mask);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) values[i] += arch::shuffle_xor(values[i], mask);
    }
  }
};

/// The time of a merge is round trips to L2, so a thread starts this many loads before it uses one.
inline constexpr int merge_loads = 12;

/// A thread loads `Parts` parts of each of its quads at once, and 2^ways_log2 lanes share a quad's parts.
template <int Threads, int Parts, class Config, class Visit>
MLA_DEVICE void merge_slice(const partial_buffer<Config>& partials, const piece& piece, int ways_log2,
                            Visit visit) {
  constexpr int quads_at_once = merge_loads / Parts;
  constexpr int row_quads = Config::latent / 4;
  const int lane = arch::thread_index() % arch::wave_size;
  const int wave_quads = arch::wave_size >> ways_log2;
  const int workgroup_quads = Threads >> ways_log2;
  const int way = (lane << ways_log2) / arch::wave_size;
  const int own_quad = (arch::thread_index() / arch::wave_size * wave_quads) + (lane & (wave_quads - 1));

  // Slices are whole 32-byte sectors.
  const int slice = round_up(ceil_div(piece.rows * row_quads, piece.parts), 2);
  const int end = min((piece.part + 1) * slice, piece.rows * row_quads);
  MLA_NO_UNROLL
  for (int first = piece.part * slice; first < end; first += workgroup_quads * quads_at_once) {
    const auto quad_at = [&](int q) { return first + (q * workgroup_quads) + own_quad; };
    merged_quad merged[quads_at_once];
    MLA_NO_UNROLL
    for (int first_part = 0; first_part < piece.parts; first_part += Parts << ways_log2) {
      vec<float, 4> values[quads_at_once][Parts] = {};
      float lse[quads_at_once][Parts];
      MLA_UNROLL
      for (int p = 0; p < Parts; ++p) {
        const int part = first_part + (p << ways_log2) + way;
        MLA_UNROLL
        for (int q = 0; q < quads_at_once; ++q) {
          lse[q][p] = -infinity;
          if (part < piece.parts && quad_at(q) < end) {
            const int row = piece.partial_row(part) + (quad_at(q) / row_quads);
            lse[q][p] = partials.lse(row);
            values[q][p] = partials.values(row, quad_at(q) % row_quads * 4);
          }
        }
      }
      MLA_UNROLL
      for (int q = 0; q < quads_at_once; ++q) merged[q].add(values[q], lse[q]);
    }
    MLA_UNROLL
    for (int q = 0; q < quads_at_once; ++q) {
      if constexpr (quads_at_once == 1) merged[q].join_lanes(wave_quads);
      if (way == 0 && quad_at(q) < end) {
        visit(quad_at(q) / row_quads, quad_at(q) % row_quads * 4,
              scaled(merged[q].values, merged[q].softmax.normaliser()), merged[q].softmax.lse());
      }
    }
  }
}

/// Calls visit(row, column, values, lse in base 2) for this piece's slice of the merged output.
template <int Threads, class Config, class Visit>
MLA_DEVICE void merge_parts(const partial_buffer<Config>& partials, const piece& piece, Visit visit) {
  if (piece.parts <= merge_loads / 4) {
    merge_slice<Threads, merge_loads / 4>(partials, piece, 0, visit);
  } else if (piece.parts <= merge_loads / 2) {
    merge_slice<Threads, merge_loads / 2>(partials, piece, 0, visit);
  } else {
    int ways_log2 = 0;
    while (merge_loads << ways_log2 < piece.parts && 2 << ways_log2 < arch::wave_size) ++ways_log2;
    merge_slice<Threads, merge_loads>(partials, piece, ways_log2, visit);
  }
}

}  // namespace mla::detail
