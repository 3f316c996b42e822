// From a token of a piece to the addresses of its cache row.
#pragma once

#include <array>
#include <cstdint>

#include "mla/format/format.hpp"
#include "mla/mainloop/cdna/wave_group.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/schedule/trim.hpp"
#include "mla/work/piece.hpp"

namespace mla::detail::cdna {

/// A row that is masked, corrupt or past the piece's end reads as zeros: whatever its own memory holds, NaN
/// included, must not meet even a probability of 0.
///
/// This is not the reader's row_source, whose state would cost comparisons on top of the mask's.
struct masked_source {
  const unsigned char* latent;
  const unsigned char* rope;
  const unsigned char* scales;
  float mask;  // see token_mask()
  bool extra;  // see row_location

  /// Has the compiler work out here the fields that the layout uses.
  template <class Layout>
  MLA_DEVICE void settle() {
    arch::settle(mask);
    arch::settle(latent);
    if constexpr (Layout::has_rope) arch::settle(rope);
    if constexpr (Layout::row::scale_count > 0) arch::settle(scales);
  }
};

/// The reader's look-up for a piece that is not empty, with 32-bit multiplications where the strides allow.
/// Any token from the piece's first on may be asked for.
template <class Config>
class row_finder {
 public:
  MLA_DEVICE row_finder(const decode_args<Config>& args, const piece& piece)
      : args_(args),
        tokens_(piece.request.tokens),
        end_(arch::uniform(piece.end)),
        large_strides_(has_large_strides(reader_of(args).planes())) {
    if constexpr (has_extra<Config>) large_strides_ |= has_large_strides(reader_of(args).extra_planes());
  }

  /// The table entry to read and give to source().
  [[nodiscard]] MLA_DEVICE const std::int32_t* entry(int token) const {
    return reader_of(args_).entry_address(tokens_, min(token, end_ - 1));
  }

  /// Where that is a position, what lies at page() of it makes it an entry.
  [[nodiscard]] MLA_DEVICE const std::int32_t* page(std::int32_t position) const {
    return reader_of(args_).page_address(tokens_, position);
  }
  [[nodiscard]] MLA_DEVICE std::int32_t slot(std::int32_t position, std::int32_t page) const {
    return reader_of(args_).slot(position, page);
  }

  [[nodiscard]] MLA_DEVICE masked_source source(std::int32_t entry, int token) const {
    const row_location row = reader_of(args_).locate(tokens_, entry, token, end_);

    // Integers that may wrap make this sound for any entry.
    std::uintptr_t at[3] = {};
    for_each_plane(row, at, [&](const auto& plane) { return start(plane) + offset<0>(plane, row); });
    if (large_strides_) {
      arch::rare_path<rare::large_strides>();
      for_each_plane(row, at, [&](const auto& plane) { return offset<1>(plane, row); });
    }
    return {or_zeros(at[0], row), or_zeros(at[1], row), or_zeros(at[2], row), token_mask(row.state),
            row.extra};
  }

 private:
  /// Adds term(plane) to the address in each plane of the cache that holds the row.
  template <class Term>
  MLA_DEVICE void for_each_plane([[maybe_unused]] row_location row, std::uintptr_t (&at)[3],
                                 Term term) const {
    const auto terms_of = [&](const auto& cache) {
      return std::array<std::uintptr_t, 3>{term(cache.latent), term(cache.rope), term(cache.block_scales)};
    };
    auto terms = terms_of(reader_of(args_).planes());
    if constexpr (has_extra<Config>) {
      const auto others = terms_of(reader_of(args_).extra_planes());
      MLA_UNROLL
      for (int i = 0; i < 3; ++i) terms[i] = row.extra ? others[i] : terms[i];
    }
    MLA_UNROLL
    for (int i = 0; i < 3; ++i) at[i] += terms[i];
  }

  template <class Format>
  MLA_DEVICE static bool has_large_strides(const cache_view<Format>& cache) {
    return (upper_halves(cache.latent) | (row_layout<Config>::rope_width > 0 ? upper_halves(cache.rope) : 0) |
            (row_layout<Config>::scale_count > 0 ? upper_halves(cache.block_scales) : 0)) != 0;
  }

  template <class T>
  MLA_DEVICE static std::uintptr_t start(const tensor<const T>& plane) {
    return reinterpret_cast<std::uintptr_t>(plane.data);
  }

  /// Half `Half` of a stride in bytes.
  template <int Half, class T>
  MLA_DEVICE static std::uint32_t half_of(std::int64_t stride) {
    return static_cast<std::uint32_t>((static_cast<std::uintptr_t>(stride) * sizeof(T)) >> (32 * Half));
  }

  template <class T>
  MLA_DEVICE static std::uint32_t upper_halves(const tensor<const T>& plane) {
    return half_of<1, T>(plane.outer_stride) |
           (Config::page_size == 1 && !has_extra<Config> ? 0 : half_of<1, T>(plane.inner_stride));
  }

  /// What that half of the strides adds to a row's address.
  template <int Half, class T>
  MLA_DEVICE static std::uintptr_t offset(const tensor<const T>& plane, row_location row) {
    const auto times = [](int index, std::int64_t stride) {
      return std::uintptr_t{static_cast<std::uint32_t>(index)} * half_of<Half, T>(stride);
    };
    return (times(row.page, plane.outer_stride) + times(row.offset, plane.inner_stride)) << (32 * Half);
  }

  MLA_DEVICE static const unsigned char* or_zeros(std::uintptr_t address, row_location row) {
    const auto zeros = reinterpret_cast<std::uintptr_t>(arch::zero_row());
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<const unsigned char*>(row.state == row_state::present ? address : zeros);
  }

  decode_args<Config> args_;  // a copy, or its fields would be loaded anew in every step
  token_list tokens_;
  int end_;
  bool large_strides_;  // any that is negative, or 4 GiB or more
};

/// Where the loop over a piece that is not empty may stop. Engines fill a short list up with holes, and this
/// looks for them in the same round trip to memory as the piece's first entries.
template <class Config, bool HasHoles = paging_of<Config>::per_query_token>
struct used_end {
  MLA_DEVICE used_end(const decode_args<Config>& /*args*/, const piece& /*piece*/) {}
  [[nodiscard]] MLA_DEVICE int find(const decode_args<Config>& /*args*/, const piece& piece) const {
    return arch::uniform(piece.end);
  }
};

template <class Config>
class used_end<Config, true> {
 public:
  MLA_DEVICE used_end(const decode_args<Config>& args, const piece& piece)
      : token_(max(piece.end - 1 - arch::fresh_lane(), piece.begin)),
        entry_(arch::global_load<std::int32_t>(reader_of(args).entry_address(piece.request.tokens, token_))) {
  }

  /// Call it before any row is in flight. The piece keeps at least one token.
  [[nodiscard]] MLA_DEVICE int find(const decode_args<Config>& args, const piece& piece) const {
    const auto is_used = [](row_state state) { return state != row_state::masked; };
    const token_list& tokens = piece.request.tokens;
    if (arch::any(is_used(reader_of(args).locate(tokens, entry_, token_, piece.end).state)))
      return arch::uniform(piece.end);
    arch::rare_path<rare::trailing_holes>();
    return arch::uniform(max(end_of_last(args, tokens, piece.begin, piece.end, is_used), piece.begin + 1));
  }

 private:
  int token_;
  std::int32_t entry_;
};

/// The entries of every `Step`-th token, each read one turn before it is needed.
template <class Config, int Step, bool Positions = paging_of<Config>::has_positions>
class entry_queue {
 public:
  MLA_DEVICE void start(const row_finder<Config>& rows, int token) {
    entry_ = arch::global_load<std::int32_t>(rows.entry(token));
  }
  [[nodiscard]] MLA_DEVICE std::int32_t front(const row_finder<Config>& /*rows*/) const { return entry_; }
  /// `token` is the new front's.
  MLA_DEVICE void advance(const row_finder<Config>& rows, int token) { start(rows, token); }

 private:
  std::int32_t entry_;
};

/// A position is read two turns before, and its page one.
template <class Config, int Step>
class entry_queue<Config, Step, true> {
 public:
  MLA_DEVICE void start(const row_finder<Config>& rows, int token) {
    next_position_ = arch::global_load<std::int32_t>(rows.entry(token));
    advance(rows, token);
  }
  [[nodiscard]] MLA_DEVICE std::int32_t front(const row_finder<Config>& rows) const {
    return rows.slot(position_, page_);
  }
  MLA_DEVICE void advance(const row_finder<Config>& rows, int token) {
    position_ = next_position_;
    page_ = arch::global_load<std::int32_t>(rows.page(position_));
    next_position_ = arch::global_load<std::int32_t>(rows.entry(token + Step));
  }

 private:
  std::int32_t position_;
  std::int32_t page_;
  std::int32_t next_position_;
};

/// The token of a tile that this thread helps to load in pass `pass`, and its place among the lanes that do.
template <class Layout>
MLA_DEVICE int loaded_token(thread_id id, int pass) {
  return (pass * Layout::pass_tokens) + (id.thread / Layout::row_lanes);
}

template <class Layout>
MLA_DEVICE int lane_in_row(thread_id id) {
  return id.thread % Layout::row_lanes;
}

}  // namespace mla::detail::cdna
