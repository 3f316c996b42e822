// Copies one warp's 16 rows of a tile from the cache, four rows at a time with eight lanes to a row.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/sm90/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/schedule/thresholds.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90 {

inline constexpr int wave_tokens = 16;

/// A warp's lanes look up its tokens of two tiles at once, one each. Counts from the first of those tiles.
MLA_DEVICE int looked_up_token(int first_token, int lane) {
  return (lane / wave_tokens * tile_tokens) + first_token + (lane % wave_tokens);
}

/// A lane's entries of every `Step`-th token, each asked for one step before it is needed.
template <class Config, int Step, bool Positions = paging_of<Config>::has_positions>
class entry_queue {
 public:
  MLA_DEVICE void start(const decode_args<Config>& args, const piece& piece, int token) {
    entry_ = reader_of(args).entry(piece.request.tokens, token, piece.end);
  }
  [[nodiscard]] MLA_DEVICE std::int32_t front(const decode_args<Config>& /*args*/) const { return entry_; }
  /// `token` is the new front's.
  MLA_DEVICE void advance(const decode_args<Config>& args, const piece& piece, int token) {
    start(args, piece, token);
  }

 private:
  std::int32_t entry_ = 0;
};

/// A position is asked for two steps before, and its page one.
template <class Config, int Step>
class entry_queue<Config, Step, true> {
 public:
  MLA_DEVICE void start(const decode_args<Config>& args, const piece& piece, int token) {
    next_position_ = position_at(args, piece, token);
    advance(args, piece, token);
  }
  [[nodiscard]] MLA_DEVICE std::int32_t front(const decode_args<Config>& args) const {
    return reader_of(args).slot(position_, page_);
  }
  MLA_DEVICE void advance(const decode_args<Config>& args, const piece& piece, int token) {
    position_ = next_position_;
    next_position_ = position_at(args, piece, token + Step);
    page_ = position_ < 0 ? 0 : *reader_of(args).page_address(piece.request.tokens, position_);
  }

 private:
  MLA_DEVICE static std::int32_t position_at(const decode_args<Config>& args, const piece& piece, int token) {
    return token < piece.end ? *reader_of(args).entry_address(piece.request.tokens, token) : -1;
  }

  std::int32_t position_ = 0;
  std::int32_t page_ = 0;
  std::int32_t next_position_ = 0;
};

/// Rows that other workgroups read too must stay in L2 until they have: those for a request's other query
/// rows, and in a sparse prefill those of neighbouring tokens, which choose much the same.
template <class Config>
MLA_DEVICE bool is_read_once(const decode_args<Config>& args, const piece& piece) {
  if constexpr (paging_of<Config>::per_query_token) {
    // A large call cuts few of its lists, so this piece stands for each.
    const std::int64_t rows = std::int64_t{args.batch} * arch::uniform(piece.end);
    if (rows >= least_prefill_bytes / operands<Config>::bytes) return false;
  }
  return piece.request.rows == piece.rows;
}

template <class Config>
class row_gather {
  using ops = operands<Config>;
  using tile = cache_tile<Config>;

 public:
  MLA_DEVICE row_gather(tile& stage, stage_header<Config>& header, int first_token, int lane)
      : tile_(stage), header_(header), first_token_(first_token), lane_(lane) {}

  /// The four rows that this lane copies chunks of.
  struct own_rows {
    const unsigned char* latent[4];
    const unsigned char* rope[4];

    unsigned present;  // bit 4i is row i
  };

  /// The sources are in the 16 lanes from `first_lane` on.
  [[nodiscard]] MLA_DEVICE own_rows distribute(const row_source& own, int first_lane) const {
    own_rows rows{};
    rows.present = arch::ballot(own.state == row_state::present) >> (first_lane + row(0));
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows.latent[i] = arch::from_lane(own.latent, first_lane + row(i));
      if constexpr (ops::rope_width > 0) rows.rope[i] = arch::from_lane(own.rope, first_lane + row(i));
    }
    return rows;
  }

  /// Rows that are not present become zeros. before(i) comes before the warp's i-th four rows.
  template <class Before>
  MLA_DEVICE void start(const own_rows& rows, arch::l2_policy policy, Before before) const {
    const int byte = chunk() * arch::chunk_bytes;
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      before(i);
      const bool present = (rows.present >> (4 * i) & 1) != 0;
      MLA_UNROLL
      for (int block = 0; block < tile::latent_blocks; ++block) {
        if (ops::has_tail && (block * arch::block_row_bytes) + byte >= ops::row::latent_bytes) break;
        arch::cp_async_16(in_first_block(i) + (block * cache_block_bytes),
                          rows.latent[i] + (block * arch::block_row_bytes) + byte, present, policy);
      }
      if constexpr (ops::rope_width > 0) {
        const arch::shared_address to = in_rope(i);
        if (byte < ops::rope_bytes) arch::cp_async_16(to, rows.rope[i] + byte, present, policy);
      }
    }
  }

  /// Both halves of the warp store, because a branch here makes ptxas compile the whole loop as divergent.
  MLA_DEVICE void store_masks(const row_source& own, int first_lane) const {
    const int token = lane_ % wave_tokens;
    header_.mask[first_token_ + token] =
        token_mask(static_cast<row_state>(arch::from_lane(static_cast<int>(own.state), first_lane + token)));
  }

  /// The scales of the warp's rows, two lanes to a row. The sources are as for distribute().
  MLA_DEVICE void start_scales(const row_source& own, int first_lane) const {
    const int token = first_token_ + (lane_ / 2);
    const unsigned char* scales = arch::from_lane(own.scales, first_lane + (lane_ / 2));
    const bool present =
        arch::from_lane(static_cast<int>(own.state == row_state::present), first_lane + (lane_ / 2)) != 0;
    if constexpr (ops::scale_bytes == arch::chunk_bytes && !stage_header<Config>::unaligned_scales) {
      if (!arch::any(reinterpret_cast<std::uintptr_t>(scales) % arch::chunk_bytes != 0)) [[likely]] {
        if (lane_ % 2 == 0) arch::cp_async_16(arch::address_of(&header_.scale_bytes[token]), scales, present);
        return;
      }
    }
    int offset = 0;
    if constexpr (stage_header<Config>::unaligned_scales) {
      offset = static_cast<int>(reinterpret_cast<std::uintptr_t>(scales) % 4);
      header_.scale_offset[token] = static_cast<std::uint8_t>(offset);
    }
    MLA_UNROLL
    for (int pair = 0; pair < stage_header<Config>::scale_words; pair += 2) {
      const int word = pair + (lane_ % 2);
      const int byte = (4 * word) - offset;
      if (word >= stage_header<Config>::scale_words) break;
      arch::cp_async_4(arch::address_of(&header_.scale_bytes[token][word]), scales + byte,
                       present ? clamp(ops::scale_bytes - byte, 0, 4) : 0);
    }
  }

 private:
  [[nodiscard]] MLA_DEVICE int row(int i) const { return (4 * i) + (lane_ / arch::block_chunks); }
  [[nodiscard]] MLA_DEVICE int chunk() const { return lane_ % arch::block_chunks; }

  /// Of this lane's chunk of its i-th row. The swizzle repeats every eight rows, and saying so lets the
  /// addresses share registers.
  [[nodiscard]] MLA_DEVICE arch::shared_address in_first_block(int i) const {
    const arch::shared_address rows = arch::address_of(&tile_) + (first_token_ * arch::block_row_bytes);
    return arch::swizzled_address(rows, row(i % 2), chunk()) + (i / 2 * 8 * arch::block_row_bytes);
  }
  [[nodiscard]] MLA_DEVICE arch::shared_address in_rope(int i) const {
    if constexpr (tile::rope_pitch == arch::block_row_bytes) return in_first_block(i) + tile::rope_start;
    const arch::shared_address address = arch::narrowly_swizzled<tile::rope_pitch>(
        arch::address_of(&tile_) + tile::rope_start, first_token_ + row(i), chunk());
    // At 32 bytes the swizzle is the same in all lanes, which leaves the sum that swizzled_address() avoids.
    return tile::rope_pitch == 32 ? arch::opaque(static_cast<int>(address)) : address;
  }

  tile& tile_;
  stage_header<Config>& header_;
  int first_token_;
  int lane_;
};

}  // namespace mla::detail::sm90
