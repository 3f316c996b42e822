// The loop for 16 and 32 query rows, which must keep up with memory and finish soon after it.
//
// Eight warps work on each tile together, and divide it differently in each of three phases: by slices of the
// row to score it (scores.hpp), by query rows for the softmax (softmax.hpp), and by output columns to
// accumulate it (values.hpp). At 16 rows, eight more take over the scoring, so that a warp scheduler has four
// warps to hide the widening of the cache behind. The products are the warps' own: at this height wgmma is no
// faster.
#pragma once

#include "mla/mainloop/sm90/mma/formats.hpp"
#include "mla/mainloop/sm90/mma/scores.hpp"
#include "mla/mainloop/sm90/mma/softmax.hpp"
#include "mla/mainloop/sm90/mma/values.hpp"
#include "mla/mainloop/sm90/pipeline.hpp"

namespace mla::detail::sm90::mma {

template <class Config, class Storage, int Rows, role Role>
class consumer {
  using exchange = score_exchange<Config, Rows>;
  static constexpr bool scores = Role != role::accumulator;
  static constexpr bool accumulates = Role != role::scorer;
  static constexpr role last_reader = decltype(exchange::source)::last_reader;  // of a stage
  /// Warps that have both roles, and pass on nothing but scores, are kept in order by the softmax's barrier.
  static constexpr bool waits_for_exchange = Role != role::both || last_reader == role::scorer;

 public:
  /// The scales are read only here, since a load waits behind all the rows that are in flight.
  MLA_DEVICE consumer(Storage& shared, const decode_args<Config>& args)
      : shared_(shared), to_logit_(args, power_of_two(-exponents<Config>::score)) {
    if constexpr (accumulates)
      shared.consumers.output_scale = reader_of(args).scale() * power_of_two(-exponents<Config>::output);
  }

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    if constexpr (accumulates) {
      softmax_.start(args, piece);
      output_.clear();
    }
    if constexpr (scores) take_query();

    MLA_NO_UNROLL
    for (int first = begin; first < end; first += tile_tokens, ring_.advance(), exchanges_.advance()) {
      const bool two_halves = first + half_tokens < end;
      if constexpr (scores || last_reader == role::accumulator) header().full.wait(ring_.lap);
      if constexpr (scores) score(two_halves);
      if constexpr (accumulates) accumulate(first, two_halves);
    }

    if constexpr (accumulates) {
      if (begin >= end)
        sync();  // with no tile, nothing else keeps these totals from overtaking the last ones' readers
      softmax_.finish(shared_.consumers.totals, shared_.consumers.output_scale);
      sync();
    }
  }

  template <class Visit>
  MLA_DEVICE void for_each_output([[maybe_unused]] const piece& piece, [[maybe_unused]] Visit visit) {
    if constexpr (accumulates) output_.hand_out(shared_.consumers.totals, arch::uniform(piece.rows), visit);
  }

 private:
  MLA_DEVICE static void sync() { arch::bar_sync<role_threads>(1); }
  [[nodiscard]] MLA_DEVICE const cache_tile<Config>& tile() const { return shared_.tiles[ring_.slot]; }
  [[nodiscard]] MLA_DEVICE stage_header<Config>& header() const { return shared_.headers[ring_.slot]; }
  [[nodiscard]] MLA_DEVICE exchange& exchanged() const {
    return shared_.consumers.exchanges[exchanges_.slot];
  }

  MLA_DEVICE void take_query() {
    shared_.consumers.query.full.wait(queries_);
    scorer_.load_query(shared_.consumers.query);
    shared_.consumers.query.empty.arrive();
    queries_ ^= 1;
  }

  MLA_DEVICE void score(bool two_halves) {
    if constexpr (waits_for_exchange) exchanged().empty.wait(exchanges_.lap ^ 1);
    if (two_halves || scorer_.half() == 0) {
      scorer_.score(exchanged(), tile(), header());
    } else {
      scorer_.skip(exchanged());
    }
    exchanged().full.arrive();
    if constexpr (last_reader == role::scorer) header().empty.arrive();
  }

  MLA_DEVICE void accumulate(int first, bool two_halves) {
    exchanged().full.wait(exchanges_.lap);
    softmax_.weigh(exchanged(), header(), to_logit_, first);
    sync();
    output_.rescale(exchanged());
    MLA_NO_UNROLL
    for (int half = 0; half < (two_halves ? 2 : 1); ++half) output_.accumulate(exchanged(), tile(), half);
    if constexpr (waits_for_exchange) exchanged().empty.arrive();
    if constexpr (last_reader == role::accumulator) header().empty.arrive();
  }

  Storage& shared_;
  logit_scale<Config> to_logit_;
  ring_position<Storage::stages> ring_;
  ring_position<Role == role::both ? 1 : 2> exchanges_;
  int queries_ = 0;  // their parity
  slice_scorer<Config, Rows> scorer_;
  softmax<Config, Rows> softmax_;
  output_columns<Config, Rows> output_;
};

/// The consumers, as `pipeline` needs them described.
template <class Config, int Rows, bool MaySplit = true>
struct roles {
  /// Whether scorers and accumulators are different warps. Among so many, a warp has registers for one band
  /// of one term of q. Where the producer widens the rows, it has more need of the warps.
  static constexpr bool split =
      MaySplit && !operands<Config>::widened && Rows * operands<Config>::query_terms == band_rows;
  static constexpr int rows = Rows;
  static constexpr int waves =
      ((split ? 2 : 1) * role_waves) + (MaySplit && Rows == band_rows && operands<Config>::widened ? 8 : 4);
  using storage = consumer_storage<Config, Rows, split ? 2 : 1>;
  static constexpr int arrivals = role_threads;
  /// The reduce kernel starts beside the split roles as they end, for which it needs a little.
  static constexpr int reserved_bytes = split && !block_scales<Config>::value_source::widened ? 2560 : 1280;
  static constexpr int producer_registers = Rows * operands<Config>::query_terms == band_rows ? 0 : 72;
  /// A piece and a cut each cost about a microsecond, more with more rows, whatever a token's size.
  static constexpr loop_costs costs{.granule_log2 = 4, .piece = 128, .cut = 4 * rows, .least_share = 64};
  static constexpr slow_start start{};

  template <class Storage, class Pieces, class Body>
  MLA_DEVICE static void run(Storage& shared, [[maybe_unused]] int wave, const Pieces& pieces, Body& body) {
    if constexpr (!split) {
      if constexpr (producer_registers != 0) arch::setmaxnreg_inc<216>();
      follow<consumer<Config, Storage, Rows, role::both>>(shared, pieces, body, pieces.call.args());
    } else if (wave >= role_waves) {
      follow<consumer<Config, Storage, Rows, role::scorer>>(shared, pieces, body, pieces.call.args());
    } else {
      follow<consumer<Config, Storage, Rows, role::accumulator>>(shared, pieces, body, pieces.call.args());
    }
  }
};

/// A second term of q doubles its registers, which leaves room for one band.
template <class Config, int Rows>
inline constexpr bool fits =
    Rows * operands<Config>::query_terms <= 32 && fitting_stages<Config, roles<Config, Rows>> >= 2;

template <class Config, int Rows>
using loop = pipeline<Config, roles<Config, Rows>>;

/// With the twelve warps of every taller loop.
template <class Config>
using small_loop = pipeline<Config, roles<Config, band_rows, false>>;

}  // namespace mla::detail::sm90::mma
