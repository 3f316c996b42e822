#include "elementwise/assertions.hpp"

#include <algorithm>

namespace mla::test {

testing::AssertionResult same_bytes(const std::vector<std::uint8_t>& got,
                                    const std::vector<std::uint8_t>& expected) {
  if (got.size() != expected.size())
    return testing::AssertionFailure() << got.size() << " bytes, not " << expected.size();
  const auto [a, b] = std::mismatch(got.begin(), got.end(), expected.begin());
  if (a == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "byte " << a - got.begin() << " is " << int{*a} << ", not "
                                     << int{*b};
}

testing::AssertionResult refuses(const status& result, const std::string& argument) {
  if (result.code == status_code::invalid_argument && result.argument == argument)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the status is: " << result.message();
}

}  // namespace mla::test
