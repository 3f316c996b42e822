// The library's entry points for one config.
#include <cstdio>

#include "../deal.hpp"
#include "config.hpp"
#include "mla/format/packed.hpp"
#include "probe.hpp"
#include "sim/control.hpp"

namespace mla::sim {
namespace {

using config = probed_config;
using layout = detail::row_layout<config>;

bool succeeded(const status& result) {
  if (!result.ok()) static_cast<void>(std::fprintf(stderr, "%s: %s\n", result.argument, result.rule));
  return result.ok();
}

call_shape with_constants(call_shape shape) {
  shape.heads = detail::constant_or<config::heads>(shape.heads);
  shape.page_size = detail::constant_or<config::page_size>(shape.page_size);
  shape.splits = detail::constant_or<config::splits>(shape.splits);
  if (std::is_same_v<config::paging, top_k>) shape.queries = 1;
  return shape;
}

/// A second cache stays empty.
void size_extra([[maybe_unused]] auto& extra) {
  if constexpr (requires { extra.cache; }) extra.cache.page_size = 1;
}

decode_args<config> sizes_and_tables(const call_shape& shape, const page_tables& tables) {
  decode_args<config> args;
  args.batch = static_cast<int>(shape.lengths.size());
  args.tokens = args.batch * shape.queries;
  args.heads = shape.heads;
  args.splits = shape.splits;
  args.cache.page_size = shape.page_size;
  size_extra(args.extra);
  args.sm_scale = shape.sm_scale;
  args.logit_cap = config::logit_cap ? 30 : 0;
  tables.describe(args.pages);
  return args;
}

}  // namespace

bool try_decode(call_shape shape) {
  shape = with_constants(shape);
  const page_tables tables(shape);
  decode_args<config> args = sizes_and_tables(shape, tables);
  if (!succeeded(workspace_size(args, args.workspace_bytes))) return false;

  const std::size_t query_rows = static_cast<std::size_t>(args.tokens) * args.heads;
  const std::size_t cache_rows = static_cast<std::size_t>(tables.pages) * shape.page_size;
  const std::size_t scale_bytes = cache_rows * packed_scale_bytes<config>;
  const auto page_bytes =
      detail::round_up<std::size_t>(std::size_t{packed_row_bytes<config>} * shape.page_size, 16);
  const std::size_t row_bytes = tables.pages * page_bytes;
  auto q = poisoned(query_rows * (config::latent + config::rope) * sizeof(config::query));
  auto rows = poisoned(row_bytes);
  auto scales = poisoned(scale_bytes);
  auto out = poisoned(query_rows * config::latent * sizeof(config::output));
  auto workspace = poisoned(args.workspace_bytes);
  std::vector<float> lse(query_rows, detail::not_a_number);
  args.q = packed_query<config>(q.data(), args.heads);
  args.cache = packed_cache<config>(rows.data(), tables.pages, shape.page_size, scales.data());
  args.out = packed_output<config>(out.data(), args.heads);
  args.lse = lse.data();
  args.workspace = workspace.data();

  const detail::oracle::call call = detail::oracle::describe(args);
  fill_inputs(call, tables);
  reset_counters();
  if (settings().counting) {
    watch(rows.data(), row_bytes);
    watch(scales.data(), scale_bytes);
  }
  return succeeded(mla::decode(args)) && judge(call);
}

bool try_schedule(call_shape shape) {
  shape = with_constants(shape);
  const page_tables tables(shape);
  const decode_args<config> args = sizes_and_tables(shape, tables);
  decode_plan plan;
  if (!succeeded(make_plan(args, plan))) return false;

  using loop = detail::select_mainloop<config, detail::arch::compiled_target, automatic>;
  std::printf("row_bytes %d\nlatent %d\nthreads %d\nlds_bytes %d\nworkgroups_per_cu %d\n", layout::bytes,
              config::latent, plan.threads, plan.shared_bytes, loop::workgroups_per_cu);
  std::printf("key_width %d\n", layout::key_width);
  for (const auto& [workgroup, piece] : deal<automatic>(args, plan))
    std::printf("piece %d %d %d %d\n", workgroup, piece.end - piece.begin, piece.rows, piece.parts);
  return true;
}

}  // namespace mla::sim
