// Keeps memory busy while the scheduler and the main loop start up, which takes two microseconds.
//
// It guesses that the batch gets the aligned layout, and brings the first rows of that guess into L2. Nothing
// depends on the guess: where it is wrong, the rows are some other workgroup's, and wait in L2 for that one.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/format/format.hpp"
#include "mla/schedule/line.hpp"

namespace mla::detail {

inline constexpr int prefetch_waves = 4;

/// The row of one of their threads. Its entry is asked for before the scheduler's barrier and used after it,
/// so that the barrier waits for no load.
template <class Config>
class guessed_row {
 public:
  MLA_DEVICE void look_up(const decode_args<Config>& args, const schedule_plan& plan, int wave) {
    const tiling& tiles = plan.expected;
    const int team = quick_ceil_div(arch::workgroup_index() + 1, tiles.team_size) - 1;
    const int member = arch::workgroup_index() - (team * tiles.team_size);
    const int group = quick_ceil_div(team + 1, plan.guessed_parts) - 1;
    const int index = group * plan.guessed_requests;
    if (index >= args.batch) return;

    const auto reader = reader_of(args);
    const request guessed{.tokens = reader.list(reader.words(index), index)};
    const int part_tokens =
        max(quick_ceil_div(granules_of(plan, guessed), plan.guessed_parts), tiles.least_range)
        << plan.granule_log2;
    const int first = (team - (group * plan.guessed_parts)) * part_tokens;
    // The lanes of a wave prefetch one after another, so neighbouring rows go to different waves.
    const int number = (arch::fresh_lane() * prefetch_waves) + wave;
    const int stride = clamp(part_tokens / 64, 1, widest_prefetch_stride);
    token_ = first + (((number * tiles.team_size) + member) * stride);
    if (number < prefetched_bytes / layout::bytes) end_ = min(first + part_tokens, guessed.tokens.length);
    tokens_ = guessed.tokens;
    entry_ = reader.entry(tokens_, token_, end_);
    if constexpr (decltype(reader)::has_holes) {
      // trim_holes() is about to wait for these.
      const int last = min(first + part_tokens, guessed.tokens.length) - 1 - arch::fresh_lane();
      if (wave == 0 && last >= first) arch::touch(reader.entry_address(tokens_, last));
    }
  }

  MLA_DEVICE void prefetch(const decode_args<Config>& args) const {
    const auto reader = reader_of(args);
    const row_location row = reader.locate(tokens_, entry_, token_, end_);
    const row_source source = reader.source(row);
    const int bytes = row.extra ? row_layout<extra_config<Config>>::latent_bytes : layout::latent_bytes;
    if (source.state == row_state::present)
      arch::prefetch_parts(source.latent, bytes, source.rope, layout::rope_bytes);
  }

 private:
  using layout = row_layout<Config>;

  token_list tokens_;
  int token_ = 0;
  int end_ = 0;
  std::int32_t entry_ = 0;
};

}  // namespace mla::detail
