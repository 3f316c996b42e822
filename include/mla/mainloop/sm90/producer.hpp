// The warpgroup that works out the pieces and gathers their rows into the ring. It waits only for free
// stages, so it runs ahead of the consumers, from one piece into the next.
//
// An SM's global loads return in order, so any other load waits for all the rows that are in flight. Hence
// the producer keeps no more in flight than memory needs, and asks for everything one step before it needs
// it.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/sm90/gather.hpp"
#include "mla/mainloop/sm90/prefetch.hpp"
#include "mla/mainloop/sm90/ring.hpp"
#include "mla/mainloop/sm90/stored_query.hpp"
#include "mla/schedule/thresholds.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90 {

/// Each warp loads 16 tokens of a tile.
template <class Config, class Storage, slow_start Start, bool IsBoundByProducts>
class producer {
  static constexpr int query_rows = stored_query_rows<decltype(Storage::consumers)>;
  static constexpr int lookup_tokens = 2 * tile_tokens;
  /// A batch of copies is a quarter of a tile. One more is in flight where rows lie apart, and so take longer
  /// to come, or where the consumers have time to spare.
  static constexpr int batches_in_flight =
      ceil_div(bytes_in_flight, tile_tokens / 4 * operands<Config>::bytes);

 public:
  /// At a tile's `full`: each thread for its copies, and for the header.
  static constexpr int arrivals = 2 * arch::warpgroup_size;

  MLA_DEVICE explicit producer(Storage& shared) : shared_(shared) {}

  /// Calls body(*this, piece) for each piece. If a consumer posts the second, each later one is posted while
  /// the first entries of the one before are on their way. Otherwise it is posted once that one's rows are:
  /// the search is cold code, which would hold up the first of them.
  template <bool PostsSecond, class Pieces, class Body>
  MLA_DEVICE void run(const Pieces& pieces, Body& body) {
    piece_reader reader(shared_.pieces, pieces.assigned.first);
    look_ahead(pieces.call.args(), reader.current());
    MLA_NO_UNROLL
    for (unsigned posts = 0;; ++posts) {
      body(*this, reader.current());
      if (PostsSecond && wave_ == 0) post_piece(shared_.pieces, posts, pieces);
      if (!reader.advance()) break;
      look_ahead(pieces.call.args(), reader.current());
      if (!PostsSecond && wave_ == 0) post_piece_apart(shared_.pieces, posts + 1, pieces);
    }
    arch::cp_async_commit();  // the wait covers only closed batches
    arch::cp_async_wait<0>();
  }

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    find_place();
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    const bool read_once = arch::uniform(static_cast<int>(is_read_once(args, piece))) != 0;
    const arch::l2_policy policy(read_once);
    // With block scales the wgmma_fp8 loop has no vector register for this.
    if constexpr (query_rows == 0 && operands<Config>::scale_count > 0) ring_.lap = arch::uniform(ring_.lap);
    if constexpr (query_rows > 0) {
      fill_query(args, piece);
      queries_ ^= 1;
    }

    MLA_NO_UNROLL
    for (int first = begin; first < end; first += lookup_tokens) {
      const row_location row =
          reader_of(args).locate(piece.request.tokens, entries_.front(args), first + own_token(), end);
      entries_.advance(args, piece, first + lookup_tokens + own_token());
      const row_source source = reader_of(args).source(row);
      MLA_NO_UNROLL
      for (int half = 0; half < 2 && first + (half * tile_tokens) < end; ++half)
        fill_stage(source, half, policy,
                   reader_of(args).tokens_per_entry() == 1 || (!IsBoundByProducts && read_once));
    }
  }

  /// The consumers hand out the output.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& /*piece*/, Visit /*visit*/) {}

 private:
  /// Anew for each step, so that what follows from it holds no registers while a piece is posted.
  MLA_DEVICE void find_place() {
    lane_ = arch::fresh_lane();
    wave_ = arch::wave_index() % 4;
  }

  [[nodiscard]] MLA_DEVICE int first_token() const { return wave_ * wave_tokens; }
  [[nodiscard]] MLA_DEVICE int own_token() const { return looked_up_token(first_token(), lane_); }

  /// Asks for the first entries and the q of the piece that is about to start.
  MLA_DEVICE void look_ahead(const decode_args<Config>& args, const piece& next) {
    find_place();
    entries_.start(args, next, next.begin + own_token());
    if (const int row = (4 * lane_) + wave_; query_rows == 0 && row < next.rows)
      prefetch_query(args, next, row);
  }

  MLA_DEVICE void fill_query(const decode_args<Config>& args, const piece& piece) {
    query_gather<Config, query_rows> gather;
    gather.aim(args, piece, (wave_ * arch::wave_size) + lane_);
    shared_.consumers.query.empty.wait(queries_ ^ 1);
    gather.start(shared_.consumers.query);
    shared_.consumers.query.full.cp_async_arrive();
  }

  /// `own` counts in the lanes of this half of the warp.
  MLA_DEVICE void fill_stage(const row_source& own, int half, arch::l2_policy policy, bool has_extra_batch) {
    stage_header<Config>& header = shared_.headers[ring_.slot];
    const row_gather<Config> gather(shared_.tiles[ring_.slot], header, first_token(), lane_);
    const auto rows = gather.distribute(own, half * wave_tokens);
    header.empty.wait(ring_.lap ^ 1);
    const bool slow = Start.tiles > 0 && slow_tiles_ > 0;
    if (slow) --slow_tiles_;
    gather.start(rows, policy, [has_extra_batch, slow](int i) {
      if (i > 0) arch::cp_async_commit();
      if (slow) arch::cp_async_wait<Start.batches - 1>();
      arch::cp_async_wait<batches_in_flight>();
      if (!has_extra_batch) arch::cp_async_wait<batches_in_flight - 1>();
    });
    if constexpr (operands<Config>::scale_count > 0) gather.start_scales(own, half * wave_tokens);
    arch::cp_async_commit();
    header.full.cp_async_arrive();
    gather.store_masks(own, half * wave_tokens);
    header.full.arrive();
    ring_.advance();
  }

  Storage& shared_;
  int lane_ = arch::fresh_lane();
  int wave_ = arch::wave_index() % 4;
  ring_position<Storage::stages> ring_;
  int slow_tiles_ = Start.tiles;
  int queries_ = 0;                             // their parity
  entry_queue<Config, lookup_tokens> entries_;  // of the next lookups
};

}  // namespace mla::detail::sm90
