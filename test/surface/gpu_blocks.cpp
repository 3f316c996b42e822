// The names that need a GPU compiler and came with version 0.2. It is only compiled.
#include <cstddef>
#include <mla/mla.hpp>

// NOLINTBEGIN(misc-use-internal-linkage): a compiler may skip what nothing can call
namespace user {

struct config : mla::default_config {
  static constexpr int heads = 16;
};

using decoder = mla::block::decode<config, 16>;
using reducer = mla::block::reduce<config>;

MLA_KERNEL(decoder::max_threads, decoder::workgroups_per_cu) void first_half(
    const mla::block::parameters<config, 16> call, int* const splits) {
  decoder workgroup(call);
  workgroup.schedule();
  *splits = workgroup.args().splits;
}

MLA_KERNEL(reducer::max_threads, reducer::workgroups_per_cu) void second_half(
    const mla::block::parameters<config> call, int* const splits) {
  const reducer workgroup(call);
  workgroup.store_results();
  *splits = workgroup.args().splits;
}

bool own_decode(const mla::decode_args<config>& args, mla::stream stream, int* splits) {
  mla::decode_plan plan;
  return mla::make_plan<16>(args, plan).ok() &&
         mla::launch(first_half, second_half, args, stream, splits).ok();
}

using scorer = mla::block::score_tokens<mla::default_select_config>;
using chooser = mla::block::choose_tokens;
static_assert(scorer::threads > 0 && chooser::threads > 0);

MLA_KERNEL(scorer::max_threads, scorer::workgroups_per_cu) void score(
    const mla::block::score_parameters<mla::default_select_config> call, const bool /*plain*/) {
  scorer::run(call);
}

MLA_KERNEL(chooser::max_threads, chooser::workgroups_per_cu) void choose(
    const mla::block::choose_parameters call, const bool plain) {
  if (plain) {
    chooser::store_positions(call);
  } else {
    chooser::for_each_position(
        call, [&](int token, int i, int position) { call.positions.row(token)[call.k - 1 - i] = position; });
  }
}

bool own_indexer(const mla::select_args<>& args, mla::stream stream) {
  return mla::launch(score, choose, args, stream, true).ok();
}

/// Each call can be made with a stream and without.
template <class... Stream>
concept has_entry_points = requires(const mla::select_args<>& args, std::size_t bytes, Stream... stream) {
  mla::workspace_size(args, bytes).ok();
  mla::validate(args, stream...).ok();
  mla::select_tokens(args, stream...).ok();
  mla::append(mla::append_keys_args<>{}, stream...).ok();
  mla::gather(mla::gather_args<config>{}, stream...).ok();
  mla::quantize_output(mla::quantize_output_args<>{}, stream...).ok();
};
static_assert(has_entry_points<> && has_entry_points<mla::stream>);

}  // namespace user
// NOLINTEND(misc-use-internal-linkage)
