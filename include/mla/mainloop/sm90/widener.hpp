// A producer's way from the rows of V4 and V4.1 to tiles of bf16, whichever of two formats a row has.
//
// Each warp copies its 16 rows of a tile into a staging area of its own, in two halves by columns. It widens
// a half into the ring once that has room, and at once refills it from the next tile. So the copies take no
// room in the ring while they are in flight, and need no barrier.
#pragma once

#include <cstdint>

#include "mla/mainloop/sm90/gather.hpp"
#include "mla/mainloop/sm90/widen.hpp"

namespace mla::detail::sm90 {

/// A tile has two turns, each for one half of its columns. Call start() for a piece, and then for each tile:
///
///     look_up(tile)
///     for both turns:  if (is_due()) widen(turn) of the tile before;  fetch(turn)
///
/// A look_up() from the piece's end on fetches nothing, and lets the last tile be widened.
template <class Config>
class row_widener {
  using first_row = row_layout<Config>;
  using extra_row = row_layout<extra_config<Config>>;
  static constexpr int half_values = first_row::value_width / 2;
  static constexpr int block_values = arch::block_row_bytes / int{sizeof(bf16)};
  static constexpr int half_blocks = half_values / block_values;
  /// Four lanes widen a row, each one unit of every block, and a lane has an upper and a lower row.
  static constexpr int row_lanes = block_values / widened_unit::values;

 public:
  MLA_DEVICE explicit row_widener(staged_rows& staged) : staged_(staged) {}

  /// Asks for the first entries.
  MLA_DEVICE void start(const decode_args<Config>& args, const piece& piece) {
    entries_.start(args, piece, piece.begin + looked_up());
  }

  /// For the tile from token `first` on. The tile that was looked up before is now due.
  MLA_DEVICE void look_up(const decode_args<Config>& args, const piece& piece, int first, int end) {
    due_ = next_;
    const auto reader = reader_of(args);
    const row_location row =
        reader.locate(piece.request.tokens, entries_.front(args), first + looked_up(), end);
    entries_.advance(args, piece, first + tile_tokens + looked_up());
    const row_source source = reader.source(row);
    codes_ = source.latent;
    next_.exists = first < end;
    next_.kind = static_cast<int>(row.state) | (row.extra ? extra_bit : 0);

    // These are read a whole tile later, just before the next are asked for, so no wait is for a newer load.
    const int lane = arch::fresh_lane();
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const int kind = arch::from_lane(next_.kind, own_row(lane, lower));
      const auto* words =
          reinterpret_cast<const std::uint32_t*>(arch::from_lane(source.scales, own_row(lane, lower)));
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int count = scale_words(kind);
        next_.scales[lower][half] =
            is_present(kind) ? arch::global_word(words + (half * count) + (lane & (count - 1))) : 0;
      }
    }
  }

  /// In place of a look-up, after the last piece.
  MLA_DEVICE void end() {
    due_ = next_;
    next_.exists = false;
  }

  [[nodiscard]] MLA_DEVICE bool is_due() const { return due_.exists; }

  /// The token of a tile that this lane looks up. Both halves of the warp have the same.
  MLA_DEVICE static int looked_up() { return first_token() + (arch::fresh_lane() % wave_tokens); }
  /// Its state in the tile that is due.
  [[nodiscard]] MLA_DEVICE row_state due_state() const {
    return static_cast<row_state>(due_.kind & ~extra_bit);
  }

  /// Starts to copy a half of the tile that was looked up last. Eight lanes copy a row, and one that is not
  /// present becomes zeros.
  MLA_DEVICE void fetch(int turn, int half, arch::l2_policy policy) const {
    const int lane = arch::fresh_lane();
    const int byte = lane % arch::block_chunks * arch::chunk_bytes;
    // Opaque, for the reason that swizzled_address() gives.
    const auto to = static_cast<arch::shared_address>(arch::opaque(static_cast<int>(
        arch::address_of(&staged_.bytes[turn][first_token() + (lane / arch::block_chunks)][byte]))));
    arch::sync_wave();  // every lane has read what was there
    MLA_UNROLL
    for (int i = 0; i < wave_tokens / 4 && next_.exists; ++i) {
      const int row = (4 * i) + (lane / arch::block_chunks);
      const int kind = arch::from_lane(next_.kind, row);
      const int code_bytes = half_values * code_bits(kind) / 8;
      const unsigned char* from = arch::from_lane(codes_, row) + (half * code_bytes) + byte;
      const int bytes = code_bytes + (half * first_row::tail_width);
      MLA_UNROLL
      for (int line = 0; line < half_values + first_row::tail_width; line += arch::block_row_bytes) {
        if (line + byte < bytes)
          arch::cp_async_16(to + (4 * i * staged_rows::pitch) + line, from + line, is_present(kind), policy);
      }
    }
    arch::cp_async_commit();
  }

  /// Waits for the half that fetch() put into this turn's place, and writes it as swizzled blocks of
  /// [64 tokens, 64 values].
  MLA_DEVICE void widen(int turn, int half, unsigned char* blocks) const {
    arch::cp_async_wait<1>();
    arch::sync_wave();
    const int lane = arch::fresh_lane();
    MLA_NO_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const int kind = arch::from_lane(due_.kind, own_row(lane, lower));
      const auto of_half = [&](int row) { return half == 0 ? due_.scales[row][0] : due_.scales[row][1]; };
      const vec<std::uint32_t, half_blocks> scales =
          unit_scales(lower == 0 ? of_half(0) : of_half(1), kind, lane);
      const int token = first_token() + own_row(lane, lower);
      if (has_two_formats<Config> && is_extra(kind)) {
        widen_row<extra_config<Config>>(staged_.bytes[turn][token], scales, half, blocks, token,
                                        lane % row_lanes);
      } else {
        widen_row<Config>(staged_.bytes[turn][token], scales, half, blocks, token, lane % row_lanes);
      }
      arch::sync_wave();
    }
  }

 private:
  static constexpr int extra_bit = 4;

  /// What a lane knows of a tile.
  struct tile_facts {
    bool exists = false;
    int kind = 0;                     // of the row that it looked up: a row_state, and `extra_bit`
    std::uint32_t scales[2][2] = {};  // [lower][half]: lane i of a row has word i of the half's scales
  };

  MLA_DEVICE static int first_token() {
    return arch::fresh_thread() % arch::warpgroup_size / arch::wave_size * wave_tokens;
  }
  MLA_DEVICE static int own_row(int lane, int lower) { return (8 * lower) + (lane / row_lanes); }

  MLA_DEVICE static bool is_extra(int kind) { return (kind & extra_bit) != 0; }
  MLA_DEVICE static bool is_present(int kind) {
    return (kind & ~extra_bit) == static_cast<int>(row_state::present);
  }
  MLA_DEVICE static int code_bits(int kind) {
    return is_extra(kind) ? element<typename extra_row::latent_type>::bits
                          : element<typename first_row::latent_type>::bits;
  }
  /// Of a half, in words.
  MLA_DEVICE static int scale_words(int kind) {
    return is_extra(kind) ? half_values / 4 / extra_row::scale_block
                          : half_values / 4 / first_row::scale_block;
  }

  /// The scale of this lane's unit of each block, in the low byte. `word` is as in tile_facts.
  MLA_DEVICE static vec<std::uint32_t, half_blocks> unit_scales(std::uint32_t word, int kind, int lane) {
    vec<std::uint32_t, half_blocks> scales;
    MLA_UNROLL
    for (int block = 0; block < half_blocks; ++block) {
      if constexpr (extra_row::scale_block == block_values) {
        scales[block] = word >> (8 * block);
      } else {
        const int index = ((block * row_lanes) + (lane % row_lanes)) * scale_words(kind) / row_lanes;
        const int holder = lane - (lane % row_lanes) + (index / 4);
        scales[block] =
            static_cast<std::uint32_t>(arch::from_lane(static_cast<int>(word), holder)) >> (index % 4 * 8);
      }
    }
    return scales;
  }

  /// Unit `own` of each block of a half.
  template <class RowConfig>
  MLA_DEVICE static void widen_row(const unsigned char* stored, const vec<std::uint32_t, half_blocks>& scales,
                                   int half, unsigned char* blocks, int token, int own) {
    constexpr int unit_bytes =
        widened_unit::values * element<typename row_layout<RowConfig>::latent_type>::bits / 8;
    const auto unit_of = [&](int block) {
      const unsigned char* codes = stored + (block * row_lanes * unit_bytes);
      if (first_row::has_tail && block == half_blocks - 1 && half == 1)
        return scaled_tail(reinterpret_cast<const widened_unit*>(codes)[own]);
      return widen_unit<RowConfig>(codes + (own * unit_bytes), scales[block]);
    };
    // Two at a time, which is what the wgmma_16bit loop's producer has registers for.
    MLA_UNROLL
    for (int block = 0; block < half_blocks; block += 2) {
      const widened_unit units[2] = {unit_of(block), unit_of(block + 1)};
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        unsigned char* to =
            blocks + ((block + (i / 2)) * cache_block_bytes) + arch::swizzled(token, (2 * own) + (i % 2));
        *reinterpret_cast<vec<std::uint32_t, 4>*>(to) = units[i / 2].chunks[i % 2];
      }
    }
  }

  MLA_DEVICE static widened_unit scaled_tail(widened_unit unit) {
    MLA_UNROLL
    for (int i = 0; i < 8; ++i) {
      std::uint32_t& pair = unit.chunks[i / 4][i % 4];
      pair = arch::multiply_bf16(pair, bf16_powers(operands<Config, true>::tile_exponent));
    }
    return unit;
  }

  staged_rows& staged_;
  entry_queue<Config, tile_tokens> entries_;  // of the next look-up
  const unsigned char* codes_ = nullptr;      // of the row that this lane looked up last
  tile_facts next_;
  tile_facts due_;
};

}  // namespace mla::detail::sm90
