// All that the CDNA main loop does with block scales. The primary templates do nothing.
//
//   scale_kind     the scales go                                                        through
//   exact          into the values, as those are expanded on their way to LDS           load_scale
//   arbitrary      to LDS beside the values,                                            row_scales
//                  and from there into the dot products and the probabilities, which    subtile_scales
//                  then exist once for each scale block
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/cdna/layout.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::cdna {

/// The scales of the values that a lane gets from a plane with one load, for each word of it.
template <class Plane,
          class Scale = std::conditional_t<Plane::prescaled, typename Plane::row::scale_type, void>>
struct load_scale {
  MLA_DEVICE void load(const unsigned char* /*scales*/, int /*lane_byte*/, int /*byte*/) {}
  [[nodiscard]] MLA_DEVICE float value(int /*word*/) const { return 1.0F; }
};

template <class Plane>
class load_scale<Plane, e8m0> {
 public:
  /// For the values from byte `lane_byte` + `byte` of the plane on. The second is a constant, and the two
  /// have no bit in common.
  MLA_DEVICE void load(const unsigned char* scales, int lane_byte, int byte) {
    constexpr int block = Plane::row::scale_block;
    const auto block_of = [](int at) { return at * 8 / element<typename Plane::stored>::bits / block; };
    code_ = arch::global_load<std::uint8_t>(scales + (Plane::first_column / block) + block_of(lane_byte) +
                                            block_of(byte));
  }

  /// An E8M0 scale is a float's exponent field. Its least, 2^-127, may act as 0: bf16 ends there too.
  [[nodiscard]] MLA_DEVICE float value(int /*word*/) const {
    return detail::bit_cast<float>(std::uint32_t{code_} << 23);
  }

 private:
  std::uint8_t code_;  // not widened yet: that would be an instruction, and so a wait
};

/// A load is 16 bytes of E2M1, which is two blocks, and their scales are half of an aligned word.
template <class Plane>
class load_scale<Plane, fp8_e4m3fn> {
  static constexpr int block_bytes = 8;

 public:
  MLA_DEVICE void load(const unsigned char* scales, int lane_byte, int byte) {
    const int block = lane_byte / block_bytes;
    codes_ = arch::global_load<std::uint32_t>(scales + (block & ~3) + (byte / block_bytes));
    shift_ = block % 4 * 8;
  }

  [[nodiscard]] MLA_DEVICE float value(int word) const {
    return to_floats<fp8_e4m3fn>({codes_ >> shift_, 0})[word * 4 / block_bytes];
  }

 private:
  std::uint32_t codes_;
  int shift_;
};

/// A load's scale that one lane has for its neighbours too.
struct passed_scale {
  float scale;

  [[nodiscard]] MLA_DEVICE passed_scale of_lane(int lane) const {
    return {detail::bit_cast<float>(arch::read_lane_at(4 * lane, detail::bit_cast<std::uint32_t>(scale)))};
  }
  [[nodiscard]] MLA_DEVICE float value(int /*word*/) const { return scale; }
};

/// Brings a row's scales to the tile, one for each of four neighbouring lanes. With fewer, they repeat.
template <class Layout, scale_kind Kind = Layout::row::scales>
struct row_scales {
  static constexpr int lds_copies = 0;

  MLA_DEVICE void load(const unsigned char* /*scales*/, int /*lane*/) {}
  MLA_DEVICE void store(typename Layout::tile_type& /*tile*/, int /*token*/, int /*lane*/) const {}
  MLA_DEVICE static void copy(const unsigned char* /*scales*/, int /*lane*/,
                              typename Layout::tile_type& /*tile*/, int /*subtile*/) {}
};

template <class Layout>
class row_scales<Layout, scale_kind::arbitrary> {
 public:
  /// The instructions in copy().
  static constexpr int lds_copies = 1;

  /// Through a register. `lane` counts among those that load the row.
  MLA_DEVICE void load(const unsigned char* scales, int lane) {
    scale_ = arch::global_load<float>(of_lane(scales, lane));
  }
  MLA_DEVICE void store(typename Layout::tile_type& tile, int token, int lane) const {
    arch::lds_store(&tile.scales[token][lane % 4], scale_);
  }

  /// Straight to LDS, for a wave that has a subtile's rows in order.
  MLA_DEVICE static void copy(const unsigned char* scales, int lane, typename Layout::tile_type& tile,
                              int subtile) {
    arch::copy_to_lds<4, 0>(of_lane(scales, lane), arch::lds_address(&tile.scales[subtile * subtile_tokens]));
  }

 private:
  MLA_DEVICE static const unsigned char* of_lane(const unsigned char* scales, int lane) {
    return scales + (lane % Layout::row::scale_count * sizeof(float));
  }

  float scale_;
};

/// A value for each of the four tokens that a scoring lane has of a subtile.
using per_token = vec<float, 4>;

/// Those tokens' dot products with the lane's row of each of its row groups.
template <class Layout>
using dot_products = vec<accumulator, Layout::wave_row_groups>;

/// The scales of those tokens, the first of which is `token`.
template <class Layout, scale_kind Kind = Layout::row::scales>
struct subtile_scales {
  /// Call it before ceiling() and weigh(), and unless Layout::reads_late before complete() too.
  MLA_DEVICE void read(const typename Layout::tile_type& /*tile*/, int /*token*/) {}

  /// The whole rows' dot products, given the rope part's. add_runs(sums, first, count) adds those of some
  /// runs of the latent part, which must come in order.
  template <class AddRuns>
  [[nodiscard]] MLA_DEVICE dot_products<Layout> complete(const typename Layout::tile_type& /*tile*/,
                                                         int /*token*/, dot_products<Layout> sums,
                                                         AddRuns add_runs) const {
    return add_runs(sums, 0, Layout::latent::runs);
  }

  /// What the row's maximum is raised to for token `t`, if that has the largest.
  [[nodiscard]] MLA_DEVICE float ceiling(float logit, int /*t*/) const { return logit; }

  /// The probabilities as copy `copy` has them.
  [[nodiscard]] MLA_DEVICE per_token weigh(per_token weights, int /*copy*/) const { return weights; }
};

template <class Layout>
class subtile_scales<Layout, scale_kind::arbitrary> {
  using tile_type = typename Layout::tile_type;
  static constexpr int blocks = Layout::row::scale_count;
  static constexpr int block_runs = Layout::latent::runs / blocks;
  static constexpr bool covers_rope = Layout::row::scaled_values > Layout::row::latent_width;

 public:
  MLA_DEVICE void read(const tile_type& tile, int token) {
    MLA_UNROLL
    for (int t = 0; t < 4; ++t) {
      const auto of_token = arch::lds_load<vec<float, 4>>(&tile.scales[token + t]);
      MLA_UNROLL
      for (int block = 0; block < blocks; ++block) scales_[block][t] = of_token[block];
    }
  }

  template <class AddRuns>
  [[nodiscard]] MLA_DEVICE dot_products<Layout> complete(const tile_type& tile, int token,
                                                         dot_products<Layout> sums, AddRuns add_runs) const {
    MLA_UNROLL
    for (int block = 0; block < blocks; ++block) {
      const per_token scale = Layout::reads_late ? read_block(tile, token, block) : scales_[block];
      // Scales that cover the rope part have one block.
      const dot_products<Layout> parts =
          add_runs(covers_rope ? sums : dot_products<Layout>{}, block * block_runs, block_runs);
      MLA_UNROLL
      for (int g = 0; g < Layout::wave_row_groups; ++g) {
        MLA_UNROLL
        for (int t = 0; t < 4; ++t) {
          sums[g][t] =
              unpaired<Layout>(covers_rope ? parts[g][t] * scale[t] : sums[g][t] + (parts[g][t] * scale[t]));
        }
      }
    }
    return sums;
  }

  [[nodiscard]] MLA_DEVICE float ceiling(float logit, int t) const {
    return scaled_ceiling<arch::fast_math, blocks>(logit, scales_[0][t]);
  }

  [[nodiscard]] MLA_DEVICE per_token weigh(per_token weights, int copy) const {
    MLA_UNROLL
    for (int t = 0; t < 4; ++t) weights[t] = unpaired<Layout>(weights[t] * scales_[copy][t]);
    return weights;
  }

 private:
  MLA_DEVICE static per_token read_block(const tile_type& tile, int token, int block) {
    per_token scale;
    MLA_UNROLL
    for (int t = 0; t < 4; ++t) scale[t] = arch::lds_load<float>(&tile.scales[token + t][block]);
    return scale;
  }

  per_token scales_[blocks];
};

}  // namespace mla::detail::cdna
