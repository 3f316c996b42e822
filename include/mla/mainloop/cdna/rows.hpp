// From a token of a piece to the addresses of its cache row.
#pragma once

#include <cstdint>

#include "mla/arch/amd/device.hpp"
#include "mla/mainloop/softmax.hpp"
#include "mla/paging/piece.hpp"

namespace mla::detail::cdna {

/// A row that is masked, corrupt or past the piece's end reads as zeros: whatever its own memory holds, NaN
/// included, must not meet even a probability of 0.
struct row_source {
  const unsigned char* latent;
  const unsigned char* rope;
  const unsigned char* scales;
  float mask;  // see token_mask()
};

/// For a piece that is not empty. Any token from its first on may be asked for.
template <class Config>
class row_finder {
 public:
  MLA_DEVICE row_finder(const decode_args<Config>& args, const piece& piece)
      : args_(args), entries_(piece.request.tokens.entries), end_(arch::uniform(piece.end)) {}

  /// The table entry to read and give to source().
  [[nodiscard]] MLA_DEVICE const std::int32_t* entry(int token) const {
    return entries_ +
           static_cast<unsigned>(paging_of<Config>::entry_of(min(token, end_ - 1), page_size_of(args_)));
  }

  [[nodiscard]] MLA_DEVICE row_source source(std::int32_t entry, int token) const {
    row_location row = locate_row(args_, entry, token);
    if (token >= end_) row.state = row_state::masked;
    return {address(args_.cache.latent, row), address(args_.cache.rope, row),
            address(args_.cache.block_scales, row), token_mask(row.state)};
  }

 private:
  /// In integers that may wrap, so that it is sound to compute for any entry, and needs no branch.
  template <class T>
  MLA_DEVICE static const unsigned char* address(const tensor<const T>& plane, row_location row) {
    const auto bytes = [](int index, std::int64_t stride) {
      return static_cast<std::uint32_t>(index) * (static_cast<std::uintptr_t>(stride) * sizeof(T));
    };
    const std::uintptr_t place = reinterpret_cast<std::uintptr_t>(plane.data) +
                                 bytes(row.page, plane.outer_stride) + bytes(row.offset, plane.inner_stride);
    const auto zeros = reinterpret_cast<std::uintptr_t>(arch::zero_row());
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<const unsigned char*>(row.state == row_state::present ? place : zeros);
  }

  const decode_args<Config>& args_;
  const std::int32_t* entries_;
  int end_;
};

/// The token of a tile that this thread helps to load in pass `pass`, and its place among the lanes that do.
template <class Layout>
MLA_DEVICE int loaded_token(int pass) {
  return (pass * Layout::pass_tokens) + (arch::thread_index() / Layout::row_lanes);
}

template <class Layout>
MLA_DEVICE int lane_in_row() {
  return arch::thread_index() % Layout::row_lanes;
}

}  // namespace mla::detail::cdna
