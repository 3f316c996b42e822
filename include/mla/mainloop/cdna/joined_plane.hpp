// What takes the place of the codes' staged_plane where a row has either of two formats.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mla/mainloop/cdna/expand.hpp"
#include "mla/mainloop/cdna/operands.hpp"
#include "mla/mainloop/cdna/rows.hpp"

namespace mla::detail::cdna {

/// The first format's codes are bytes, and the second's may be half that. Both take the same load
/// instructions, so that the compiler can count those in flight. Only the expansion branches, and only a wave
/// that holds the end of the first list takes both ways.
template <class Layout>
class joined_plane {
  using first = typename Layout::codes;
  using second =
      typename operands<extra_config<typename Layout::config>, Layout::chip, Layout::specialized>::codes;
  static constexpr int lanes = Layout::row_lanes;
  /// Values in a load, which have one scale in either format.
  static constexpr int width = min((first::columns & -first::columns) / lanes, 16);
  static constexpr int loads = first::columns / width / lanes;
  static constexpr int shrink = second::growth / first::growth;
  static_assert(first::growth == 2 && width >= 8 && second::row::scale_block % width == 0);

 public:
  /// Says which cache the next row to be loaded is in.
  MLA_DEVICE void aim(bool extra) { next_is_extra_ = extra; }

  MLA_DEVICE void load(thread_id id, const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) load_one(id, i, values, scales);
    is_extra_ = next_is_extra_;
  }

  MLA_DEVICE void store(thread_id id, typename Layout::tile_type& tile, int pass) const {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) store_one(id, i, tile, pass);
  }

  MLA_DEVICE void exchange(thread_id id, typename Layout::tile_type& tile, int pass,
                           const unsigned char* values, const unsigned char* scales) {
    MLA_UNROLL
    for (int i = 0; i < loads; ++i) {
      store_one(id, i, tile, pass);
      arch::hold_order();
      load_one(id, i, values, scales);
      arch::hold_order();
    }
    is_extra_ = next_is_extra_;
  }

 private:
  /// What to_held() takes for scales.
  struct one_scale {
    float scale;
    [[nodiscard]] MLA_DEVICE float value(int /*word*/) const { return scale; }
  };

  /// Two neighbouring lanes load the same 4-bit codes, and each uses half of them.
  MLA_DEVICE void load_one(thread_id id, int i, const unsigned char* values, const unsigned char* scales) {
    const auto column = static_cast<unsigned>(((i * lanes) + lane_in_row<Layout>(id)) * width);
    const unsigned byte = next_is_extra_ ? column / (shrink * width) * width : column;
    const unsigned block =
        next_is_extra_ ? column / second::row::scale_block : column / first::row::scale_block;
    scales_[i] = arch::global_load<std::uint8_t>(scales + block);
    stored_[i] = arch::global_load<words<width / 4>, Layout::non_temporal>(values + byte);
  }

  MLA_DEVICE void store_one(thread_id id, int i, typename Layout::tile_type& tile, int pass) const {
    const int lane = lane_in_row<Layout>(id);
    const words<width / 2> held = is_extra_ ? expanded<second>(own_part(stored_[i], lane), scales_[i])
                                            : expanded<first>(stored_[i], scales_[i]);
    MLA_UNROLL
    for (int byte = 0; byte < 2 * width; byte += 16) {
      const int offset = tile.offset({loaded_token<Layout>(id, 0), 2 * lane * width},
                                     {pass * Layout::pass_tokens, (2 * i * lanes * width) + byte});
      arch::lds_store(tile.bytes + offset, arch::slice<4>(held, byte / 4));
    }
  }

  MLA_DEVICE static auto own_part(const words<width / 4>& stored, int lane) {
    constexpr int count = width / 4 / shrink;
    words<count> own;
    MLA_UNROLL
    for (int w = 0; w < count; ++w)
      own[w] = lane % shrink == 0 ? stored[w] : stored[w + ((shrink - 1) * count)];
    return own;
  }

  template <class Plane, int N>
  MLA_DEVICE static words<width / 2> expanded(const words<N>& codes, std::uint32_t scale) {
    using scale_type = typename Plane::row::scale_type;
    if constexpr (std::is_same_v<scale_type, e8m0>) {
      return to_held<Plane>(codes, one_scale{detail::bit_cast<float>(scale << 23)});
    } else {
      return to_held<Plane>(codes, one_scale{to_floats<scale_type>({scale, 0})[0]});
    }
  }

  words<width / 4> stored_[loads];
  std::uint8_t scales_[loads];
  bool is_extra_;  // of the row that those hold
  bool next_is_extra_;
};

}  // namespace mla::detail::cdna
