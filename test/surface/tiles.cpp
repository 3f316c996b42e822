// Hopper tiles with as many stages as version 0.1 allowed, where shared memory is tightest. It only has to
// compile.
#include <mla/mla.hpp>

namespace {

template <class Query, class Cache, int Rows, int Stages>
struct config : mla::default_config {
  using query = Query;
  using cache = Cache;
  static constexpr mla::tile sm_90a_tile{.rows = Rows, .stages = Stages};
};

template <class... Configs>
bool can_plan() {
  mla::decode_plan plan;
  return (mla::make_plan(mla::decode_args<Configs>{}, plan).ok() && ...);
}

}  // namespace

int main() {
  using fp8 = mla::fp8_e4m3fn;
  const bool planned = can_plan<config<fp8, mla::ds_v32, 16, 4>, config<fp8, mla::ds_v32, 32, 4>,
                                config<fp8, fp8, 32, 5>, config<fp8, fp8, 64, 4>>();
  return planned ? 0 : 1;
}
