// Decodes with a tile of one's own, such as scripts/tune prints. The call is the same as with the default
// config. A tile that cannot work fails to compile, with a sentence that says why.
//
//   nvcc -x cu -std=c++20 -O3 -Iinclude -gencode=arch=compute_90a,code=sm_90a examples/custom_tile.cpp
//   hipcc -x hip -std=c++20 -O3 -Iinclude --offload-arch=gfx942 examples/custom_tile.cpp
#include <cstddef>
#include <cstdint>
#include <cstdio>

#include "mla/mla.hpp"
#include "support/batch.hpp"

struct my_config : mla::default_config {
  using cache = mla::fp8_e4m3fn;

  // Constants fold into the kernel's index arithmetic.
  static constexpr int heads = 32;
  static constexpr int page_size = 16;

  // A field that is left out stays automatic. The CPU back end has no tile.
  static constexpr mla::tile gfx942_tile{.tokens = 32, .rows = 32, .waves = 4};
  static constexpr mla::tile gfx950_tile{.tokens = 64, .rows = 32, .stages = 2};
  static constexpr mla::tile sm_90a_tile{.rows = 32, .stages = 2};
};

int main() {
  return support::run_main([] {
    std::printf("device   %s\n", support::device_name().c_str());
    const support::random_batch<my_config> batch({5000, 1, 0, 777}, my_config::heads, my_config::page_size);
    mla::decode_args<my_config> args = batch.args();

    support::check(support::backend::workspace_size(args, args.workspace_bytes));
    const support::buffer<std::byte> workspace(static_cast<std::int64_t>(args.workspace_bytes));
    args.workspace = workspace.data();

    support::check(support::backend::decode(args, support::queue()));
    return batch.check_output() ? 0 : 1;
  });
}
