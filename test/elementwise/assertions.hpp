// What the tests of quantize, append and merge ask of a result.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "mla/core/status.hpp"

namespace mla::test {

/// Names the first place where two arrays differ.
testing::AssertionResult same_bytes(const std::vector<std::uint8_t>& got,
                                    const std::vector<std::uint8_t>& expected);

testing::AssertionResult refuses(const status& result, const std::string& argument);

}  // namespace mla::test
