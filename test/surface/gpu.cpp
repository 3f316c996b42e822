// Every public name that needs a GPU compiler. It is only compiled.
#include <cstddef>
#include <mla/mla.hpp>

static_assert(MLA_GPU && MLA_HIP != MLA_CUDA);

// NOLINTBEGIN(misc-use-internal-linkage): a compiler may skip what nothing can call
namespace user {

/// The tiles are in the form that scripts/tune prints.
struct tuned : mla::default_config {
  using cache = mla::fp8_e4m3fn;
  static constexpr mla::tile gfx942_tile{.tokens = 64, .rows = 16, .waves = 4, .stages = 2};
  static constexpr mla::tile gfx950_tile{.tokens = 64, .rows = 16, .waves = 8, .stages = 3};
  static constexpr mla::tile sm_90a_tile{.rows = 16, .stages = 2};
};

static_assert(mla::decode_plan{} == mla::decode_plan{});

using decoder = mla::block::decode<tuned>;
using reducer = mla::block::reduce<tuned>;

MLA_HOST_DEVICE mla::vec<float, 4> doubled(mla::vec<float, 4> values) {
  for (int i = 0; i < 4; ++i) values[i] *= 2;
  return values;
}

MLA_DEVICE void finish(const mla::decode_args<tuned>& args, const mla::block::result& result) {
  mla::block::store(args, {.token = result.token,
                           .head = result.head,
                           .column = result.column,
                           .values = doubled(result.values),
                           .lse = result.lse});
}

MLA_KERNEL(decoder::max_threads, decoder::workgroups_per_cu) void first_half(
    const mla::decode_args<tuned> args, const mla::decode_plan plan, bool plain) {
  decoder workgroup(args, plan);
  workgroup.schedule();
  workgroup.store_padding();
  workgroup.for_each_piece([&](auto& state, const mla::block::piece& piece) {
    workgroup.attend(state, piece);
    if (!piece.is_whole()) {
      workgroup.store_partial(state, piece);
    } else if (plain) {
      workgroup.store_result(state, piece);
    } else {
      workgroup.for_each_result(state, piece,
                                [&](const mla::block::result& result) { finish(args, result); });
    }
  });
}

MLA_KERNEL(reducer::max_threads, reducer::workgroups_per_cu) void second_half(
    const mla::decode_args<tuned> args, const mla::decode_plan plan, bool plain) {
  const reducer workgroup(args, plan);
  if (plain) {
    workgroup.store_results();
  } else {
    workgroup.for_each_result([&](const mla::block::result& result) { finish(args, result); });
  }
}

bool own_kernels(const mla::decode_args<tuned>& args, mla::stream stream) {
  mla::decode_plan plan;
  return mla::make_plan(args, plan).ok() && mla::check(args, plan).ok() &&
         plan.workgroups + plan.threads + plan.shared_bytes + reducer::threads > 0 &&
         plan.workspace_bytes > 0 && plan.reduce_workgroups > 0 && mla::reduce(args, plan, stream).ok() &&
         mla::reduce(args, plan).ok();
}

/// Each call is made with a stream and without.
template <class... Stream>
bool entry_points(Stream... stream) {
  const mla::decode_args<tuned> args;
  const mla::quantize_args<mla::bf16, mla::fp8_e4m3fn> quantized;
  std::size_t bytes = 0;
  return mla::workspace_size(args, bytes).ok() && mla::check(args).ok() &&
         mla::validate(args, stream...).ok() && mla::decode(args, stream...).ok() &&
         mla::decode_partials(args, stream...).ok() && mla::reduce(args, stream...).ok() &&
         mla::workspace_size(quantized, bytes).ok() && mla::quantize(quantized, stream...).ok() &&
         mla::append(mla::append_args<tuned>{}, stream...).ok() &&
         mla::merge(mla::merge_args<float>{}, stream...).ok();
}

template bool entry_points();
template bool entry_points(mla::stream);

}  // namespace user
// NOLINTEND(misc-use-internal-linkage)
