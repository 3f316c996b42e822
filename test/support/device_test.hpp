// The base of every test that needs the back end.
#pragma once

#include <gtest/gtest.h>

#include "support/machine.hpp"

namespace mla::test {

/// Skips the test where there is no device.
class device_test : public testing::Test {
 protected:
  void SetUp() override {
    if (!machine().absent.empty()) GTEST_SKIP() << "nothing can run here: " << machine().absent;
  }
};

}  // namespace mla::test
