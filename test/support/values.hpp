// Random values, and their bytes in each format.
#pragma once

#include <cstdint>
#include <span>

#include "support/config.hpp"

namespace mla::test {

/// A well-mixed function of both arguments.
std::uint64_t mix(std::uint64_t key, std::uint64_t more);

/// The same numbers from every standard library, so that a seed names one problem everywhere.
class generator {
 public:
  explicit generator(std::uint64_t seed) : seed_(seed) {}

  /// From `low` to `high`, both included.
  int between(int low, int high) {
    return low + static_cast<int>(mix(seed_, drawn_++) % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

/// N(0,1) values times `factor`, which depend on the key alone.
void fill_normal(std::uint64_t key, float factor, std::span<float> values);

/// One of the up to three parts of a row.
struct row_part {
  std::int64_t bytes = 0;
  std::int64_t element_bytes = 1;
};

struct row_parts {
  row_part latent;
  row_part rope;
  row_part scales;
};

row_parts parts_of(format type, int latent, int rope);

/// A byte that reads as NaN, or makes its row NaN, in every part of a row.
std::uint8_t poison_of(format type);

struct row_bytes {
  std::uint8_t* latent;
  std::uint8_t* rope;
  std::uint8_t* scales;
};

/// Rounds to the format. With `exact`, every block scale is a power of two.
void encode(format type, std::span<const float> latent, std::span<const float> rope, bool exact,
            row_bytes to);

}  // namespace mla::test
