// Cuts a batch into pieces and deals them to threads. The cuts depend on the arguments and the lengths, never
// on the number of threads, so neither do the bits of the result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "mla/cpu/simd.hpp"
#include "mla/cpu/threads.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::host {

/// With automatic splits, no piece is more than this fraction of the batch's work.
inline constexpr int shares = 128;

/// Into how many that divides the batch's tokens, since each tile of a request's rows is work of its own.
template <class Config>
constexpr int token_shares(const decode_args<Config>& args) {
  const int mean_rows = ceil_div(args.tokens, std::max(args.batch, 1)) * args.heads;
  return std::max(shares / std::max(ceil_div(mean_rows, tile_rows), 1), 1);
}

/// The rows of the workspace.
template <class Config>
constexpr std::int64_t partial_rows(const decode_args<Config>& args) {
  const std::int64_t limit = own_parts_limit(args);
  if (limit == 1 || args.tokens == 0) return 0;
  // A request that is longer than a share has at most twice as many parts as it has whole shares.
  return limit == 0 ? std::int64_t{2} * shares * tile_rows : limit * args.tokens * args.heads;
}

template <class Config>
class schedule {
 public:
  explicit schedule(const decode_args<Config>& args) : args_(args), limit_(own_parts_limit(args)) {
    std::int64_t work = 0;  // in tokens of one tile
    for (int index = 0; index < args.batch; ++index) {
      const request current = describe_request(args, index);
      if (current.queries > 0) longest_ = std::max(longest_, current.tokens.length);
      work =
          std::min(work + (tiles_of(current) * (std::int64_t{current.tokens.length} + piece_cost)), max_work);
    }
    work_ = work;
    if (limit_ == 0) {
      // A piece and its merge cost a tenth of the shortest part, so parts grow while there are a few dozen.
      part_tokens_ = std::clamp<std::int64_t>(ceil_div<std::int64_t>(work, 32), part_tokens_, 1024);
      part_tokens_ = std::max(part_tokens_, ceil_div<std::int64_t>(work, shares));
      if (work == max_work) part_tokens_ = max_length;
    }
  }

  [[nodiscard]] bool cuts_any() const { return limit_ != 1 && longest_ > part_tokens_; }

  /// Of those that the caller allows, the threads that repay their start.
  [[nodiscard]] int threads_to_attend(int allowed) const { return threads_for(work_, allowed); }
  [[nodiscard]] int threads_to_merge(int allowed) const { return threads_for(work_ / 128, allowed); }

  /// Calls body(piece) once for each piece, on any of so many threads.
  template <class Body>
  void for_each_piece(int threads, const Body& body) const {
    // Every thread walks the whole batch, and stops at the pieces whose numbers it draws.
    std::atomic<std::int64_t> next{0};
    const auto walk = [&](std::int64_t /*thread*/) {
      std::int64_t drawn = next++;
      std::int64_t passed = 0;
      int used_partials = 0;
      for (int index = 0; index < args_.batch; ++index) {
        const request current = describe_request(args_, index);
        const int parts = parts_of(current);
        const std::int64_t pieces = std::int64_t{tiles_of(current)} * parts;
        for (; drawn < passed + pieces; drawn = next++)
          body(piece_of(current, drawn - passed, used_partials));
        passed += pieces;
        if (parts > 1 && limit_ == 0) used_partials += parts * current.rows;
      }
    };
    parallel_for(threads, walk, threads);
  }

 private:
  // In the time that a tile spends on one token.
  static constexpr int piece_cost = 32;
  static constexpr int thread_cost = 256;
  static constexpr std::int64_t max_work = std::int64_t{1} << 62;  // only corrupt offsets come near it

  static int threads_for(std::int64_t work, int allowed) {
    return static_cast<int>(std::min<std::int64_t>(thread_count(allowed), (work / thread_cost) + 1));
  }

  static int tiles_of(const request& current) { return ceil_div(current.rows, tile_rows); }

  [[nodiscard]] int parts_of(const request& current) const {
    const auto wanted = static_cast<int>(ceil_div<std::int64_t>(current.tokens.length, part_tokens_));
    return std::max(limit_ == 0 ? wanted : std::min(wanted, limit_), 1);
  }

  /// Neighbouring numbers read the same tokens. A request's partials are [part, row].
  [[nodiscard]] piece piece_of(const request& current, std::int64_t number, int used_partials) const {
    piece result{.request = current};
    result.first_row = static_cast<int>(number % tiles_of(current)) * tile_rows;
    result.rows = std::min(current.rows - result.first_row, tile_rows);
    result.part = static_cast<int>(number / tiles_of(current));
    result.parts = parts_of(current);
    const std::int64_t length = current.tokens.length;
    // Cuts at multiples of 16 tokens keep AMX's tiles within pages.
    const auto cut = [&](int part) {
      return part == result.parts ? length : length * part / result.parts / 16 * 16;
    };
    result.begin = static_cast<int>(cut(result.part));
    result.end = static_cast<int>(cut(result.part + 1));

    // Corrupt offsets can give two requests the same query tokens, so a running count could pass the end of a
    // workspace that is sized by the tokens.
    const int first = limit_ == 0 ? used_partials : current.first_query * args_.heads * limit_;
    result.partials.stride = current.rows;
    result.partials.first = first + result.first_row;
    result.partials.second = result.partials.first + result.partials.stride;
    return result;
  }

  const decode_args<Config>& args_;
  int limit_;
  int longest_ = 0;
  std::int64_t part_tokens_ = 256;  // a request has a part for every so many tokens, up to the limit
  std::int64_t work_ = 0;
};

}  // namespace mla::detail::host
