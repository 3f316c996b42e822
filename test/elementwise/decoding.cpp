// The library's reading of every code of every number type, against the reference's.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "elementwise/numbers.hpp"

namespace mla::test {
namespace {

template <class T>
void expect_every_code_read() {
  for (int code = 0; code < 1 << (8 * sizeof(T)); ++code) {
    const double expected = value_of(number_of<T>(), code);
    const float got = to_float(T{static_cast<decltype(T::bits)>(code)});
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(got)
                                     : got == expected && std::signbit(got) == std::signbit(expected))
        << "code " << code << " reads as " << got;
  }
}

TEST(Numbers, EveryCodeReadsAsItsDefinition) {
  expect_every_code_read<bf16>();
  expect_every_code_read<fp16>();
  expect_every_code_read<fp8_e4m3fn>();
  expect_every_code_read<fp8_e4m3fnuz>();
  expect_every_code_read<e8m0>();
  for (int code = 0; code < 256; ++code) {
    const fp4_e2m1x2 pair{static_cast<std::uint8_t>(code)};
    EXPECT_EQ(detail::element<fp4_e2m1x2>::read(&pair, 0), value_of(number::e2m1, code % 16));
    EXPECT_EQ(detail::element<fp4_e2m1x2>::read(&pair, 1), value_of(number::e2m1, code / 16));
  }
}

}  // namespace
}  // namespace mla::test
