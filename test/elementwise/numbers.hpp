// Rounding by search among a type's values, which shares nothing with the library's bit arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include "mla/reference/call.hpp"

namespace mla::test {

using detail::oracle::number;
using detail::oracle::number_of;
using detail::oracle::value_of;

inline constexpr float inf = std::numeric_limits<float>::infinity();
inline constexpr float nan = std::numeric_limits<float>::quiet_NaN();

int bits_of(number type);

/// The code of the finite value nearest to x, the even one of two; for a NaN, the code that the library
/// promises.
int nearest_code(number type, float x);

/// Every value of a type, infinities and NaN included.
std::vector<float> every_value(number type);

/// Every value of a type, each midpoint of two, and the floats on either side of those midpoints.
std::vector<float> values_and_ties(number type);

/// N(0,1) values times `factor` that bf16 and fp16 both hold exactly, if `factor` is a modest power of two.
std::vector<float> coarse_normal(std::uint64_t key, std::int64_t count, float factor = 1.0F);

/// T holds each of the values exactly.
template <class T>
std::vector<T> stored_as(const std::vector<float>& values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    std::vector<T> stored(values.size());
    std::transform(values.begin(), values.end(), stored.begin(), from_float<T>);
    return stored;
  }
}

}  // namespace mla::test
