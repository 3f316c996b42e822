// The config that teeth_test.cpp runs: the one whose cache reaches the fp8 matrix unit on both chips.
#define MLA_PROBE_CONFIG                                  \
  using cache = own_fp8;                                  \
  static constexpr auto precision = mla::precision::fast; \
  static constexpr tile gfx942_tile{.rows = 16}, gfx950_tile{.rows = 16};

#include "probe/instance.cpp"  // NOLINT(bugprone-suspicious-include)
