#include "elementwise/numbers.hpp"

#include <array>
#include <cmath>
#include <cstddef>
#include <span>

#include "support/values.hpp"

namespace mla::test {
namespace {

/// The finite values from zero up, in the order of their codes.
const std::vector<double>& magnitudes(number type) {
  static std::array<std::vector<double>, 7> tables;
  std::vector<double>& table = tables.at(static_cast<std::size_t>(type));
  if (!table.empty()) return table;
  for (int code = 0; code < 1 << (bits_of(type) - 1) && std::isfinite(value_of(type, code)); ++code) {
    table.push_back(value_of(type, code));
  }
  return table;
}

int nan_code(number type) {
  if (type == number::bf16) return 0x7FC0;
  if (type == number::fp16) return 0x7E00;
  if (type == number::e4m3fn) return 0x7F;
  return type == number::e4m3fnuz ? 0x80 : 0;
}

}  // namespace

int bits_of(number type) {
  if (type == number::e2m1) return 4;
  return type == number::bf16 || type == number::fp16 ? 16 : 8;
}

int nearest_code(number type, float x) {
  if (std::isnan(x)) return nan_code(type);
  const std::vector<double>& table = magnitudes(type);
  const double magnitude = std::min<double>(std::abs(x), table.back());
  auto code = static_cast<int>(std::lower_bound(table.data(), &table.back(), magnitude) - table.data());
  if (code > 0) {
    const double midpoint = (table[code - 1] + table[code]) / 2;
    if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 1)) --code;
  }
  const bool negative = std::signbit(x) && (type != number::e4m3fnuz || code != 0);
  return negative ? code | 1 << (bits_of(type) - 1) : code;
}

std::vector<float> every_value(number type) {
  std::vector<float> values(std::size_t{1} << bits_of(type));
  for (int code = 0; code < std::ssize(values); ++code)
    values[code] = static_cast<float>(value_of(type, code));
  return values;
}

std::vector<float> values_and_ties(number type) {
  std::vector<float> values = every_value(type);
  const std::vector<double>& table = magnitudes(type);
  for (std::size_t i = 1; i < table.size(); ++i) {
    const auto tie = static_cast<float>((table[i - 1] + table[i]) / 2);
    values.insert(values.end(), {tie, -tie, std::nextafter(tie, 0.0F), -std::nextafter(tie, inf)});
  }
  values.insert(values.end(), {std::numeric_limits<float>::max(), -std::numeric_limits<float>::denorm_min()});
  return values;
}

std::vector<float> coarse_normal(std::uint64_t key, std::int64_t count, float factor) {
  std::vector<float> values(static_cast<std::size_t>(count));
  constexpr std::size_t row = 512;  // fill_normal makes one row at a time
  for (std::size_t i = 0; i < values.size(); i += row) {
    fill_normal(mix(key, i), 32.0F, std::span(values).subspan(i, std::min(row, values.size() - i)));
  }
  for (float& value : values) value = std::round(value) / 32 * factor;
  return values;
}

}  // namespace mla::test
