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

/// The time of a merge is round trips to L2, so a thread starts this many loads before it uses one.
inline constexpr int merge_loads = 8;
/// One wave loads all the parts of a quad at once.
inline constexpr int most_merged_parts = merge_loads * arch::wave_size;

/// How the threads cover a slice. A quad is four columns of one row. Of few parts, a thread loads several
/// quads; of many, the lanes of a wave share a quad's parts.
template <int Threads>
struct merge_layout {
  int own_parts_log2 = 1;  // parts of a quad that one thread loads at once
  int ways_log2 = 0;       // lanes that share a quad

  MLA_DEVICE explicit merge_layout(int parts) {
    while (1 << own_parts_log2 < min(parts, merge_loads)) ++own_parts_log2;
    while (merge_loads << ways_log2 < parts) ++ways_log2;
  }

  [[nodiscard]] MLA_DEVICE int own_quads() const { return merge_loads >> own_parts_log2; }
  [[nodiscard]] MLA_DEVICE int wave_quads() const { return arch::wave_size >> ways_log2; }
  [[nodiscard]] MLA_DEVICE int quad_stride() const { return Threads >> ways_log2; }
  [[nodiscard]] MLA_DEVICE int way() const {
    return (arch::thread_index() % arch::wave_size << ways_log2) / arch::wave_size;
  }

  /// The quad and the part of this thread's i-th load. Loads `own_quads` apart have the same quad.
  [[nodiscard]] MLA_DEVICE int quad(int i) const {
    const int thread = arch::thread_index();
    return ((i & (own_quads() - 1)) * quad_stride()) + (thread / arch::wave_size * wave_quads()) +
           (thread & (wave_quads() - 1));
  }
  [[nodiscard]] MLA_DEVICE int part(int i) const {
    return ((i << own_parts_log2) / merge_loads << ways_log2) + way();
  }
};

/// A quad merged over some parts: a softmax whose logits are the parts' LSE.
struct merged_quad {
  softmax_row softmax;
  vec<float, 4> values{};

  /// Of one part.
  MLA_DEVICE static merged_quad of(const vec<float, 4>& values, float lse) { return {{lse, 1.0F}, values}; }

  MLA_DEVICE void join(const merged_quad& other) {
    const float largest = arch::fmax(arch::fmax(softmax.max, other.softmax.max), softmax_row{}.max);
    const float mine = arch::exp2(softmax.max - largest);
    const float theirs = arch::exp2(other.softmax.max - largest);
    softmax = {largest, (softmax.sum * mine) + (other.softmax.sum * theirs)};
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = (values[i] * mine) + (other.values[i] * theirs);
  }

  [[nodiscard]] MLA_DEVICE merged_quad from_lane_xor(int mask) const {
    merged_quad other{{arch::shuffle_xor(softmax.max, mask), arch::shuffle_xor(softmax.sum, mask)}};
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) other.values[i] = arch::shuffle_xor(values[i], mask);
    return other;
  }
};

/// Calls visit(row, lse in base 2)(column, values) for this piece's slice of the merged output. Waits for the
/// kernel that writes the partials, as late as it can.
template <int Threads, class Config, class Visit>
MLA_DEVICE void merge_slice(const partial_buffer<Config>& partials, const piece& piece, Visit visit) {
  constexpr unsigned row_quads = Config::latent / 4;
  const merge_layout<Threads> layout(piece.parts);
  const int quads = piece.rows * static_cast<int>(row_quads);
  const int slice = round_up(ceil_div(quads, piece.parts), 2);
  const int end = min((piece.part + 1) * slice, quads);
  const auto row_of = [](int quad) { return static_cast<int>(quad / row_quads); };
  const auto column_of = [](int quad) { return static_cast<int>(quad % row_quads * 4); };

  MLA_NO_UNROLL
  for (int first = piece.part * slice; first < end; first += layout.own_quads() * layout.quad_stride()) {
    std::uint32_t places[merge_loads];
    unsigned used = 0;
    MLA_UNROLL
    for (int i = 0; i < merge_loads; ++i) {
      const int quad = first + layout.quad(i);
      const bool needed = layout.part(i) < piece.parts && quad < end;
      places[i] = partials.place(piece.partial_row(min(layout.part(i), piece.parts - 1)), 0) +
                  static_cast<unsigned>(quad);
      used |= needed ? 1U << i : 0U;
    }
    arch::wait_for_previous_kernel();
    merged_quad merged[merge_loads];
    MLA_UNROLL
    for (int i = 0; i < merge_loads; ++i) {
      merged[i] = merged_quad::of({}, -infinity);
      if ((used >> i & 1) != 0)
        merged[i] = merged_quad::of(partials.values(places[i]), partials.lse(places[i]));
    }

    MLA_UNROLL
    for (int half = merge_loads / 2; half > 0; half /= 2) {
      if (half < layout.own_quads()) break;
      MLA_UNROLL
      for (int i = 0; i < half; ++i) merged[i].join(merged[i + half]);
    }
    MLA_NO_UNROLL
    for (int mask = layout.wave_quads(); mask < arch::wave_size; mask *= 2)
      merged[0].join(merged[0].from_lane_xor(mask));

    MLA_NO_UNROLL
    for (int i = 0; i < layout.own_quads(); ++i) {
      const int quad = first + layout.quad(i);
      const softmax_row& total = merged[0].softmax;
      if (layout.way() == 0 && quad < end)
        visit(row_of(quad), total.lse())(column_of(quad), scaled(merged[0].values, total.normaliser()));
      // Registers cannot be indexed, so the next quad moves to the front.
      MLA_UNROLL
      for (int j = 1; j < merge_loads / 2; ++j) merged[j - 1] = merged[j];
    }
  }
}

}  // namespace mla::detail
