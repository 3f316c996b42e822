// One share of the indexer's scoring on the CPU, and the workspace that it fills.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "mla/cpu/simd.hpp"
#include "mla/format/index_keys.hpp"
#include "mla/work/key_lookup.hpp"
#include "mla/work/rank.hpp"
#include "mla/work/select_line.hpp"

namespace mla::detail::host {

inline constexpr int select_shares = 64;

/// A rank above its position, so that of equal ranks the later is the greater.
using candidate = std::int64_t;

constexpr candidate candidate_of(int rank, int position) { return (candidate{rank} << 32) + position; }

/// The kept rows of one query token.
struct candidate_list {
  int first_row;
  int rows;
  bool corrupt;
};

/// Sixteen heads of a query token, column by column.
using head_block = std::array<lanes, index_width>;

struct select_memory {
  head_block* queries = nullptr;    // [select_shares, share_blocks]
  candidate* kept = nullptr;        // [kept_rows::total, k]; a row is a heap with its least in front
  candidate_list* lists = nullptr;  // [tokens]
  std::size_t share_blocks = 0;

  /// Returns its size. With a null `memory`, it sets no pointer.
  std::size_t lay_out(void* memory, int tokens, int heads, int k) {
    if (tokens == 0) return 0;
    share_blocks = static_cast<std::size_t>(kept_rows::spare(tokens) * heads / tile_rows);
    const auto candidates = static_cast<std::size_t>(kept_rows::total(tokens, select_shares) * k);
    const std::size_t bytes = (select_shares * share_blocks * sizeof(head_block)) +
                              (candidates * sizeof(candidate)) +
                              (static_cast<std::size_t>(tokens) * sizeof(candidate_list));
    std::size_t room = bytes + alignof(head_block);
    if (memory != nullptr) {
      queries = static_cast<head_block*>(std::align(alignof(head_block), bytes, memory, room));
      kept = reinterpret_cast<candidate*>(queries + (select_shares * share_blocks));
      lists = reinterpret_cast<candidate_list*>(kept + candidates);
    }
    return bytes + alignof(head_block);
  }

  [[nodiscard]] std::span<candidate> rows(int first, int count, int k) const {
    return {kept + (std::int64_t{first} * k), static_cast<std::size_t>(std::int64_t{count} * k)};
  }
};

template <class Config>
class share_scorer {
  using format = key_format<typename Config::keys>;
  static constexpr int blocks = Config::heads / tile_rows;
  static constexpr int tile_keys = 32;

 public:
  share_scorer(const select_args<Config>& args, const select_memory& memory, int share)
      : args_(args), memory_(memory), queries_(memory.queries + (share * memory.share_blocks)) {
    for (std::size_t code = 0; code < values_.size(); ++code) {
      values_[code] = to_float(typename format::query_type{static_cast<std::uint8_t>(code)});
    }
  }

  void score(const select_piece& piece, kept_rows rows) {
    const auto heap_of = [&](int query) { return memory_.rows(rows.first_of(query) + rows.own, 1, args_.k); };
    for (int i = 0; i < piece.queries; ++i) {
      load_query(piece.first_query + i, queries_ + (std::ptrdiff_t{i} * blocks));
      std::ranges::fill(heap_of(i), candidate_of(absent_rank, 0));
      if (piece.opens) {
        memory_.lists[piece.first_query + i] = {rows.first_of(i), rows.pieces,
                                                piece.request.tokens.corrupt != 0};
      }
    }
    const int end = std::min(piece.end, piece.request.tokens.length);
    for (int first = piece.begin; first < end; first += tile_keys) {
      load_tile(piece.request.tokens, first, end);
      for (int i = 0; i < piece.queries; ++i) {
        const int token = piece.first_query + i;
        const int seen = std::min(visible_keys(args_, piece.request, token) - first, tile_keys);
        const std::array<float, tile_keys> scores =
            score_tile(token, queries_ + (std::ptrdiff_t{i} * blocks));
        for (int j = 0; j < seen; ++j) {
          if (first + j < args_.scores_width) args_.scores.row(token)[first + j] = scores[j];
          offer(heap_of(i), candidate_of(corrupt_[j] ? corrupt_rank : rank_of(scores[j]), first + j));
        }
      }
    }
  }

 private:
  void load_query(int token, head_block* query) const {
    for (int head = 0; head < Config::heads; ++head) {
      const auto* row = args_.q.row(token, head);
      for (int i = 0; i < index_width; ++i)
        query[head / tile_rows][i][head % tile_rows] = values_[row[i].bits];
    }
  }

  void load_tile(const token_list& tokens, int first, int end) {
    for (int j = 0; j < tile_keys; ++j) {
      const std::int32_t entry = first + j < end ? tokens.entries[lookup_.entry_of(first + j)] : 0;
      const row_location row = lookup_.locate(entry, first + j, end);
      corrupt_[j] = row.state == row_state::corrupt;
      scales_[j] = not_a_number;
      if (row.state != row_state::present) continue;
      scales_[j] = read_key(
          key_codes(args_.keys, static_cast<unsigned>(row.page), static_cast<unsigned>(row.offset)),
          args_.keys.scales.row(row.page, row.offset), &tile_[static_cast<std::size_t>(j) * index_width]);
    }
  }

  // These two return the scale that is still to be applied.
  template <fp8_float T>
  float read_key(const T* codes, const float* scale, float* values) const {
    for (int first = 0; first < index_width; first += key_chunk_bytes) {
      const T* chunk = codes + (std::ptrdiff_t{first} * format::interleave);
      for (int i = 0; i < key_chunk_bytes; ++i) values[first + i] = values_[chunk[i].bits];
    }
    return *scale;
  }

  static float read_key(const fp4_e2m1x2* codes, const e8m0* scales, float* values) {
    static constexpr std::array<float, 16> of_code{0, 0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                   0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    const float largest = to_float(std::ranges::max(std::span(scales, 4), {}, &e8m0::bits));
    for (int block = 0; block < 4; ++block) {
      const float scale = to_float(scales[block]) / largest;
      for (int i = 32 * block; i < 32 * (block + 1); ++i) {
        values[i] = of_code[codes[i / 2].bits >> (i % 2 * 4) & 15] * scale;
      }
    }
    return largest;
  }

  [[nodiscard]] std::array<float, tile_keys> score_tile(int token, const head_block* query) const {
    std::array<lanes, tile_keys> weighted{};
    for (int block = 0; block < blocks; ++block) {
      std::array<lanes, tile_keys> dots{};
      run_kernel<product<index_width, 1>>(set_, dots.data(), &keep_all, tile_.data(), query[block].data(),
                                          dots.size(), query[block].size());
      const float* weights = args_.weights.row(token) + (std::ptrdiff_t{block} * tile_rows);
      for (int j = 0; j < tile_keys; ++j) {
        for (int h = 0; h < tile_rows; ++h)
          weighted[j][h] += weights[h] * (dots[j][h] > 0 ? dots[j][h] : 0.0F);
      }
    }
    std::array<float, tile_keys> scores{};
    for (int j = 0; j < tile_keys; ++j) {
      for (const float part : weighted[j]) scores[j] += part;
      scores[j] = plain_zero(scores[j] * scales_[j]);
    }
    return scores;
  }

  static void offer(std::span<candidate> heap, candidate offered) {
    if (heap.empty() || offered < heap.front()) return;
    std::pop_heap(heap.begin(), heap.end(), std::greater{});
    heap.back() = offered;
    std::push_heap(heap.begin(), heap.end(), std::greater{});
  }

  const select_args<Config>& args_;
  const select_memory& memory_;
  head_block* queries_;
  instructions set_ = chosen_instructions().vectors;
  key_lookup lookup_{{args_.keys.pages, args_.keys.page_size}};
  std::array<float, 256> values_{};  // of each fp8 code
  std::array<float, std::size_t{tile_keys} * index_width> tile_{};
  std::array<float, tile_keys> scales_{};
  std::array<bool, tile_keys> corrupt_{};
};

}  // namespace mla::detail::host
