// The operands of the CPU's main loop for AMX: a bf16 q and cache as they are, and weights rounded to bf16.
//
// A tile of the cache is 16 tokens by 32 columns, and both products read it as it is stored, mostly in place.
// That suits the first, whose depth is along the columns. The second's is along the tokens, but AMX adds the
// two columns in each word. So it runs twice: with each weight in the low half of a word and 0 in the high
// one, which gives the even columns, and the other way round. Interleaving the tokens instead was no quicker:
// the time goes into loading tiles, not multiplying them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "mla/arch/x86/amx.hpp"
#include "mla/cpu/operands.hpp"

namespace mla::detail::host {

template <class Config>
class tile_operands {
 public:
  /// Many, since each step loads and stores all the sums of the output.
  static constexpr std::size_t step_tokens = 128;

  explicit tile_operands(instructions set) : set_(set) { amx::configure(); }
  ~tile_operands() { amx::release(); }
  tile_operands(const tile_operands&) = delete;
  tile_operands& operator=(const tile_operands&) = delete;

  void set_query(std::size_t row, const bf16* latent, const bf16* rope) { queries_.set(row, latent, rope); }

  void set_tokens(const cache_reader auto& reader, const row_location* rows, std::size_t tokens) {
    cache_ = &reader.planes();
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      const std::size_t first = std::min(g * group_tokens, tokens);
      groups_[g] = group_of(rows + first, std::min(tokens - first, group_tokens));
    }
  }

  // The products are inlined, which keeps the prefetcher in registers.

  /// Tiles 0 to 3 sum the scores of four groups, 4 holds q, and the rest take the tokens in turn.
  [[gnu::always_inline]] void score(lanes* logits, std::size_t tokens, auto& ahead) const {
    for (const group* g = groups_.data(); g < groups_.data() + ceil_div(tokens, group_tokens); g += 4) {
      amx::zero<0>();
      amx::zero<1>();
      amx::zero<2>();
      amx::zero<3>();
      for (std::size_t column = 0; column < width; column += block_columns) {
        amx::load<4>(&queries_[column / 2], row_bytes);
        load_tokens<5>(g[0], column, ahead);
        amx::multiply_add<0, 5, 4>();
        load_tokens<6>(g[1], column, ahead);
        amx::multiply_add<1, 6, 4>();
        load_tokens<7>(g[2], column, ahead);
        amx::multiply_add<2, 7, 4>();
        load_tokens<5>(g[3], column, ahead);
        amx::multiply_add<3, 5, 4>();
      }
      amx::store<0>(logits, row_bytes);
      amx::store<1>(logits + group_tokens, row_bytes);
      amx::store<2>(logits + (2 * group_tokens), row_bytes);
      amx::store<3>(logits + (3 * group_tokens), row_bytes);
      logits += 4 * group_tokens;
    }
  }

  /// Tiles 0 to 3 sum the even and the odd columns of two blocks, 4 and 5 hold weights, and 6 and 7 tokens.
  [[gnu::always_inline]] void accumulate(lanes* weights, const lanes& keep, std::size_t tokens, auto& ahead) {
    const std::size_t groups = ceil_div(tokens, group_tokens);
    std::fill(weights + tokens, weights + (groups * group_tokens), lanes{});
    std::array<std::array<words, 2>, step_tokens / group_tokens> halves;
    for (std::size_t g = 0; g < groups; ++g)
      run_kernel<split_weights>(set_, weights + (g * group_tokens), halves[g].data());
    run_kernel<rescale>(set_, out_.data(), &keep);
    for (std::size_t column = 0; column < Config::latent; column += 2 * block_columns) {
      block* sums = &out_[column / block_columns * 2];
      amx::load<0>(sums, row_bytes);
      amx::load<1>(sums + 1, row_bytes);
      amx::load<2>(sums + 2, row_bytes);
      amx::load<3>(sums + 3, row_bytes);
      for (std::size_t g = 0; g < groups; ++g) {
        amx::load<4>(&halves[g][0], row_bytes);
        load_tokens<6>(groups_[g], column, ahead);
        amx::multiply_add<0, 4, 6>();
        amx::load<5>(&halves[g][1], row_bytes);
        amx::multiply_add<1, 5, 6>();
        load_tokens<7>(groups_[g], column + block_columns, ahead);
        amx::multiply_add<2, 4, 7>();
        amx::multiply_add<3, 5, 7>();
      }
      amx::store<0>(sums, row_bytes);
      amx::store<1>(sums + 1, row_bytes);
      amx::store<2>(sums + 2, row_bytes);
      amx::store<3>(sums + 3, row_bytes);
    }
  }

  void read_output(std::size_t row, float* values) const {
    run_kernel<join_columns>(set_, out_.data(), row, values);
  }

 private:
  static constexpr std::size_t width = row_layout<Config>::key_width;
  static constexpr std::size_t group_tokens = 16;
  static constexpr std::ptrdiff_t row_bytes = 64;
  using block = std::array<lanes, tile_rows>;
  struct alignas(64) words : std::array<std::uint32_t, tile_rows * group_tokens> {};

  /// Up to 16 tokens. The pointers are set if there are 16, and they are neighbours in one page.
  struct group {
    const row_location* rows;
    std::size_t tokens;
    const bf16* latent = nullptr;
    const bf16* rope = nullptr;
  };

  [[nodiscard]] group group_of(const row_location* rows, std::size_t tokens) const {
    if (tokens < group_tokens) return {rows, tokens};
    for (std::size_t t = 1; t < tokens; ++t) {
      if (rows[t].page != rows[0].page || rows[t].offset != rows[t - 1].offset + 1) return {rows, tokens};
    }
    return {rows, tokens, cache_->latent.row(rows->page, rows->offset),
            Config::rope > 0 ? cache_->rope.row(rows->page, rows->offset) : nullptr};
  }

  /// In place, or else through a copy in which missing tokens are zeros.
  template <int Tile>
  [[gnu::always_inline]] void load_tokens(const group& from, std::size_t column, auto& ahead) const {
    const bool in_rope = column >= Config::latent;
    const tensor<const bf16>& plane = in_rope ? cache_->rope : cache_->latent;
    if (in_rope) column -= Config::latent;
    if (from.latent != nullptr) {
      amx::load<Tile>((in_rope ? from.rope : from.latent) + column, plane.inner_stride * 2);
    } else {
      words gathered;
      run_kernel<gather>(set_, &plane, &from, column, &gathered);
      amx::load<Tile>(&gathered, row_bytes);
    }
    ahead.advance(group_tokens * block_columns);
  }

  struct gather {
    template <class Simd>
    [[gnu::always_inline]] static void run(const tensor<const bf16>* plane, const group* from,
                                           std::size_t column, words* to) {
      if (from->tokens < group_tokens) *to = {};
      const tensor<const bf16> source = *plane;
      for (std::size_t t = 0; t < from->tokens; ++t)
        std::memcpy(&(*to)[t * 16], source.row(from->rows[t].page, from->rows[t].offset) + column, row_bytes);
    }
  };

  struct join_columns {
    template <class Simd>
    [[gnu::always_inline]] static void run(const block* __restrict out, std::size_t row,
                                           float* __restrict values) {
      for (std::size_t column = 0; column < Config::latent; column += block_columns, out += 2) {
        for (std::size_t i = 0; i < block_columns / 2; ++i) {
          values[column + (2 * i)] = out[0][row][i];
          values[column + (2 * i) + 1] = out[1][row][i];
        }
      }
    }
  };

  /// After a piece's first steps, few rows find a new largest logit.
  struct rescale {
    template <class Simd>
    [[gnu::always_inline]] static void run(block* out, const lanes* keep) {
      for (std::size_t row = 0; row < tile_rows; ++row) {
        const float factor = (*keep)[row];
        if (factor == 1) continue;
        for (std::size_t b = 0; b < Config::latent / 16; ++b) {
          for (float& sum : out[b][row]) sum *= factor;
        }
      }
    }
  };

  /// From weights [token, row] to two tiles [row, token], with the weight in the low and in the high half.
  struct split_weights {
    template <class Simd>
    [[gnu::always_inline]] static void run(const lanes* weights, words* halves) {
      words a;
      words b;
      std::memcpy(&a, weights, sizeof(a));
      // Interleaving the two halves rotates the bits of an index by one, so four rounds transpose.
      interleave(a, b);
      interleave(b, a);
      interleave(a, b);
      interleave(b, a);
      // This rounding may lose a NaN, but the row's sum has it.
      for (std::size_t i = 0; i < a.size(); ++i) {
        halves[0][i] = (a[i] + 0x8000) >> 16;
        halves[1][i] = (a[i] + 0x8000) & 0xFFFF0000U;
      }
    }

    [[gnu::always_inline]] static void interleave(const words& from, words& to) {
      for (std::size_t i = 0; i < from.size() / 2; ++i) {
        to[2 * i] = from[i];
        to[(2 * i) + 1] = from[i + (from.size() / 2)];
      }
    }
  };

  query_pairs<Config> queries_{};
  std::array<block, Config::latent / 16> out_{};  // for each 32 columns, the even ones and then the odd ones
  const cache_view<bf16>* cache_ = nullptr;
  std::array<group, step_tokens / group_tokens> groups_;
  instructions set_;
};

}  // namespace mla::detail::host
