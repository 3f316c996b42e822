// The math warps for 16 query rows, where the job is to keep up with memory and to add little latency.
//
// Two groups of four warps take the slices of each tile in turn, so one's products fill the other's waits.
// Within a group each warp owns a quarter of the columns (strips.hpp), for both products. So it widens each
// value once, keeps q in registers, and exchanges only partial scores: one barrier a step. The groups join at
// the end.
#pragma once

#include <cstdint>

#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/hopper/strips.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

/// Every array is indexed by thread last, so a warp's accesses are contiguous.
template <class Config, int StepSlices>
struct narrow_storage {
  /// [group][copy][8 tokens][thread]. A warp may be a step ahead of another, hence two copies.
  vec<float, 4> scores[2][2][2 * StepSlices][arch::warpgroup_size];
  /// What each thread hands to its twin in the other group.
  vec<float, 4> output[Config::latent / 64][2 * arch::warpgroup_size];
  vec<float, 2> softmax[2 * arch::warpgroup_size];
};

/// A step is `StepSlices` slices of 16 tokens.
template <class Config, class Storage, int StepSlices>
class narrow_math {
  using ops = operands<Config>;
  using latent_type = typename ops::latent_type;
  using rope_type = typename ops::rope_type;
  using shape = strip_shape<latent_type>;
  static constexpr int own_columns = Config::latent / 4;
  static constexpr int own_strips = own_columns / shape::values;
  static constexpr int rope_strips = Config::rope / strip_shape<rope_type>::values;
  using values = key_strips<Config, latent_type, own_strips>;
  using rope_keys = key_strips<Config, rope_type, 1>;

  /// [8 tokens][i]: row i / 2 of the lane's two, token i % 2 of its two.
  using step_scores = vec<float, 4>[2 * StepSlices];

 public:
  static constexpr int arrivals = 1;  // at a slice's `drained`

  MLA_DEVICE explicit narrow_math(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    load_query(args, piece);
    const logit_scale<Config> to_logit(args, power_of_two(ops::score_unit_exponent));
    const int seen_by_all = arch::uniform(visible_tokens(args, piece, 0));
    const int end = arch::uniform(piece.end);
    reset();

    MLA_NO_UNROLL
    for (int tile_start = arch::uniform(piece.begin); tile_start < end;
         tile_start += tile_tokens, ring_.advance()) {
      tile_notes<Config>& notes = shared_.notes[ring_.slot];
      MLA_NO_UNROLL
      for (int slice = group_ * StepSlices; slice < tile_slices; slice += 2 * StepSlices) {
        const int first = tile_start + (slice * slice_tokens);
        MLA_UNROLL
        for (int s = 0; s < StepSlices; ++s) notes.filled[slice + s].wait(ring_.lap);
        if (first >= end) {
          sync_group();
          release(notes, slice);
          continue;
        }

        values cached[StepSlices];
        token_notes tokens[StepSlices];
        MLA_UNROLL
        for (int s = 0; s < StepSlices; ++s) tokens[s] = score_slice(slice + s, s, cached[s]);
        MLA_UNROLL
        for (values& slice_values : cached) slice_values.transpose();
        sync_group();
        release(notes, slice);

        step_scores logits;
        gather_logits(to_logit, tokens, logits);
        if (min(first + (StepSlices * slice_tokens), end) > seen_by_all)
          mask_future(args, piece, first, logits);
        raise_maximum(logits);
        MLA_UNROLL
        for (int s = 0; s < StepSlices; ++s) accumulate(weights_of(logits, s, tokens[s]), cached[s]);
      }
    }
  }

  /// Each thread keeps its upper row, and gives the lower one to its twin, for whom that is the upper one.
  template <class Visit>
  MLA_DEVICE void for_each_output(const decode_args<Config>& args, const piece& piece, Visit visit) {
    const float scale = scale_or_one(args.cache.scale) * power_of_two(-ops::output_exponent);
    MLA_UNROLL
    for (softmax_row& row : softmax_) {
      row.sum += arch::shuffle_xor(row.sum, 1);
      row.sum += arch::shuffle_xor(row.sum, 2);
    }
    const int thread = arch::thread_index();
    const int twin = thread ^ arch::warpgroup_size;
    sync_twins();
    shared_.math.softmax[twin] = {softmax_[1].max, softmax_[1].sum};
    MLA_UNROLL
    for (int quad = 0; quad < own_columns / 16; ++quad)
      shared_.math.output[quad][twin] = output_quad(quad, 1);
    sync_twins();

    if (row(0) >= piece.rows) return;
    const vec<float, 2> other = shared_.math.softmax[thread];
    softmax_row total = softmax_[0];
    float mine = total.raise(other[0]);
    float theirs = arch::exp2(other[0] - total.max);
    total.sum += theirs * other[1];
    mine *= total.normaliser() * scale;
    theirs *= total.normaliser() * scale;

    const auto visit_quad = visit(row(0), total.lse());
    MLA_UNROLL
    for (int quad = 0; quad < own_columns / 16; ++quad) {
      vec<float, 4> sum = scaled(shared_.math.output[quad][thread], theirs);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) sum[i] += mine * output_quad(quad, 0)[i];
      visit_quad(output_column(quad), sum);
    }
  }

 private:
  /// What the lane needs to know of its four tokens of a slice, once the slice has been released.
  struct token_notes {
    float mask[4];
    float scale[4];  // where the format's scales go into the sums
  };

  /// The lane's upper or lower query row. The second group has them the other way round.
  [[nodiscard]] MLA_DEVICE int row(int lower) const { return (8 * (lower ^ group_)) + (lane_ / 4); }
  /// Its i-th token of a slice.
  [[nodiscard]] MLA_DEVICE int token(int i) const {
    return (8 * (i / 2)) + token_of_group((2 * (lane_ % 4)) + (i % 2));
  }

  [[nodiscard]] MLA_DEVICE int output_column(int quad) const {
    constexpr int run_quads = shape::run / 4;
    return (wave_ * own_columns) + (quad / run_quads * shape::values) + (lane_ % 4 * shape::run) +
           (quad % run_quads * 4);
  }

  [[nodiscard]] MLA_DEVICE vec<float, 4> output_quad(int quad, int lower) const {
    constexpr int run_quads = shape::run / 4;
    vec<float, shape::run> run;
    MLA_UNROLL
    for (int i = 0; i < shape::run; ++i)
      run[shape::value(i / 2, i % 2)] = output_[quad / run_quads][i / 2][(2 * lower) + (i % 2)];
    const int first = quad % run_quads * 4;
    return {run[first], run[first + 1], run[first + 2], run[first + 3]};
  }

  MLA_DEVICE void sync_group() const { arch::sync_threads<arch::warpgroup_size>(1 + group_); }
  MLA_DEVICE void sync_twins() const { arch::sync_threads<2 * arch::wave_size>(3 + wave_); }

  /// After a barrier of the group.
  MLA_DEVICE void release(tile_notes<Config>& notes, int slice) const {
    if (const int thread = arch::thread_index() % arch::warpgroup_size; thread < StepSlices)
      notes.drained[slice + thread].arrive();
  }

  MLA_DEVICE void load_query(const decode_args<Config>& args, const piece& piece) {
    const typename Config::query* latent[2] = {};
    const typename Config::query* rope[2] = {};
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      if (row(lower) >= piece.rows) continue;
      const query_row place = query_row_of(args, piece, row(lower));
      latent[lower] = args.q.latent.row(place.token, place.head) + (wave_ * own_columns);
      if (has_rope()) rope[lower] = args.q.rope.row(place.token, place.head) + rope_column();
    }
    const auto latent_words = latent_query_.load(latent);
    const auto rope_words = rope_query_.load(rope);
    latent_query_.convert(latent_words);
    rope_query_.convert(rope_words);
  }

  [[nodiscard]] MLA_DEVICE bool has_rope() const { return rope_strips == 4 || wave_ < rope_strips; }
  [[nodiscard]] MLA_DEVICE int rope_column() const { return wave_ * strip_shape<rope_type>::values; }

  MLA_DEVICE void reset() {
    MLA_UNROLL
    for (softmax_row& state : softmax_) state = {};
    MLA_UNROLL
    for (int i = 0; i < own_strips * shape::pairs; ++i) output_[i / shape::pairs][i % shape::pairs] = {};
  }

  /// Loads the warp's columns of a slice, and leaves their part of the scores in place `s` of the exchange.
  MLA_DEVICE token_notes score_slice(int slice, int s, values& keys) {
    const tile_notes<Config>& notes = shared_.notes[ring_.slot];
    const int first = slice * slice_tokens;
    const arch::shared_address start =
        arch::address_of(&shared_.tiles[ring_.slot]) + (first * arch::block_row_bytes);
    const auto load = [&](auto& strips, int offset, [[maybe_unused]] int column) {
      strips.load(start + offset);
      if constexpr (ops::scales_values) {
        const int token = first + token_of_group(lane_ / 4);
        const int block = column / ops::scale_block;
        strips.apply_scales({notes.scales(token) + block, notes.scales(token + 8) + block});
      }
    };

    token_notes tokens{};
    vec<float, 4> sums[2] = {};
    if constexpr (!ops::scales_sums) score_rope(load, sums);
    load(keys, latent_offset_, wave_ * own_columns);
    keys.score(latent_query_, sums);
    if constexpr (ops::scales_sums) {
      MLA_UNROLL
      for (int i = 0; i < 4; ++i)
        tokens.scale[i] = notes.scales(first + token(i))[wave_ * own_columns / ops::scale_block];
      MLA_UNROLL
      for (int i = 0; i < 8; ++i)
        sums[i / 4][i % 4] *= tokens.scale[(i / 4 * 2) + (i % 2)] * power_of_two(-ops::score_exponent);
      score_rope(load, sums);
    }
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      shared_.math.scores[group_][copy_][(2 * s) + half][arch::thread_index() % arch::warpgroup_size] =
          sums[half];
    }
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) tokens.mask[i] = notes.mask[first + token(i)];
    return tokens;
  }

  template <class Load>
  MLA_DEVICE void score_rope(Load load, vec<float, 4> (&sums)[2]) const {
    if (!has_rope()) return;
    rope_keys rope;
    load(rope, rope_offset_, Config::latent + rope_column());
    rope.score(rope_query_, sums);
  }

  /// Every warp adds the four parts in the same order, so all of them get the same bits.
  MLA_DEVICE void gather_logits(const logit_scale<Config>& to_logit, const token_notes (&tokens)[StepSlices],
                                step_scores& logits) {
    MLA_UNROLL
    for (int n = 0; n < 2 * StepSlices; ++n) {
      vec<float, 4> parts[4];
      MLA_UNROLL
      for (int w = 0; w < 4; ++w)
        parts[w] = shared_.math.scores[group_][copy_][n][(w * arch::wave_size) + lane_];
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float dot = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
        logits[n][i] = to_logit(dot, tokens[n / 2].mask[(2 * (n % 2)) + (i % 2)]);
      }
    }
    copy_ ^= 1;
  }

  MLA_DEVICE void mask_future(const decode_args<Config>& args, const piece& piece, int first,
                              step_scores& logits) const {
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const int visible = visible_tokens(args, piece, row(lower)) - first;
      MLA_UNROLL
      for (int i = 0; i < 4 * StepSlices; ++i) {
        // Added, so that the NaN of a corrupt entry stays.
        if ((i / 4 * slice_tokens) + token(i % 4) >= visible)
          logits[i / 2][(2 * lower) + (i % 2)] += -infinity;
      }
    }
  }

  MLA_DEVICE void raise_maximum(const step_scores& logits) {
    float largest[2] = {softmax_[0].max, softmax_[1].max};
    MLA_UNROLL
    for (int i = 0; i < 8 * StepSlices; ++i)
      largest[i / 2 % 2] = arch::fmax(largest[i / 2 % 2], logits[i / 4][i % 4]);
    if (!arch::any(largest[0] > softmax_[0].max || largest[1] > softmax_[1].max)) return;

    float factors[2];
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const float of_two = arch::fmax(largest[lower], arch::shuffle_xor(largest[lower], 1));
      factors[lower] = softmax_[lower].raise(arch::fmax(of_two, arch::shuffle_xor(of_two, 2)));
    }
    MLA_UNROLL
    for (int i = 0; i < 4 * own_strips * shape::pairs; ++i)
      output_[i / 4 / shape::pairs][i / 4 % shape::pairs][i % 4] *= factors[i / 2 % 2];
  }

  /// The probabilities of slice `s` of the step. They lie in the lanes as an A operand must.
  MLA_DEVICE vec<std::uint32_t, 4> weights_of(const step_scores& logits, int s,
                                              [[maybe_unused]] const token_notes& tokens) {
    vec<std::uint32_t, 4> weights;
    MLA_UNROLL
    for (int word = 0; word < 4; ++word) {
      float pair[2];
      MLA_UNROLL
      for (int i = 0; i < 2; ++i) {
        float scale = power_of_two(ops::weight_exponent);
        if constexpr (ops::scales_sums) scale *= tokens.scale[(word / 2 * 2) + i];
        pair[i] = softmax_[word % 2].add(logits[(2 * s) + (word / 2)][(word % 2 * 2) + i]) * scale;
      }
      weights[word] = arch::pack<typename ops::type>(pair[0], pair[1]);
    }
    return weights;
  }

  MLA_DEVICE void accumulate(const vec<std::uint32_t, 4>& weights, const values& cached) {
    MLA_UNROLL
    for (int strip = 0; strip < own_strips; ++strip) {
      MLA_UNROLL
      for (int j = 0; j < shape::pairs; ++j) {
        arch::warp_product<typename ops::type>(output_[strip][j], weights, cached.pair[0][strip][j],
                                               cached.pair[1][strip][j]);
      }
    }
  }

  Storage& shared_;
  int lane_ = arch::thread_index() % arch::wave_size;
  int wave_ = arch::wave_index() % 4;
  int group_ = arch::wave_index() / 4;
  int latent_offset_ = values::own_offset(wave_ * own_strips * shape::bytes);
  int rope_offset_ = rope_keys::own_offset(ops::latent_bytes + (wave_ * strip_shape<rope_type>::bytes));
  ring_position<Storage::stages> ring_;
  int copy_ = 0;

  query_strips<Config, latent_type, own_strips> latent_query_;
  query_strips<Config, rope_type, 1> rope_query_;
  softmax_row softmax_[2];
  vec<float, 4> output_[own_strips][shape::pairs];
};

}  // namespace mla::detail::hopper
