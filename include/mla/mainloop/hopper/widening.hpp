// The math warps for 64 query rows, where the job is to keep the matrix units busy.
//
// The rows are the tall side of both products, and the cache, as 16-bit values, is their B operand:
//
//   scores [64 rows, 64 tokens]  = q cache^T
//   output [64 rows, latent]    += weights cache
//
// One warpgroup scores a tile and posts its probabilities. Two others each accumulate half of the output's
// columns, while the first goes on to the next tile.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/mainloop/hopper/pipeline.hpp"
#include "mla/mainloop/hopper/query.hpp"
#include "mla/mainloop/hopper/ring.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::hopper {

inline constexpr int widening_rows = 64;

/// Block scales and a second term of q would need more shared memory than there is.
template <class Config>
inline constexpr bool has_widening_loop =
    operands<Config>::scale_count == 0 && operands<Config>::query_terms == 1;

template <class Config>
struct widening_storage {
  query_operand<Config, widening_rows> query;
  // What the scorer posts: for each tile the first two, and at the end of a piece the last two.
  alignas(1024) unsigned char weights[widening_rows * arch::block_row_bytes];
  float factor[widening_rows];  // for all that was accumulated so far
  float lse[widening_rows];
  arch::mbarrier posted;
  arch::mbarrier taken;

  MLA_DEVICE void prepare() {
    posted.init(arch::warpgroup_size);
    taken.init(2 * arch::warpgroup_size);
  }
};

/// A thread's place in the scores and the output; see arch/nvidia/wgmma.hpp.
struct widening_place {
  int lane = arch::thread_index() % arch::wave_size;
  int wave = arch::thread_index() / arch::wave_size % 4;

  [[nodiscard]] MLA_DEVICE int row(int lower) const { return (16 * wave) + (8 * lower) + (lane / 4); }
  [[nodiscard]] MLA_DEVICE int column(int index) const {
    return (8 * (index / 4)) + (2 * (lane % 4)) + (index % 2);
  }
  MLA_DEVICE static constexpr int is_lower(int index) { return index / 2 % 2; }

  /// This lane's address in a block of [64 rows, 64] when the warp moves the k-th A operand of its rows.
  [[nodiscard]] MLA_DEVICE int operand_offset(int k) const {
    return arch::swizzled((16 * wave) + (lane % 16), (2 * k) + (lane / 16));
  }
};

template <class Config, class Storage>
class widening_scorer {
  using ops = operands<Config>;
  using fragment = float[tile_tokens / 2];
  static constexpr int block_steps = block_values / step;
  /// Shared memory is as busy as the matrix units, so as much of q as fits stays in registers.
  static constexpr int held_steps = 4;

 public:
  MLA_DEVICE explicit widening_scorer(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& args, const piece& piece) {
    const logit_scale<Config> to_logit(args, power_of_two(ops::score_unit_exponent));
    const float output_scale = scale_or_one(args.cache.scale) * power_of_two(-ops::output_exponent);
    load_query(args, piece);
    const int visible[2] = {visible_tokens(args, piece, place_.row(0)),
                            visible_tokens(args, piece, place_.row(1))};
    const int end = arch::uniform(piece.end);
    softmax_row softmax[2];

    MLA_NO_UNROLL
    for (int first = arch::uniform(piece.begin); first < end; first += tile_tokens, ring_.advance()) {
      tile_notes<Config>& notes = shared_.notes[ring_.slot];
      fragment scores;
      score(notes, scores);
      MLA_UNROLL
      for (int i = 0; i < tile_tokens / 2; ++i) scores[i] = to_logit(scores[i], notes.mask[place_.column(i)]);
      if (arch::any(min(first + tile_tokens, end) > visible[0])) mask_future(visible, first, scores);
      const vec<float, 2> factors{raise_maximum(softmax[0], scores, 0), raise_maximum(softmax[1], scores, 1)};
      MLA_UNROLL
      for (int i = 0; i < tile_tokens / 2; ++i)
        scores[i] = softmax[widening_place::is_lower(i)].add(scores[i]);
      post([&] { store_weights(scores, factors); });
    }
    post([&] { store_totals(softmax, output_scale); });
  }

  /// The accumulators hand out the output.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& /*piece*/, Visit /*visit*/) {}

 private:
  MLA_DEVICE void load_query(const decode_args<Config>& args, const piece& piece) {
    auto& query = shared_.math.query;
    arch::sync_wave();  // after an empty piece, nothing else comes between reading q and writing the next
    MLA_NO_UNROLL
    for (int first = 0; first < 16; first += 4) {
      stage_query_row<true, 8>(query, args, piece, (16 * place_.wave) + first + (place_.lane / 8));
    }
    arch::publish_to_products();
    arch::sync_threads<arch::warpgroup_size>(1);
    MLA_UNROLL
    for (int k = 0; k < held_steps; ++k) {
      held_[k] = arch::load_matrices(arch::address_of(query.blocks[0][k / block_steps]) +
                                     place_.operand_offset(k % block_steps));
    }
  }

  MLA_DEVICE void score(tile_notes<Config>& notes, fragment& scores) const {
    constexpr int section_steps = Config::latent / 2 / step;
    const auto queries = arch::shared_operand<>::at(arch::address_of(&shared_.math.query));
    const auto keys = arch::shared_operand<>::at(arch::address_of(&shared_.tiles[ring_.slot]));
    MLA_UNROLL
    for (int k = 0; k < (Config::latent + Config::rope) / step; ++k) {
      if (k % section_steps == 0) {
        notes.filled[k / section_steps].wait(ring_.lap);
        arch::publish_to_products();
        arch::begin_products();
      }
      const int offset = (k / block_steps * cache_block_bytes) + (k % block_steps * step * 2);
      if (k < held_steps) {
        arch::product<typename ops::type>(scores, held_[k], keys + offset, k > 0);
      } else {
        arch::product<typename ops::type>(scores, queries + offset, keys + offset);
      }
    }
    arch::commit_products();
    arch::wait_for_products<0>();
    arch::pin(scores);
  }

  MLA_DEVICE void mask_future(const int (&visible)[2], int first, fragment& logits) const {
    MLA_UNROLL
    for (int i = 0; i < tile_tokens / 2; ++i) {
      // Added, so that the NaN of a corrupt entry stays.
      if (place_.column(i) >= visible[widening_place::is_lower(i)] - first) logits[i] += -infinity;
    }
  }

  MLA_DEVICE static float raise_maximum(softmax_row& row, const fragment& logits, int lower) {
    float largest = row.max;
    MLA_UNROLL
    for (int i = 2 * lower; i < tile_tokens / 2; i += 4)
      largest = arch::fmax(largest, arch::fmax(logits[i], logits[i + 1]));
    largest = arch::fmax(largest, arch::shuffle_xor(largest, 1));
    return row.raise(arch::fmax(largest, arch::shuffle_xor(largest, 2)));
  }

  template <class Write>
  MLA_DEVICE void post(Write write) {
    shared_.math.taken.wait(posts_ ^ 1);
    write();
    shared_.math.posted.arrive();
    posts_ ^= 1;
  }

  MLA_DEVICE void store_weights(const fragment& weights, vec<float, 2> factors) const {
    const float scale = power_of_two(ops::weight_exponent);
    MLA_UNROLL
    for (int k = 0; k < block_steps; ++k) {
      arch::register_operand words;
      MLA_UNROLL
      for (int w = 0; w < 4; ++w) {
        words[w] = arch::pack<typename ops::type>(weights[(8 * k) + (2 * w)] * scale,
                                                  weights[(8 * k) + (2 * w) + 1] * scale);
      }
      arch::store_matrices(arch::address_of(shared_.math.weights) + place_.operand_offset(k), words);
    }
    if (const int lower = place_.lane % 4; lower < 2)
      shared_.math.factor[place_.row(lower)] = lower == 0 ? factors[0] : factors[1];
    arch::publish_to_products();
  }

  MLA_DEVICE void store_totals(softmax_row (&softmax)[2], float output_scale) const {
    MLA_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      softmax_row& row = softmax[lower];
      row.sum += arch::shuffle_xor(row.sum, 1);
      row.sum += arch::shuffle_xor(row.sum, 2);
      if (place_.lane % 4 != 0) continue;
      shared_.math.factor[place_.row(lower)] = row.normaliser() * output_scale;
      shared_.math.lse[place_.row(lower)] = row.lse();
    }
  }

  Storage& shared_;
  widening_place place_;
  ring_position<Storage::stages> ring_;
  int posts_ = 0;  // their parity
  arch::register_operand held_[held_steps];
};

template <class Config, class Storage>
class widening_accumulator {
  static constexpr int columns = Config::latent / 2;
  // ptxas wants each instruction to fit in the registers of the launch, which rules out 256.
  static constexpr int product_columns = 128;
  static constexpr int products = columns / product_columns;

 public:
  MLA_DEVICE explicit widening_accumulator(Storage& shared) : shared_(shared) {}

  MLA_DEVICE void attend(const decode_args<Config>& /*args*/, const piece& piece) {
    MLA_UNROLL
    for (int i = 0; i < columns / 2; ++i) output(i) = 0.0F;
    MLA_NO_UNROLL
    for (int left = arch::uniform(piece.end - piece.begin); left > 0; left -= tile_tokens, ring_.advance()) {
      shared_.math.posted.wait(posts_);
      rescale();
      accumulate();
      shared_.notes[ring_.slot].drained.arrive();
      release_post();
    }
  }

  /// Neighbouring lanes swap halves, so that each has four columns of one row rather than two of two.
  template <class Visit>
  MLA_DEVICE void for_each_output(const piece& piece, Visit visit) {
    const widening_place place;
    const bool lower = place.lane % 2 != 0;
    const int row = place.row(lower ? 1 : 0);
    shared_.math.posted.wait(posts_);
    const float factor = shared_.math.factor[row];
    const float lse = shared_.math.lse[row];
    release_post();

    const bool wanted = row < piece.rows;
    const auto visit_quad = visit(min(row, piece.rows - 1), lse);
    const int first = (half() * columns) + (place.lane % 4 / 2 * 4);
    MLA_UNROLL
    for (int i = 0; i < columns / 2; i += 4) {
      vec<float, 4> quad;
      MLA_UNROLL
      for (int j = 0; j < 2; ++j) {
        const float received = arch::shuffle_xor(lower ? output(i + j) : output(i + j + 2), 1);
        quad[j] = lower ? received : output(i + j);
        quad[j + 2] = lower ? output(i + j + 2) : received;
      }
      if (wanted) visit_quad(first + (2 * i), scaled(quad, factor));
    }
  }

 private:
  MLA_DEVICE static int half() { return arch::thread_index() / arch::warpgroup_size; }

  MLA_DEVICE float& output(int i) { return output_[i / (product_columns / 2)][i % (product_columns / 2)]; }

  MLA_DEVICE void release_post() {
    shared_.math.taken.arrive();
    posts_ ^= 1;
  }

  MLA_DEVICE void rescale() {
    const widening_place place;
    const vec<float, 2> factors{shared_.math.factor[place.row(0)], shared_.math.factor[place.row(1)]};
    if (!arch::any(factors[0] != 1.0F || factors[1] != 1.0F)) return;
    MLA_UNROLL
    for (int i = 0; i < columns / 2; ++i) output(i) *= factors[widening_place::is_lower(i)];
  }

  MLA_DEVICE void accumulate() {
    const auto weights = arch::shared_operand<>::at(arch::address_of(shared_.math.weights));
    const auto values =
        arch::shared_operand<true>::at(arch::address_of(&shared_.tiles[ring_.slot]) +
                                           (half() * (columns / block_values) * cache_block_bytes),
                                       cache_block_bytes);
    MLA_UNROLL
    for (auto& sums : output_) arch::pin(sums);
    arch::begin_products();
    MLA_UNROLL
    for (int k = 0; k < tile_tokens / step; ++k) {
      MLA_UNROLL
      for (int i = 0; i < products; ++i) {
        const int offset =
            (i * product_columns / block_values * cache_block_bytes) + (k * step * arch::block_row_bytes);
        arch::product<typename operands<Config>::type>(output_[i], weights + (k * step * 2), values + offset);
      }
    }
    arch::commit_products();
    arch::wait_for_products<0>();
    MLA_UNROLL
    for (auto& sums : output_) arch::pin(sums);
  }

  Storage& shared_;
  ring_position<Storage::stages> ring_;
  int posts_ = 0;  // their parity
  float output_[products][product_columns / 2];
};

template <class Config>
struct widening_jobs {
  static constexpr int rows = widening_rows;
  static constexpr int waves = 16;
  using tile = cache_tile<Config, true>;
  using storage = widening_storage<Config>;
  static constexpr int reserved_bytes = 1024;
  static constexpr int arrivals = 2 * arch::warpgroup_size;
  static constexpr int launch_threads = 512;
  static constexpr int loader_registers = 96;
  static constexpr loop_costs costs{.granule_log2 = 4, .piece = 160, .cut = 256, .least_share = 128};

  template <class Storage, class Body>
  MLA_DEVICE static void run(Storage& shared, int wave, const piece* first, Body& body) {
    if (wave < 8) {
      arch::grow_registers<160>();
      follow<widening_accumulator<Config, Storage>>(shared, first, body);
    } else {
      arch::shrink_registers<96>();
      follow<widening_scorer<Config, Storage>>(shared, first, body);
    }
  }
};

template <class Config>
using widening_loop = pipeline<Config, widening_jobs<Config>>;

}  // namespace mla::detail::hopper
