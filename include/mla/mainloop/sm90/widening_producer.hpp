// What takes the place of producer.hpp where the ring holds widened rows.
#pragma once

#include "mla/mainloop/sm90/stored_query.hpp"
#include "mla/mainloop/sm90/widener.hpp"

namespace mla::detail::sm90 {

/// A piece's last tile is widened while the next piece's first is fetched, so that memory is never idle.
template <class Config, class Storage, int Waves>
class widening_producer {
  static constexpr int query_rows = stored_query_rows<decltype(Storage::consumers)>;

 public:
  /// At a tile's `full`.
  static constexpr int arrivals = Waves * arch::wave_size;

  MLA_DEVICE explicit widening_producer(Storage& shared) : shared_(shared), rows_(shared.staged) {}

  /// Calls body(*this, piece) for each piece. A consumer posts them, since those have the more time.
  template <class Pieces, class Body>
  MLA_DEVICE void run(const Pieces& pieces, Body& body) {
    piece_reader reader(shared_.pieces, pieces.assigned.first);
    MLA_NO_UNROLL
    do body(*this, reader.current());
    while (reader.advance());
    rows_.end();
    step(arch::l2_policy(false));
    arch::cp_async_wait<0>();
  }

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    rows_.start(args, piece);
    const int end = arch::uniform(piece.end);
    const arch::l2_policy policy(is_read_once(args, piece));
    if (arch::wave_index() % Waves >= Waves - 4) fill_query(args, piece);
    // Even a piece with no token takes a step, since the consumers take its q only after the tile before.
    int first = arch::uniform(piece.begin);
    MLA_NO_UNROLL
    do {
      rows_.look_up(args, piece, first, end);
      step(policy);
      first += tile_tokens;
    } while (first < end);
  }

  /// The consumers hand out the output.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& /*piece*/, Visit /*visit*/) {}

 private:
  MLA_DEVICE void fill_query(const decode_args<Config>& args, const piece& piece) {
    query_gather<Config, query_rows> gather;
    gather.aim(args, piece, arch::fresh_thread() % arch::warpgroup_size);
    shared_.consumers.query.empty.wait(queries_ ^ 1);
    gather.start(shared_.consumers.query);
    shared_.consumers.query.full.cp_async_arrive();
    queries_ ^= 1;
  }

  MLA_DEVICE void step(arch::l2_policy policy) {
    stage_header<Config>& header = shared_.headers[ring_.slot];
    cache_tile<Config>& tile = shared_.tiles[ring_.slot];
    if (rows_.is_due()) header.empty.wait(ring_.lap ^ 1);
    MLA_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (rows_.is_due()) rows_.widen(half, half, &tile.bytes[half * sizeof(tile.bytes) / 2]);
      if (rows_.is_due() && half == 1) {
        header.mask[rows_.looked_up()] = token_mask(rows_.due_state());
        header.full.arrive();
        ring_.advance();
      }
      rows_.fetch(half, half, policy);
    }
  }

  Storage& shared_;
  row_widener<Config, Waves> rows_;
  ring_position<Storage::stages> ring_;
  int queries_ = 0;  // their parity
};

}  // namespace mla::detail::sm90
