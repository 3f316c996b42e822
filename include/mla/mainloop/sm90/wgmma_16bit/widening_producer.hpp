// The wgmma_16bit loop's producer for the rows of V4 and V4.1, which it widens on their way into the ring.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/storage.hpp"
#include "mla/mainloop/sm90/widener.hpp"

namespace mla::detail::sm90::wgmma_16bit {

/// A piece's rows are all widened before the next piece starts. The consumers then still have two tiles and
/// the output ahead of them, which covers the first loads of the next.
template <class Config, class Storage>
class widening_producer {
 public:
  MLA_DEVICE explicit widening_producer(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    row_widener<Config, 4> rows(shared_.side);
    rows.start(args, piece);
    const arch::l2_policy policy(is_read_once(args, piece));

    const int end = arch::uniform(piece.end);
    int leader = 0;  // of the tile that is looked up
    MLA_NO_UNROLL
    for (int first = arch::uniform(piece.begin); first < end + tile_tokens;
         first += tile_tokens, leader ^= 1) {
      rows.look_up(args, piece, first, end);
      MLA_NO_UNROLL
      for (int turn = 0; turn < 2; ++turn) {
        if (rows.is_due()) {
          const auto section = static_cast<tile_section>(turn);
          shared_.wait_for_room(tile_, section);
          rows.widen(turn, turn ^ leader ^ 1, shared_.blocks_of(tile_, section)->bytes);
          if (turn == 0)
            shared_.states(tile_)[rows.looked_up()] = static_cast<std::uint8_t>(rows.due_state());
          shared_.full(tile_, section).arrive();
          tile_ += turn;
        }
        rows.fetch(turn, turn ^ leader, policy);
      }
      // Nothing is due in the first step, so q is still ahead of the tokens in the ring.
      if (first == arch::uniform(piece.begin)) load_query(args, piece);
    }
  }

  /// The consumers hand out the output.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& /*piece*/, Visit /*visit*/) {}

 private:
  /// As one more tile, eight lanes to a row. Missing rows become zeros.
  MLA_DEVICE void load_query(const decode_args<Config>& args, const piece& piece) {
    constexpr int half_bytes = operands<Config>::latent_width / 2 * int{sizeof(typename Config::query)};
    constexpr int rows_at_once = arch::warpgroup_size / arch::block_chunks;
    const int thread = arch::fresh_thread() % arch::warpgroup_size;
    const int chunk = thread % arch::block_chunks;
    MLA_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto section = static_cast<tile_section>(half);
      shared_.wait_for_room(tile_, section);
      MLA_NO_UNROLL
      for (int row = thread / arch::block_chunks; row < query_rows; row += rows_at_once) {
        const query_row place = query_row_of(args, piece, min(row, piece.rows - 1));
        const auto* from =
            reinterpret_cast<const unsigned char*>(args.q.latent.row(place.token, place.head)) +
            ((half * half_bytes) + (chunk * arch::chunk_bytes));
        const arch::shared_address to =
            arch::swizzled_address(shared_.address_of(tile_, section), row, chunk);
        MLA_UNROLL
        for (int byte = 0; byte < half_bytes; byte += arch::block_row_bytes)
          arch::cp_async_16(to + (byte * tile_tokens), from + byte, row < piece.rows);
      }
      shared_.full(tile_, section).cp_async_arrive();
    }
    ++tile_;
  }

  Storage& shared_;
  unsigned tile_ = 0;
};

}  // namespace mla::detail::sm90::wgmma_16bit
