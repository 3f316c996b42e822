// The wide loop's q, which is the A operand of the scores.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/wide_ring.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

/// A thread's place in the scores and the output; see arch/nvidia/wgmma.hpp.
struct wide_place {
  int lane = arch::fresh_lane();
  int wave = arch::thread_index() / arch::wave_size % 4;

  [[nodiscard]] MLA_DEVICE int row(int lower) const { return (16 * wave) + (8 * lower) + (lane / 4); }
  [[nodiscard]] MLA_DEVICE int column(int index) const {
    return (8 * (index / 4)) + (2 * (lane % 4)) + (index % 2);
  }
  MLA_DEVICE static constexpr int is_lower(int index) { return index / 2 % 2; }

  /// This lane's address in a block when the warp moves the k-th A operand of its rows.
  [[nodiscard]] MLA_DEVICE arch::shared_address operand(const wide_block& block, int k) const {
    return arch::address_of(&block) + arch::swizzled((16 * wave) + (lane % 16), (2 * k) + (lane / 16));
  }
};

/// Both math warpgroups hold the first block of each section in registers, and share the others. That saves
/// a third of the reads of q, and makes room for the ring's odd half.
template <class Config, class Storage>
class wide_query {
  using ops = operands<Config>;
  using type = typename ops::type;
  using eight_values = typename ops::template query_words<8>;
  static constexpr int half_blocks = Storage::half_blocks;
  static constexpr int latent_blocks = 2 * half_blocks;
  static constexpr int blocks = latent_blocks + (Config::rope > 0 ? 1 : 0);

 public:
  /// The two warps that have the same 16 rows stage eight each, and also note what those see.
  MLA_DEVICE wide_query(Storage& shared, int own_half, const decode_args<Config>& args, const piece& piece) {
    const wide_place place;
    const int chunk = place.lane % arch::block_chunks;
    const auto row = [&](int i) {
      return (16 * place.wave) + (8 * own_half) + (4 * i) + (place.lane / arch::block_chunks);
    };
    eight_values values[2][blocks];
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) read_row(args, piece, row(i), chunk, values[i]);
    if (chunk < 2) shared.visible[row(chunk)] = visible_tokens(args, piece, row(chunk)) - piece.begin;

    const auto store = [&](int block, wide_block& to) {
      MLA_UNROLL
      for (int i = 0; i < 2; ++i)
        reinterpret_cast<vec<std::uint32_t, 4>&>(to.bytes[arch::swizzled(row(i), chunk)]) =
            convert(values[i][block]);
    };
    const auto hold = [&](tile_section section, const wide_block& from) {
      MLA_UNROLL
      for (int k = 0; k < wide_block::steps; ++k)
        held_[static_cast<int>(section)][k] = arch::load_matrices(place.operand(from, k));
    };
    const auto sync_pair = [&] { arch::sync_threads<2 * arch::wave_size>(1 + place.wave); };

    // The blocks that are to be held pass through the places of others.
    sync_pair();
    store(0, shared.query[0][0]);
    store(half_blocks, shared.query[1][0]);
    if constexpr (Config::rope > 0) store(latent_blocks, shared.weights);
    sync_pair();
    hold(tile_section::leader_half, shared.query[own_half][0]);
    hold(tile_section::follower_half, shared.query[1 - own_half][0]);
    if constexpr (Config::rope > 0) hold(tile_section::rope, shared.weights);
    sync_pair();
    MLA_UNROLL
    for (int block = 0; block < latent_blocks; ++block) {
      if (block % half_blocks != 0)
        store(block, shared.query[block / half_blocks][(block % half_blocks) - 1]);
    }
    arch::publish_to_products();
    sync_pair();
  }

  /// Starts adding a section's product to `scores`; the first section starts them afresh. `rest` is the
  /// section's blocks in shared memory.
  template <tile_section Section, class Scores>
  MLA_DEVICE void multiply(Scores& scores, arch::shared_operand<> rest, arch::shared_operand<> keys) const {
    constexpr int steps = (Section == tile_section::rope ? Config::rope : Config::latent / 2) / step;
    MLA_UNROLL
    for (int k = 0; k < steps; ++k) {
      const int offset = (k / wide_block::steps * cache_block_bytes) + (k % wide_block::steps * step * 2);
      if (k < wide_block::steps) {
        arch::product<type>(scores, held_[static_cast<int>(Section)][k], keys + offset,
                            Section != tile_section::leader_half || k > 0);
      } else {
        arch::product<type>(scores, rest + (offset - cache_block_bytes), keys + offset);
      }
    }
  }

 private:
  /// One chunk of each block. A row that the piece lacks becomes zeros.
  MLA_DEVICE static void read_row(const decode_args<Config>& args, const piece& piece, int row, int chunk,
                                  eight_values (&values)[blocks]) {
    const query_row place = query_row_of(args, piece, row);
    const auto* latent = reinterpret_cast<const eight_values*>(args.q.latent.row(place.token, place.head));
    const bool wanted = row < piece.rows;
    MLA_UNROLL
    for (int block = 0; block < latent_blocks; ++block)
      values[block] = wanted ? latent[(block * arch::block_chunks) + chunk] : eight_values{};
    if constexpr (Config::rope > 0) {
      const auto* rope = reinterpret_cast<const eight_values*>(args.q.rope.row(place.token, place.head));
      values[latent_blocks] = wanted && 8 * chunk < Config::rope ? rope[chunk] : eight_values{};
    }
  }

  MLA_DEVICE static vec<std::uint32_t, 4> convert(const eight_values& values) {
    vec<std::uint32_t, 4> words;
    MLA_UNROLL
    for (int j = 0; j < 4; ++j) words[j] = ops::template query_pair<type>(values, 2 * j, (2 * j) + 1, 0);
    return words;
  }

  arch::register_operand held_[3][wide_block::steps];  // by section
};

}  // namespace mla::detail::hopper
