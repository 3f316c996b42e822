// The loop for 16 and 32 query rows, which must keep up with memory and finish soon after it.
//
// Eight warps work on each tile together, and divide it differently in each of three phases: by slices of the
// row to score it (scores.hpp), by query rows for the softmax (softmax.hpp), and by output columns to
// accumulate it (values.hpp). At 16 rows, eight more take over the scoring and as a rule the softmax, so that
// a warp scheduler has four warps to hide the widening of the cache behind. The products are the warps' own:
// at this height wgmma is no faster.
#pragma once

#include "mla/mainloop/sm90/mma/fold.hpp"
#include "mla/mainloop/sm90/mma/formats.hpp"
#include "mla/mainloop/sm90/mma/scores.hpp"
#include "mla/mainloop/sm90/mma/softmax.hpp"
#include "mla/mainloop/sm90/mma/values.hpp"
#include "mla/mainloop/sm90/pipeline.hpp"

namespace mla::detail::sm90::mma {

/// Where the roles are split. The accumulators then have the time and the registers to fold.
template <class Config>
inline constexpr bool scorers_weigh = block_scales<Config>::value_source::weigher == role::scorer;

template <class Config, class Storage, int Rows, role Role>
class consumer {
  using exchange = score_exchange<Config, Rows>;
  using source = decltype(exchange::source);
  static constexpr bool scores = Role != role::accumulator;
  static constexpr bool weighs = Role == role::both || Role == source::weigher;
  static constexpr bool accumulates = Role != role::scorer;
  static constexpr bool folds = Role != role::both && scorers_weigh<Config>;
  /// Warps that have both roles, and pass on nothing but scores, are kept in order by their barriers.
  static constexpr bool waits_for_exchange = Role != role::both || source::last_reader == role::scorer;

 public:
  /// The scales are read only here, since a load waits behind all the rows that are in flight.
  MLA_DEVICE consumer(Storage& shared, const decode_args<Config>& args)
      : shared_(shared), to_logit_(args, power_of_two(-exponents<Config>::score)) {
    if constexpr (weighs)
      shared.consumers.output_scale = reader_of(args).scale() * power_of_two(-exponents<Config>::output);
  }

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const int begin = arch::uniform(piece.begin);
    const int end = arch::uniform(piece.end);
    if constexpr (weighs) softmax_.start(args, piece);
    if constexpr (scores) take_query();

    if constexpr (!folds) {
      attend_to(begin, end);
    } else if constexpr (scores) {
      for_each_part(piece, [] {});
    } else if (arch::uniform(piece.fold_tokens) != 0) [[unlikely]] {
      output_fold<Config, Rows> fold(shared_.consumers.run);
      for_each_part(piece, [&] { fold.add(output_); });
      fold.finish(output_);
    } else {
      attend_to(begin, end);  // apart from the fold, whose sums would crowd its registers
    }
  }

  template <class Visit>
  MLA_DEVICE void for_each_output([[maybe_unused]] const piece& piece, [[maybe_unused]] Visit visit) {
    if constexpr (accumulates) output_.hand_out(arch::uniform(piece.rows), visit);
  }

 private:
  MLA_DEVICE static void sync() { arch::bar_sync<role_threads>(1); }
  [[nodiscard]] MLA_DEVICE const cache_tile<Config>& tile() const { return shared_.tiles[ring_.slot]; }
  [[nodiscard]] MLA_DEVICE stage_header<Config>& header() const { return shared_.headers[ring_.slot]; }
  [[nodiscard]] MLA_DEVICE exchange& exchanged() const {
    return shared_.consumers.exchanges[exchanges_.slot];
  }

  /// A piece with no tokens is one part. It is read anew for each, which spares registers.
  template <class After>
  MLA_DEVICE void for_each_part(const piece& piece, After after) {
    int first = arch::uniform(piece.begin);
    MLA_NO_UNROLL
    do {
      const int end =
          arch::uniform(piece.fold_tokens == 0 ? piece.end : min(first + piece.fold_tokens, piece.end));
      attend_to(first, end);
      after();
      first = end;
    } while (first < arch::uniform(piece.end));
  }

  /// Starts afresh, and leaves the result in `output_`.
  MLA_DEVICE void attend_to(int begin, int end) {
    if constexpr (weighs) softmax_.clear();
    if constexpr (accumulates) output_.clear();
    MLA_NO_UNROLL
    for (int first = begin; first < end; first += tile_tokens, ring_.advance(), exchanges_.advance()) {
      const bool two_halves = first + half_tokens < end;
      if constexpr (scores || source::last_reader == role::accumulator) header().full.wait(ring_.lap);
      if constexpr (scores) score(two_halves);
      hand_over<scores, weighs>();
      if constexpr (weighs) softmax_.weigh(exchanged(), header(), to_logit_, first);
      hand_over<weighs, accumulates>();
      if constexpr (accumulates) accumulate(two_halves);
    }
    share_totals();
  }

  /// Between two phases of a tile, of which this warp has the first, the second, both or neither.
  template <bool HasFirst, bool HasSecond>
  MLA_DEVICE void hand_over() const {
    if constexpr (HasFirst && HasSecond) {
      sync();
    } else if constexpr (HasFirst) {
      exchanged().full.arrive();
    } else if constexpr (HasSecond) {
      exchanged().full.wait(exchanges_.lap);
    }
  }

  MLA_DEVICE void take_query() {
    shared_.consumers.query.full.wait(parities_ & 1);
    scorer_.load_query(shared_.consumers.query);
    shared_.consumers.query.empty.arrive();
    parities_ ^= 1;
  }

  MLA_DEVICE void score(bool two_halves) {
    if constexpr (waits_for_exchange) exchanged().empty.wait(exchanges_.lap ^ 1);
    if (two_halves || scorer_.half() == 0) {
      scorer_.score(exchanged(), tile(), header());
    } else {
      scorer_.skip(exchanged());
    }
    if constexpr (source::last_reader == role::scorer) header().empty.arrive();
  }

  MLA_DEVICE void accumulate(bool two_halves) {
    output_.rescale(exchanged());
    MLA_NO_UNROLL
    for (int half = 0; half < (two_halves ? 2 : 1); ++half) output_.accumulate(exchanged(), tile(), half);
    if constexpr (waits_for_exchange) exchanged().empty.arrive();
    if constexpr (source::last_reader == role::accumulator) header().empty.arrive();
  }

  MLA_DEVICE void share_totals() {
    row_totals<Rows>& totals = shared_.consumers.totals;
    if constexpr (weighs && accumulates) {
      sync();  // with no tile, nothing else keeps these totals from overtaking the last ones' readers
      softmax_.finish(totals, shared_.consumers.output_scale);
      sync();
      output_.take(totals);
    } else if constexpr (weighs) {
      totals.empty.wait((parities_ >> 1) ^ 1);
      softmax_.finish(totals, shared_.consumers.output_scale);
      totals.full.arrive();
      parities_ ^= 2;
    } else if constexpr (accumulates) {
      totals.full.wait(parities_ >> 1);
      output_.take(totals);
      totals.empty.arrive();
      parities_ ^= 2;
    }
  }

  Storage& shared_;
  logit_scale<Config> to_logit_;
  ring_position<Storage::stages> ring_;
  ring_position<Role == role::both ? 1 : 2> exchanges_;
  int parities_ = 0;  // of the queries, and above that of the totals. A scorer has one register for both.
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
  static constexpr bool folds = split && scorers_weigh<Config>;
  using storage = consumer_storage<Config, Rows, split ? 2 : 1, folds>;
  static constexpr int arrivals = role_threads;
  static constexpr int reserved_bytes = scheduler_shared_bytes + (piece_slots * sizeof(piece_slot));
  /// A launch gives twelve warps 168 registers each, and sixteen 128. Scorers that pass on values need the
  /// most.
  static constexpr int producer_registers = [] {
    if (waves == 16) return 104;
    if (Rows * operands<Config>::query_terms == band_rows) return 0;
    return block_scales<Config>::value_source::widened ? 56 : 72;
  }();
  static constexpr int consumer_registers =
      waves == 16 ? 256 - producer_registers : (504 - producer_registers) / 2;
  /// Shorter rows, and those that take more work to convert, keep a CU busy at its share of the bandwidth.
  static constexpr bool waits_for_memory = [] {
    using ops = operands<Config>;
    using stored = typename ops::latent_type;
    const bool is_plain = !ops::widened && ops::scales != scale_kind::exact && ops::query_terms == 1;
    return is_plain && ops::bytes >= 576 && (sizeof(stored) == 2 || (fp8_float<stored> && Rows == band_rows));
  }();
  static constexpr int headroom = [] {
    if (!waits_for_memory) return least_headroom;
    if (std::is_same_v<typename operands<Config>::latent_type, fp8_e4m3fnuz>)
      return 2;  // no conversion units
    return Rows == band_rows ? 6 : 5;
  }();
  /// A piece and a cut each cost about a microsecond, more with more rows, whatever a token's size.
  static constexpr loop_costs costs{.granule_log2 = tile_tokens_log2,
                                    .piece = 128,
                                    .cut = 4 * rows,
                                    .least_share = 64,
                                    .folds = folds,
                                    .small_tokens = 384,
                                    .headroom = headroom};
  static constexpr slow_start start{};
  static constexpr bool is_bound_by_products = !waits_for_memory;

  template <class Storage, class Pieces, class Body>
  MLA_DEVICE static void run(Storage& shared, [[maybe_unused]] int wave, const Pieces& pieces, Body& body) {
    if constexpr (!split) {
      if constexpr (producer_registers != 0) arch::setmaxnreg_inc<consumer_registers>();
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
