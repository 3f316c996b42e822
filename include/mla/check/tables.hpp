// The rules for what the tables hold, which `validate` applies on every back end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "mla/check/decode.hpp"

namespace mla::detail {

inline void validate_queries(table_checker& checker, const std::int32_t* qo_indptr, int batch, int tokens) {
  if (qo_indptr == nullptr || batch == 0) return;
  table_checker::array offsets(checker, "qo_indptr", qo_indptr, batch + 1);
  std::int64_t previous = offsets.expect(0, 0, 0, 0, "must be 0");
  for (int request = 0; request < batch && checker.ok(); ++request) {
    offsets.expect(request + 1, previous, max_int, request, "must not be below the entry before it");
    previous = offsets.expect(request + 1, 0, tokens, request, "must be at most tokens");
  }
}

/// The accuracy contract holds for parts of up to this many tokens. Beyond it the fp32 sums drift.
inline constexpr std::int64_t max_part_tokens = 1 << 20;

/// How finely a back end cuts a call.
struct cutting {
  int most_parts;  // of a request with a number of splits
  int shares;      // that automatic splits deal the whole batch's tokens out to
};

/// Finds a request whose parts would be too long: the first, or with automatic splits the longest.
class part_checker {
 public:
  /// `own_parts` is own_parts_limit().
  part_checker(int own_parts, cutting cuts)
      : by_batch_(own_parts == automatic),
        limit_(max_part_tokens * (by_batch_ ? cuts.shares : std::min(own_parts, cuts.most_parts))) {}

  void add(int request, std::int64_t length) {
    total_ += length;
    if (length > longest_ && (by_batch_ || longest_ <= limit_)) {
      longest_ = length;
      request_ = request;
    }
  }

  [[nodiscard]] status result() const {
    if (longest_ <= max_part_tokens || (by_batch_ ? total_ : longest_) <= limit_) return {};
    return {status_code::invalid_argument, "splits", "must leave at most 2^20 tokens in each part", request_};
  }

 private:
  bool by_batch_;
  std::int64_t limit_;
  std::int64_t total_ = 0;
  std::int64_t longest_ = 0;
  int request_ = 0;
};

/// The position in the whole request of a rank's token number `local`.
inline std::int64_t position_of(const context_shard& shard, std::int64_t local) {
  return (((local / shard.interleave * shard.ranks) + shard.rank) * shard.interleave) +
         (local % shard.interleave);
}

/// For arguments that have passed check_arguments().
template <class Config>
status validate_tables(const decode_args<Config>& args, cutting cuts, table_checker::copy_function copy,
                       void* context) {
  table_checker checker(copy, context);
  validate_queries(checker, args.qo_indptr, args.batch, args.tokens);

  const context_shard& shard = args.shard;
  const bool sharded = shard.ranks > 1 && args.causal && !paging_of<Config>::per_query_token;
  table_checker::array whole_lengths(checker, "shard.lengths", shard.lengths, args.batch);
  part_checker parts(own_parts_limit(args), cuts);
  table_checker::array offsets(checker, "qo_indptr", args.qo_indptr, args.batch + 1);
  const auto queries_of = [&](int request) {
    if (args.qo_indptr == nullptr) return args.tokens / args.batch;
    const auto offset = [&](int i) { return offsets.expect(i, 0, args.tokens, request, "must not change"); };
    return static_cast<int>(offset(request + 1) - offset(request));
  };
  // Of the second cache's lists, which have been validated by the time that this reads their lengths.
  top_k extra_lists;
  if constexpr (has_extra<Config>) {
    extra_lists = args.extra.pages;
    paging<top_k>::validate(checker, extra_lists, args.batch,
                            {args.extra.cache.pages, args.extra.cache.page_size},
                            [](int /*request*/, std::int64_t /*length*/) { return 0; });
    if (!checker.ok()) return of_extra(checker.result());
  }
  table_checker::array extra_lengths(checker, "extra.pages.lengths", extra_lists.lengths, args.batch);
  const auto validate_length = [&](int request, std::int64_t length) -> std::int64_t {
    const int first =
        args.window == 0 ? 0 : first_in_window(args.window, static_cast<int>(length), queries_of(request));
    parts.add(request, length - first + token_lists::validate_length(extra_lengths, extra_lists, request));
    if (!sharded) return first;
    // The whole request ends after this rank's last token and before its next.
    whole_lengths.expect(request, 0, max_length, request, "must be from 0 to 2^30");
    whole_lengths.expect(request, length == 0 ? 0 : position_of(shard, length - 1) + 1,
                         position_of(shard, length), request,
                         "must deal this rank as many tokens as its page table lists");
    return first;
  };
  paging_of<Config>::validate(checker, args.pages, args.batch, {args.cache.pages, args.cache.page_size},
                              validate_length);
  return first_failure({checker.result(), parts.result()});  // corruption is the graver of the two
}

}  // namespace mla::detail
