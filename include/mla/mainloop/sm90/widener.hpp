// A producer's way from the rows of V4 and V4.1 to tiles of bf16, whichever of two formats a row has.
//
// Each warp copies its rows of a tile into a staging area of its own, in two halves by columns. It widens a
// half into the ring once that has room, and at once refills it from the next tile. So the copies take no
// room in the ring while they are in flight, and need no barrier.
//
// A warp scheduler has only one or two of these warps, so every wait for a load or a shuffle adds to the time
// of a tile. Hence each step asks for all that it needs before it uses any.
#pragma once

#include <cstdint>

#include "mla/mainloop/sm90/gather.hpp"
#include "mla/mainloop/sm90/widen.hpp"

namespace mla::detail::sm90 {

/// For the last `Waves` warps of a workgroup, which are 4 or 8. A tile has two turns, each for one half of
/// its columns. Call start() for a piece, and then for each tile:
///
///     look_up(tile)
///     for both turns:  if (is_due()) widen(turn) of the tile before;  fetch(turn)
///
/// A look_up() from the piece's end on fetches nothing, and lets the last tile be widened.
template <class Config, int Waves>
class row_widener {
  using first_row = row_layout<Config>;
  using extra_row = row_layout<extra_config<Config>>;
  static constexpr int half_values = first_row::value_width / 2;
  static constexpr int block_values = arch::block_row_bytes / int{sizeof(bf16)};
  static constexpr int half_blocks = half_values / block_values;
  static constexpr int wave_rows = tile_tokens / Waves;
  /// Four lanes widen a row, each one unit of every block. So a warp takes eight rows in a pass.
  static constexpr int row_lanes = block_values / widened_unit::values;
  static constexpr int pass_rows = arch::wave_size / row_lanes;
  static constexpr int passes = wave_rows / pass_rows;
  using chunk = vec<std::uint32_t, 4>;

 public:
  MLA_DEVICE explicit row_widener(staged_rows& staged) : staged_(staged) {}

  /// Asks for the first entries.
  MLA_DEVICE void start(const decode_args<Config>& args, const piece& piece) {
    find_place();
    entries_.start(args, piece, piece.begin + looked_up());
  }

  /// For the tile from token `first` on. The tile that was looked up before is now due.
  MLA_DEVICE void look_up(const decode_args<Config>& args, const piece& piece, int first, int end) {
    find_place();
    due_ = next_;
    const auto reader = reader_of(args);
    const row_location row =
        reader.locate(piece.request.tokens, entries_.front(args), first + looked_up(), end);
    const row_source source = reader.source(row);
    codes_ = source.latent;
    next_.exists = first < end;
    next_.state = row.state;
    present_ = arch::ballot(row.state == row_state::present);
    if constexpr (has_two_formats<Config>) next_.extra = arch::ballot(row.extra);

    // These are read a whole tile later, just before the next are asked for, so no wait is for a newer load.
    MLA_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int holder = holder_of(own_row(pass));
      const auto* words = reinterpret_cast<const std::uint32_t*>(
          passes == 1 ? source.scales : arch::from_lane(source.scales, holder));
      const int count = scale_words(has_bit(next_.extra, holder));
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        next_.scales[pass][half] = has_bit(present_, holder)
                                       ? arch::global_word(&words[(half * count) + (lane() & (count - 1))])
                                       : 0;
      }
    }
    entries_.advance(args, piece, first + tile_tokens + looked_up());
  }

  /// In place of a look-up, after the last piece.
  MLA_DEVICE void end() {
    due_ = next_;
    next_.exists = false;
  }

  [[nodiscard]] MLA_DEVICE bool is_due() const { return due_.exists; }

  /// The token of a tile that this lane looks up, which is one that it widens. Other lanes have the same.
  [[nodiscard]] MLA_DEVICE int looked_up() const { return first_token() + own_row(lane() % passes); }
  /// Its state in the tile that is due.
  [[nodiscard]] MLA_DEVICE row_state due_state() const { return due_.state; }

  /// Starts to copy a half of the tile that was looked up last. Eight lanes copy a row, and one that is not
  /// present becomes zeros.
  MLA_DEVICE void fetch(int turn, int half, arch::l2_policy policy) {
    find_place();
    constexpr int rows_at_once = arch::wave_size / arch::block_chunks;
    constexpr int least_bytes = half_values * element<typename extra_row::latent_type>::bits / 8;
    const int row = lane() / arch::block_chunks;
    const int byte = lane() % arch::block_chunks * arch::chunk_bytes;
    // Opaque, for the reason that swizzled_address() gives.
    const auto place = static_cast<int>(arch::address_of(&staged_.bytes[turn][first_token() + row][byte]));
    const auto to = static_cast<arch::shared_address>(arch::from_lane(place, lane()));
    const unsigned char* codes[wave_rows / rows_at_once];
    MLA_UNROLL
    for (int i = 0; i < wave_rows / rows_at_once; ++i)
      codes[i] = arch::from_lane(codes_, holder_of((rows_at_once * i) + row));
    arch::sync_wave();  // every lane has read what was there
    MLA_UNROLL
    for (int i = 0; i < wave_rows / rows_at_once && next_.exists; ++i) {
      const int holder = holder_of((rows_at_once * i) + row);
      const int code_bytes =
          has_bit(next_.extra, holder) || !has_two_formats<Config> ? least_bytes : half_values;
      const unsigned char* from = codes[i] + static_cast<unsigned>((half * code_bytes) + byte);
      MLA_UNROLL
      for (int line = 0; line < half_values + first_row::tail_width; line += arch::block_row_bytes) {
        if (line < least_bytes || line + byte < code_bytes + (half * first_row::tail_width)) {
          arch::cp_async_16(to + (rows_at_once * i * staged_rows::pitch) + line, from + line,
                            has_bit(present_, holder), policy);
        }
      }
    }
    arch::cp_async_commit();
  }

  /// Waits for the half that fetch() put into this turn's place, and writes it as swizzled blocks of
  /// [64 tokens, 64 values].
  MLA_DEVICE void widen(int turn, int half, unsigned char* blocks) {
    find_place();
    arch::cp_async_wait<1>();
    arch::sync_wave();
    MLA_NO_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const bool extra = has_bit(due_.extra, holder_of(own_row(pass)));
      const auto of_half = [&](int i) { return half == 0 ? due_.scales[i][0] : due_.scales[i][1]; };
      const vec<std::uint32_t, half_blocks> scales =
          unit_scales(pass == 0 ? of_half(0) : of_half(passes - 1), extra);
      const int token = first_token() + own_row(pass);
      if (extra) {
        widen_row<extra_config<Config>>(staged_.bytes[turn][token], scales, half, blocks, token);
      } else {
        widen_row<Config>(staged_.bytes[turn][token], scales, half, blocks, token);
      }
      arch::sync_wave();
    }
  }

 private:
  /// What a lane knows of a tile.
  struct tile_facts {
    bool exists = false;
    row_state state{};                     // of the row that it looked up
    unsigned extra = 0;                    // a bit for each lane whose row has the second of two formats
    std::uint32_t scales[passes][2] = {};  // lane i of a row has word i of each half's scales
  };

  /// Anew for each step, so that what follows from it holds no registers from one to the next.
  MLA_DEVICE void find_place() { thread_ = arch::fresh_thread(); }
  [[nodiscard]] MLA_DEVICE int lane() const { return thread_ % arch::wave_size; }
  [[nodiscard]] MLA_DEVICE int first_token() const { return thread_ / arch::wave_size % Waves * wave_rows; }
  [[nodiscard]] MLA_DEVICE int own_row(int pass) const { return (pass_rows * pass) + (lane() / row_lanes); }

  /// A lane that looks up one of the warp's rows.
  MLA_DEVICE static int holder_of(int row) { return (row % pass_rows * row_lanes) + (row / pass_rows); }
  MLA_DEVICE static bool has_bit(unsigned bits, int lane) { return (bits >> lane & 1) != 0; }

  /// Of a half.
  MLA_DEVICE static int scale_words(bool extra) {
    return extra ? half_values / 4 / extra_row::scale_block : half_values / 4 / first_row::scale_block;
  }

  /// The scale of this lane's unit of each block, in the low byte. `word` is as in tile_facts.
  [[nodiscard]] MLA_DEVICE vec<std::uint32_t, half_blocks> unit_scales(std::uint32_t word, bool extra) const {
    vec<std::uint32_t, half_blocks> scales;
    MLA_UNROLL
    for (int block = 0; block < half_blocks; ++block) {
      if constexpr (extra_row::scale_block == block_values) {
        scales[block] = word >> (8 * block);
      } else {
        const int index = ((block * row_lanes) + (lane() % row_lanes)) * scale_words(extra) / row_lanes;
        const int holder = lane() - (lane() % row_lanes) + (index / 4);
        scales[block] =
            static_cast<std::uint32_t>(arch::from_lane(static_cast<int>(word), holder)) >> (index % 4 * 8);
      }
    }
    return scales;
  }

  /// This lane's unit of each block of a half. Of a bf16 tail, it takes one chunk of each 64 bytes.
  template <class RowConfig>
  MLA_DEVICE void widen_row(const unsigned char* stored, const vec<std::uint32_t, half_blocks>& scales,
                            int half, unsigned char* blocks, int token) const {
    const int own = lane() % row_lanes;
    stored_unit<RowConfig> units[half_blocks + (first_row::has_tail ? 1 : 0)];
    MLA_UNROLL
    for (int i = 0; i < half_blocks + (first_row::has_tail ? 1 : 0); ++i)
      units[i] = reinterpret_cast<const stored_unit<RowConfig>*>(stored)[(i * row_lanes) + own];
    MLA_UNROLL
    for (int block = 0; block < half_blocks; ++block) {
      const auto store = [&](int index, const chunk& values) {
        *reinterpret_cast<chunk*>(&blocks[(block * cache_block_bytes) + arch::swizzled(token, index)]) =
            values;
      };
      if constexpr (first_row::has_tail) {
        if (block == half_blocks - 1 && half == 1) {
          store(own, scaled_tail(units[block]));
          store(row_lanes + own, scaled_tail(units[half_blocks]));
          break;
        }
      }
      const widened_unit unit = widen_unit<RowConfig>(units[block], scales[block]);
      store(2 * own, unit.chunks[0]);
      store((2 * own) + 1, unit.chunks[1]);
    }
  }

  MLA_DEVICE static chunk scaled_tail(chunk pairs) {
    MLA_UNROLL
    for (int i = 0; i < 4; ++i)
      pairs[i] = arch::multiply_bf16(pairs[i], bf16_powers(operands<Config, true>::tile_exponent));
    return pairs;
  }

  staged_rows& staged_;
  int thread_ = 0;
  entry_queue<Config, tile_tokens> entries_;  // of the next look-up
  const unsigned char* codes_ = nullptr;      // of the row that this lane looked up last
  unsigned present_ = 0;                      // a bit for each lane whose row that was
  tile_facts next_;
  tile_facts due_;
};

}  // namespace mla::detail::sm90
