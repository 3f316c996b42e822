// The first product: cache rows times query rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/block/output.hpp"
#include "mla/mainloop/cdna/layout.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::cdna {

/// How a plane's columns are dealt to the lane groups: each reads 16 bytes of a slab, or 8 of half a slab.
template <class Plane>
struct key_order {
  using held = typename Plane::held;
  static constexpr int read_bytes = min(Plane::held_bytes, slab_bytes) / 4;
  static constexpr int read_fragments = read_bytes / static_cast<int>(sizeof(fragment<held>));
  static constexpr int run_slabs = Plane::run_fragments / read_fragments;

  /// The first of the eight columns in fragment `index` of a run.
  MLA_DEVICE static int column(int run, int index) {
    const int slab = (run * run_slabs) + (index / read_fragments);
    return (arch::lane_group() * read_fragments * 8) + (slab * read_fragments * 32) +
           (index % read_fragments * 8);
  }

  /// One run of the tokens of a block.
  template <class Tile>
  MLA_DEVICE static typename Plane::run read(const Tile& tile, int block, int run) {
    typename Plane::run keys;
    MLA_UNROLL
    for (int s = 0; s < run_slabs; ++s) {
      const int offset = tile.offset(block, arch::lane_in_group(), Plane::first_slab + (run * run_slabs) + s,
                                     arch::lane_group() * read_bytes);
      const auto fragments = arch::lds_load<vec<fragment<held>, read_fragments>>(tile.bytes + offset);
      MLA_UNROLL
      for (int i = 0; i < read_fragments; ++i)
        keys[(s * read_fragments) + i] = widen<typename Plane::key, held>(fragments[i]);
    }
    return keys;
  }
};

/// One plane of a group of query rows, in registers.
template <class Plane>
class query_plane {
  using query = typename Plane::query;
  using key = typename Plane::key;

 public:
  static constexpr bool as_stored = std::is_same_v<query, key>;

  MLA_DEVICE void load(const query* row) {
    for_each_fragment([&](int run, int i) {
      stored_[run][i] = arch::global_load<fragment<query>>(row + key_order<Plane>::column(run, i));
    });
  }

  /// The largest magnitude in this lane.
  [[nodiscard]] MLA_DEVICE float largest() const {
    float result = 0.0F;
    for_each_fragment([&](int run, int i) {
      MLA_UNROLL
      for (int v = 0; v < 8; ++v)
        result = arch::fmax(result, ::fabsf(to_floats<query>(stored_[run][i], v / 4)[v % 4]));
    });
    return result;
  }

  /// Makes the operands, of what was loaded times `factor`. Waits for the loads.
  MLA_DEVICE void prepare(float factor) {
    for_each_fragment([&](int run, int i) {
      MLA_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        vec<float, 4> rest = scaled(to_floats<query>(stored_[run][i], quad), factor);
        MLA_UNROLL
        for (int term = 0; term < Plane::query_terms; ++term) {
          const words<sizeof(key)> rounded = round_to<key>(rest);
          fragment<key>& operand = terms_[term][run][i];
          MLA_UNROLL
          for (int w = 0; w < int{sizeof(key)}; ++w) {
            const int word = (quad * int{sizeof(key)}) + w;
            if constexpr (as_stored) {
              operand[word] = stored_[run][i][word];
            } else {
              operand[word] = rounded[w];
            }
            if (term == 0 || fp8_float<key>)
              arch::settle_for_matrix(operand[word]);
            else
              arch::settle(operand[word]);
          }
          const vec<float, 4> taken = to_floats<key>(operand, quad);
          MLA_UNROLL
          for (int v = 0; v < 4; ++v) rest[v] -= taken[v];
        }
      }
    });
  }

  /// `sum` plus the dot products, over one run, of a block's tokens and these rows.
  template <class Tile>
  [[nodiscard]] MLA_DEVICE accumulator dot(const Tile& tile, int block, int run, accumulator sum) const {
    const typename Plane::run keys = key_order<Plane>::read(tile, block, run);
    MLA_UNROLL
    for (int term = 0; term < Plane::query_terms; ++term)
      sum = arch::multiply<key>(keys, terms_[term][run], sum);
    return sum;
  }

 private:
  template <class Visit>
  MLA_DEVICE static void for_each_fragment(Visit visit) {
    MLA_UNROLL
    for (int run = 0; run < Plane::runs; ++run) {
      MLA_UNROLL
      for (int i = 0; i < Plane::run_fragments; ++i) visit(run, i);
    }
  }

  fragment<query> stored_[Plane::runs][Plane::run_fragments];
  typename Plane::run terms_[Plane::query_terms][Plane::runs];
};

/// The block scales of a lane's four tokens, as [token][scale block].
using token_scales = vec<vec<float, 4>, 4>;

/// A group of query rows. A lane has part of row `row` of the piece; rows past the last repeat it.
template <class Layout>
class query_group {
  using config = typename Layout::config;
  using latent = typename Layout::latent;
  using rope = typename Layout::rope;

 public:
  MLA_DEVICE query_group(const decode_args<config>& args, const piece& piece, int row) {
    const query_row place = query_row_of(args, piece, min(row, piece.rows - 1));
    latent_.load(args.q.latent.row(place.token, place.head));
    if constexpr (Layout::has_rope) rope_.load(args.q.rope.row(place.token, place.head));

    if constexpr (latent::all_fp8 && !query_plane<latent>::as_stored) exponent_ = fp8_exponent();
    latent_.prepare(power_of_two(exponent_));
    if constexpr (Layout::has_rope) rope_.prepare(power_of_two(exponent_));
  }

  /// What dots() must be multiplied by.
  [[nodiscard]] MLA_DEVICE float unit() const { return power_of_two(-exponent_ - latent::exponent); }

  /// With a block of the tile. The lane gets tokens 4 * lane_group() to 4 * lane_group() + 3.
  [[nodiscard]] MLA_DEVICE accumulator dots(const typename Layout::tile_type& tile, int block,
                                            const token_scales& scales) const {
    accumulator sum{};
    if constexpr (Layout::has_rope) {
      sum = scaled(rope_.dot(tile, block, 0, sum), power_of_two(latent::exponent - rope::exponent));
    }
    MLA_UNROLL
    for (int run = 0; run < latent::runs; ++run) {
      if constexpr (Layout::scales_sums) {
        const accumulator part = latent_.dot(tile, block, run, {});
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) sum[t] += part[t] * scales[t][run];
      } else {
        sum = latent_.dot(tile, block, run, sum);
      }
    }
    return sum;
  }

 private:
  /// The power of two that takes the row's largest magnitude into [64, 128).
  [[nodiscard]] MLA_DEVICE int fp8_exponent() const {
    float largest = latent_.largest();
    if constexpr (Layout::has_rope) largest = arch::fmax(largest, rope_.largest());
    largest = arch::fmax(largest, arch::shuffle_xor(largest, 16));
    largest = arch::fmax(largest, arch::shuffle_xor(largest, 32));
    return min(127 + 6 - (detail::bit_cast<int>(largest) >> 23), 100);
  }

  query_plane<latent> latent_;
  std::conditional_t<Layout::has_rope, query_plane<rope>, no_plane> rope_;
  int exponent_ = 0;  // the operands are q times 2^exponent_
};

}  // namespace mla::detail::cdna
