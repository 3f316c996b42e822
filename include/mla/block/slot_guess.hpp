// How the reduce kernel reads its list while the decode kernel may still be writing it.
#pragma once

#include <cstdint>

#include "mla/arch/arch.hpp"
#include "mla/launch/policy.hpp"
#include "mla/schedule/workspace.hpp"

namespace mla::detail {

/// A wave's reading of one or two slots, which may be from before the decode kernel wrote them. Each lane
/// holds one word. Such a guess is bounded before use, and read again after the wait, so neither read may
/// become a non-coherent load through __ldg or __restrict__.
class slot_guess {
 public:
  MLA_DEVICE explicit slot_guess(const cut_piece& first) : address_(own_word(first)), word_(*address_) {}

  MLA_DEVICE void add(const cut_piece& second) {
    if (arch::thread_index() / words % 2 == 0) return;
    address_ = own_word(second);
    word_ = *address_;
  }

  /// What slot 0 or 1 held.
  [[nodiscard]] MLA_DEVICE cut_piece piece(int slot) const {
    vec<std::int32_t, words> all;
    MLA_UNROLL
    for (int i = 0; i < words; ++i) all[i] = arch::from_lane(word_, (slot * words) + i);
    return bit_cast<cut_piece>(all);
  }

  /// Waits for the decode kernel, and starts to read the slots again.
  [[nodiscard]] MLA_DEVICE std::int32_t wait_and_read() const {
    chosen_launch::wait_for_previous();
    return chosen_launch::overlaps ? *address_ : word_;
  }
  [[nodiscard]] MLA_DEVICE bool holds(std::int32_t now) const {
    return !chosen_launch::overlaps || !arch::any(now != word_);
  }

 private:
  static constexpr int words = sizeof(cut_piece) / sizeof(std::int32_t);

  MLA_DEVICE static const std::int32_t* own_word(const cut_piece& slot) {
    return reinterpret_cast<const std::int32_t*>(&slot) + (arch::thread_index() % words);
  }

  const std::int32_t* address_;
  std::int32_t word_;
};

}  // namespace mla::detail
