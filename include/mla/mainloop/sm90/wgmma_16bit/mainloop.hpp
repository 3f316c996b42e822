// The loop for 64 query rows over a 16-bit cache, or one that the producer widens to that. It must keep the
// matrix units busy.
//
// The query rows are the A operand of both products, and the cache is B:
//
//   scores [64 rows, 64 tokens]  = q cache^T
//   output [64 rows, values]    += weights cache
//
// Two warpgroups each hold half of the output's columns, and lead the tiles in turn. The leader scores a
// tile, adds it to its own half, and posts the weights and the softmax state. The other follows: it adds the
// tile to its half behind the scores of the next. So while one is in the softmax, products are running.
//
// Weights and q are handed over from warp to warp, which takes it that a warp's product reads only its own 16
// rows of an A operand in shared memory.
#pragma once

#include <type_traits>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/sm90/pipeline.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/formats.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/producer.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/scores.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/softmax.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/values.hpp"
#include "mla/mainloop/sm90/wgmma_16bit/widening_producer.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::sm90::wgmma_16bit {

template <class Config, class Storage, class Pieces>
class consumer {
  using ops = operands<Config>;

 public:
  MLA_DEVICE consumer(Storage& shared, Pieces& pieces) : shared_(shared), pieces_(pieces) {}

  template <class Body>
  MLA_DEVICE void run(Body& body) {
    piece_reader reader(shared_.pieces, pieces_.assigned.first);
    take_query();
    MLA_NO_UNROLL
    do body(*this, reader.current());
    while (reader.advance());
  }

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const logit_scale<Config> to_logit(args, power_of_two(-ops::tile_exponent));
    post_next_piece();
    place_ = arch::wgmma_layout::fresh();
    softmax_.start(piece);
    note_visible_tokens(args, piece);
    output_.clear();

    first_tile_ = end_tile_;
    end_tile_ += ceil_div(arch::uniform(piece.end - piece.begin), tile_tokens);
    unsigned tile = first_tile_ + half_;
    MLA_NO_UNROLL
    for (; tile < end_tile_; tile += 2) lead(tile, to_logit);
    if (tile == end_tile_ && tile != first_tile_) {
      start_following(tile - 1);
      output_.finish();
      shared_.release(tile - 1, tile_section::follower_half);
    }

    // Taking the next q now lets the producer go on while the output is written.
    if (has_next_piece()) take_query();
    output_scale_ = reader_of(args).scale() * power_of_two(-ops::weight_exponent - ops::tile_exponent);
  }

  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    output_.hand_out(piece, half_, softmax_, output_scale_, visit);
  }

 private:
  /// Leads a tile, and follows on the one before.
  MLA_DEVICE void lead(unsigned tile, const logit_scale<Config>& to_logit) {
    const bool follows = tile != first_tile_;
    tile_scores scores;
    start_scores(scores, query_, shared_, tile, half_);
    const bool masked =
        softmax<Config>::needs_mask(shared_.states(tile), visible_in(tile, 16 * wave_), place_.lane);
    if (follows) {
      start_following(tile - 1);
      arch::wgmma_wait<1>();
    } else {
      arch::wgmma_wait<0>();
    }
    arch::pin(scores);
    if constexpr (ops::rope_width > 0) shared_.release(tile, tile_section::rope);

    MLA_UNROLL
    for (float& score : scores) score = to_logit(score, 0.0F);
    if (masked) softmax_.mask(scores, shared_.states(tile), [&](int row) { return visible_in(tile, row); });
    tile_weights weights;
    const vec<float, 2> factors = softmax_.weigh(scores, weights);
    output_.finish();
    if (follows) shared_.release(tile - 1, tile_section::follower_half);
    if (arch::any(factors[0] != 1.0F || factors[1] != 1.0F)) output_.rescale(factors);

    // Nothing may touch a product's registers while it runs.
    MLA_UNROLL
    for (int k = 0; k < tile_steps; ++k)
      arch::stmatrix(operand_address(shared_.weights, place_, k), weights[k]);
    output_.start(shared_.address_of(tile, tile_section::leader_half), [&](int k) { return weights[k]; });
    post();
    output_.finish();
    shared_.release(tile, tile_section::leader_half);
  }

  /// The producer has no registers to work out the pieces. The warpgroup that does not lead a piece's first
  /// tile has the time.
  MLA_DEVICE void post_next_piece() {
    if (half_ == 1 && wave_ == 0) post_piece(shared_.pieces, posted_pieces_, pieces_);
    ++posted_pieces_;
  }

  [[nodiscard]] MLA_DEVICE bool has_next_piece() const {
    const unsigned index = posted_pieces_ - 1;
    piece_slot& slot = shared_.pieces[index % piece_slots];
    slot.full.wait(static_cast<int>(index / piece_slots % 2));
    return arch::uniform(slot.piece.rows) > 0;
  }

  MLA_DEVICE void take_query() {
    query_.take(shared_, end_tile_++, half_);
    ++query_tiles_;
  }

  /// Each warp notes them for itself.
  MLA_DEVICE void note_visible_tokens(const decode_args<Config>& args, const piece& piece) {
    const int row = (16 * wave_) + (place_.lane % 16);
    shared_.visible[half_][row] = visible_to_row(args, piece, row).from(piece.begin);
    arch::sync_wave();
  }

  /// What a row sees, numbered from a tile's first token.
  [[nodiscard]] MLA_DEVICE visible_tokens visible_in(unsigned tile, int row) const {
    return shared_.visible[half_][row].from(static_cast<int>(tile - first_tile_) * tile_tokens);
  }

  /// One place is enough, because the warp that reads a post writes the next.
  MLA_DEVICE void post() {
    softmax_.join_sums();
    arch::sync_wave();  // every lane has read the post before
    posted_softmax() = softmax_.state();
    arch::fence_proxy_async();
    shared_.posted[wave_].arrive();
  }

  /// Takes over the softmax state as the leader left it after `tile`, and starts adding that tile.
  MLA_DEVICE void start_following(unsigned tile) {
    const auto weights = arch::shared_operand<>::at(arch::address_of(&shared_.weights));
    shared_.posted[wave_].wait(static_cast<int>((tile - query_tiles_) % 2));
    const vec<float, 4> state = posted_softmax();
    softmax_.follow(state, [&](vec<float, 2> factors) { output_.rescale(factors); });
    output_.start(shared_.address_of(tile, tile_section::follower_half),
                  [&](int k) { return weights + (k * step * 2); });
  }

  [[nodiscard]] MLA_DEVICE vec<float, 4>& posted_softmax() const {
    return shared_.softmax[(8 * place_.wave) + (place_.lane / 4)];
  }

  Storage& shared_;
  Pieces& pieces_;
  arch::wgmma_layout place_ = arch::wgmma_layout::fresh();
  int wave_ = arch::wave_index() % 4;  // as in place_, but known to be uniform
  int half_ = arch::wave_index() / 4 % 2;
  unsigned posted_pieces_ = 0;
  unsigned query_tiles_ = 0;  // those of the ring's tiles that held a q, and so made no post
  unsigned first_tile_ = 0;   // of the latest piece's tokens
  unsigned end_tile_ = 0;
  softmax<Config> softmax_;
  float output_scale_ = 0.0F;
  held_query<Config, Storage> query_;
  output_half<Config> output_;
};

template <class Config>
struct loop : by_role<Config> {
 private:
  static constexpr tile requested = Config::sm_90a_tile;
  static constexpr bool widened = operands<Config>::widened;
  /// The products' operands take 208 registers, or 192 with no rope part, and cannot use the first 24.
  static constexpr int consumer_registers = widened ? 224 : 240;
  static constexpr int most_stages = operands<Config>::latent_width == 512 ? 2 : 3;
  static constexpr int stages = requested.stages != automatic ? requested.stages : most_stages;
  static_assert(
      stages >= 2 && stages <= most_stages,
      "An sm_90a tile must have at least two stages, and its stages must fit in 227 KiB of shared memory.");

 public:
  static constexpr tile shape{.tokens = tile_tokens, .rows = query_rows, .waves = 12, .stages = stages};
  static constexpr int threads = shape.waves * arch::wave_size;
  static constexpr int workgroups_per_cu = 1;
  /// Widened rows are slow to start, and the small tile is slow to widen them.
  static constexpr loop_costs costs{
      .granule_log2 = tile_tokens_log2,
      .piece = 416,
      .cut = 256,
      .least_share = widened ? 192 : 128,
      .small_tokens = widened ? 224 : 448,
      .headroom = !widened && operands<Config>::latent_width == 512 ? 6 : least_headroom};

  using storage = loop_storage<Config, clamp(stages, 2, most_stages)>;

  MLA_DEVICE static void prepare(storage& shared, int lane) {
    if (lane != 0) return;
    prepare_pieces(shared.pieces, threads);
    shared.prepare();
  }

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, const Pieces& pieces, Body body) {
    if (arch::wave_index() >= 8) {
      arch::setmaxnreg_dec<504 - (2 * consumer_registers)>();
      follow<std::conditional_t<widened, widening_producer<Config, storage>, producer<Config, storage>>>(
          shared, pieces, body);
      arch::cp_async_commit();  // the wait covers only closed batches
      arch::cp_async_wait<0>();
    } else {
      arch::setmaxnreg_inc<consumer_registers>();
      consumer<Config, storage, const Pieces>(shared, pieces).run(body);
    }
  }
};

}  // namespace mla::detail::sm90::wgmma_16bit
