// What a consumer of the wgmma_fp8 loop does at either precision: it follows the ring, takes in a piece's q,
// and hands out the output.
#pragma once

#include "mla/mainloop/sm90/wgmma_fp8/output.hpp"
#include "mla/mainloop/softmax.hpp"

namespace mla::detail::sm90::wgmma_fp8 {

template <class Config, class Storage, int Rows>
class consumer_base {
 protected:
  using position = ring_position<Storage::stages>;

  MLA_DEVICE explicit consumer_base(Storage& shared) : shared_(shared) {}

  [[nodiscard]] MLA_DEVICE int warpgroup() const { return wave_ / 4; }
  /// Whether this thread stands for the row with its number.
  [[nodiscard]] MLA_DEVICE bool has_row() const { return wave_ < Rows / arch::wave_size; }
  [[nodiscard]] MLA_DEVICE stage_header<Config>& header(position at) const {
    return shared_.headers[at.slot];
  }
  [[nodiscard]] MLA_DEVICE scratch_values<Rows>& scratch() const { return shared_.consumers.scratch; }

  /// On an mbarrier, because compute-sanitizer's racecheck loses track of a named barrier here. The calls
  /// come in pairs, with the parities 0 and 1.
  MLA_DEVICE void sync_consumers(int parity) const {
    shared_.consumers.both.arrive();
    shared_.consumers.both.wait(parity);
  }

  MLA_DEVICE void wait_until_full(position at) const { header(at).full.wait(at.lap); }
  MLA_DEVICE void wait_until_empty(position at) const { header(at).empty.wait(at.lap); }

  /// Puts q and what its rows see into shared memory. Threads that have a row also call reset_row().
  template <class ResetRow>
  [[nodiscard]] MLA_DEVICE logit_scale<Config> start(const decode_args<Config>& args, const piece& piece,
                                                     ResetRow reset_row) const {
    const float output_scale = reader_of(args).scale();
    const logit_scale<Config> unscaled(args, 1.0F);
    const float unit = stage_query(args, piece);
    if (const int row = arch::fresh_thread(); has_row()) {
      const visible_tokens first_row = visible_to_row(args, piece, 0);
      if (wave_ == 0) {
        shared_.consumers.visible.first_row = first_row;
        shared_.consumers.output_scale = output_scale;
      }
      reset_row();
      shared_.consumers.visible.more[row] =
          static_cast<std::uint8_t>(visible_to_row(args, piece, row).from(first_row.end).end);
    }
    if constexpr (copies_query<Config>) arch::cp_async_wait<0>();
    arch::fence_proxy_async();
    sync_consumers(1);
    return unscaled.times(unit);
  }

  /// For a row whose output is in units of 2^exponent.
  MLA_DEVICE void set_total(int row, const softmax_row& total, int exponent) const {
    scratch().normaliser[row] = total.normaliser() * power_of_two(-exponent) * shared_.consumers.output_scale;
    scratch().lse[row] = total.lse();
  }

  template <class Visit>
  MLA_DEVICE void hand_out(const piece& piece, const accumulator<Rows> (&output)[output_tiles_of<Config>],
                           Visit& visit) const {
    const staged_output<Config, Rows> staging(shared_.consumers.rows, warpgroup());
    const int rows = arch::uniform(piece.rows);
    MLA_NO_UNROLL
    for (int first = 0; first < rows; first += Rows / 2) {
      if (first == 0) {
        staging.template store<0>(output);
      } else {
        staging.template store<1>(output);
      }
      sync_consumers(0);
      staging.hand_out(first, rows, scratch().normaliser, scratch().lse, visit);
      sync_consumers(1);
    }
  }

  Storage& shared_;
  int wave_ = arch::wave_index();
  position ring_;  // of the next tile to be accumulated

 private:
  /// Returns what the scores must be multiplied by.
  [[nodiscard]] MLA_DEVICE float stage_query(const decode_args<Config>& args, const piece& piece) const {
    if constexpr (copies_query<Config>) {
      copy_query<Config, Rows>(args, piece, shared_.consumers.rows.query);
      sync_consumers(0);
      return 1.0F;
    } else {
      query_part<Config, Rows> query(args, piece);
      scratch().query_exponents[wave_] = query.largest_exponent();
      sync_consumers(0);
      return query.store(shared_.consumers.rows.query,
                         arch::wave_max(scratch().query_exponents[arch::fresh_lane() % consumer_waves]));
    }
  }
};

}  // namespace mla::detail::sm90::wgmma_fp8
