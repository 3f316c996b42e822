// The wgmma_16bit loop's producer. The consumers leave it 24 registers, so it only follows the pieces that it
// is told of.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/sm90/gather.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/storage.hpp"
#include "mla/schedule/thresholds.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90::wgmma_16bit {

/// Eight lanes copy four rows of each tile, 16 tokens apart so that they have the same swizzle. They look up
/// those of two tiles at once, one row each.
template <class Config, class Storage>
class producer {
  using ops = operands<Config>;
  static constexpr int row_lanes = arch::block_chunks;
  static constexpr int own_rows = 4;
  static constexpr int row_distance = tile_tokens / own_rows;
  static constexpr int lookup_tokens = 2 * tile_tokens;
  /// Rows that leave L2 first spare the partials a trip to memory, a few microseconds, but were measured to
  /// stream 2% slower. This is the length at which the two balance.
  static constexpr int long_piece = 3072;
  static constexpr slow_start start{.tiles = 3, .batches = 3};  // after the one that holds q

 public:
  MLA_DEVICE explicit producer(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const auto reader = reader_of(args);
    const auto entry_at = [&](int token) { return reader.entry(piece.request.tokens, token, piece.end); };
    std::int32_t entry = entry_at(piece.begin + own_token());

    load_tile<sizeof(typename Config::query)>(own_query_row(args, piece), 0,
                                              arch::l2_policy(piece.parts == 1));
    const arch::l2_policy policy(is_read_once(args, piece) && piece.end - piece.begin < long_piece);

    row_location row{};
    MLA_NO_UNROLL
    for (int first = 0; first < arch::uniform(piece.end - piece.begin); first += tile_tokens) {
      const int leader = first / tile_tokens % 2;
      if (leader == 0) {
        const int token = piece.begin + first + own_token();
        row = reader.locate(piece.request.tokens, entry, token, piece.end);
        entry = entry_at(token + lookup_tokens);
      }
      load_tile<sizeof(typename ops::latent_type)>(reader.source(row), leader, policy);
    }
  }

  /// The consumers hand out the output.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& /*piece*/, Visit /*visit*/) {}

 private:
  MLA_DEVICE static int thread() { return arch::fresh_thread() % arch::warpgroup_size; }

  /// Of a lookup.
  MLA_DEVICE static int own_token() {
    const int index = thread();
    return (index / row_lanes) + (index % row_lanes * row_distance);
  }

  MLA_DEVICE static row_source own_query_row(const decode_args<Config>& args, const piece& piece) {
    const int row = own_token();
    const query_row place = query_row_of(args, piece, min(row, piece.rows - 1));
    return {.latent = reinterpret_cast<const unsigned char*>(args.q.latent.row(place.token, place.head)),
            .rope = reinterpret_cast<const unsigned char*>(args.q.rope.row(place.token, place.head)),
            .scales = nullptr,
            .state = row < piece.rows ? row_state::present : row_state::masked};
  }

  /// `leader` also says which of the lookup's two tiles this is.
  template <int ValueBytes>
  MLA_DEVICE void load_tile(const row_source& own, int leader, arch::l2_policy policy) {
    constexpr int half_bytes = ops::latent_width / 2 * ValueBytes;
    const unsigned present = arch::ballot(own.state == row_state::present) >> (leader * own_rows);
    const int leader_offset = leader * half_bytes;
    load_section<half_bytes>(tile_section::leader_half, own.latent + leader_offset, present, leader, policy);
    if (const int token = own_token(); token / tile_tokens == leader) {
      shared_.states(tile_)[token % tile_tokens] = static_cast<std::uint8_t>(own.state);
      shared_.full(tile_, tile_section::leader_half).arrive();
    }
    load_section<half_bytes>(tile_section::follower_half, own.latent + (half_bytes - leader_offset), present,
                             leader, policy);
    if constexpr (ops::rope_width > 0)
      load_section<ops::rope_width * ValueBytes>(tile_section::rope, own.rope, present, leader, policy);
    ++tile_;
  }

  /// `own` is in the row that this lane looked up. Bit 8g + i of `present` is row i of the warp's g-th eight
  /// lanes; a row that is not present becomes zeros.
  template <int Bytes>
  MLA_DEVICE void load_section(tile_section section, const unsigned char* own, unsigned present, int leader,
                               arch::l2_policy policy) {
    const int index = thread();
    const int chunk = index % row_lanes;
    const int first_byte = chunk * arch::chunk_bytes;
    const int first_lane = (index % arch::wave_size) - chunk;
    const arch::shared_address to =
        arch::swizzled_address(shared_.address_of(tile_, section), index / row_lanes, chunk);
    shared_.wait_for_room(tile_, section);
    MLA_UNROLL
    for (int i = 0; i < own_rows; ++i) {
      const unsigned char* from = arch::from_lane<row_lanes>(own, (leader * own_rows) + i) + first_byte;
      arch::cp_async_commit();
      if (tile_ > 0 && tile_ <= start.tiles && section != tile_section::rope)
        arch::cp_async_wait<start.batches - 1>();
      const bool wanted = (present >> first_lane >> i & 1) != 0 && first_byte < Bytes;
      MLA_UNROLL
      for (int byte = 0; byte < Bytes; byte += arch::block_row_bytes) {
        arch::cp_async_16(to + (byte * tile_tokens) + (i * row_distance * arch::block_row_bytes), from + byte,
                          wanted, policy);
      }
    }
    shared_.full(tile_, section).cp_async_arrive();
  }

  Storage& shared_;
  unsigned tile_ = 0;
};

}  // namespace mla::detail::sm90::wgmma_16bit
