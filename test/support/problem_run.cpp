// Runs a problem and judges its result.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "mla/reference.hpp"
#include "support/problem.hpp"

namespace mla::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

void problem::upload_tables() const {
  for (const buffer& memory : tables_) memory.upload();
}

void problem::upload() {
  upload_tables();
  for (const buffer& memory : values_) memory.upload();
  for (buffer& memory : outputs_) {
    std::ranges::fill(memory.host(), output_fill());
    memory.upload();
  }
  workspace_.poison();
}

arguments problem::on_device() const {
  const auto device_address = [&](const void* pointer) {
    for (const std::deque<buffer>* group : {&values_, &tables_, &outputs_}) {
      for (const buffer& memory : *group) {
        if (void* address = memory.to_device(pointer)) return address;
      }
    }
    throw std::invalid_argument("a pointer in the arguments is not into the problem's memory");
  };
  const auto translate = [&]<class... T>(T*&... pointers) {
    ((pointers = pointers == nullptr ? nullptr : static_cast<T*>(device_address(pointers))), ...);
  };
  arguments to = args;
  translate(to.q_latent.data, to.q_rope.data, to.q_scale, to.qo_indptr);
  translate(to.latent.data, to.rope.data, to.block_scales.data, to.cache_scale);
  translate(to.page_list.indptr, to.page_list.indices, to.page_list.last_page_len);
  translate(to.block_table.table, to.block_table.lengths, to.top_k.slots, to.top_k.lengths);
  top_k_positions& sparse = to.top_k_positions;
  translate(sparse.positions, sparse.lengths, sparse.table, sparse.requests, to.shard.lengths);
  extra_arguments& extra = to.extra;
  translate(extra.latent.data, extra.rope.data, extra.block_scales.data, extra.top_k.slots,
            extra.top_k.lengths);
  translate(to.out.data, to.lse, to.sinks);
  return to;
}

AssertionResult problem::enqueue(entry which) const {
  const status result = config_->call(which, on_device(), stream_);
  return result.ok() ? AssertionSuccess() : AssertionFailure() << result.message();
}

AssertionResult problem::download() {
  stream_.synchronize();
  for (buffer& memory : outputs_) {
    memory.download();
    if (!memory.guards_intact()) return AssertionFailure() << "a guard of out or lse was overwritten";
  }
  if (!workspace_.guards_intact()) return AssertionFailure() << "a guard of the workspace was overwritten";
  if (spec_.layout != layout::padded) return AssertionSuccess();

  const std::span<const std::uint8_t> out = outputs_.front().host();
  std::vector<std::uint8_t> gaps(out.begin(), out.end());
  for (int token = 0; token < args.tokens; ++token) {
    for (int head = 0; head < args.heads; ++head) {
      std::fill_n(gaps.begin() + (args.out.row(token, head) - out.data()),
                  args.out.element_bytes * config_->latent, output_fill());
    }
  }
  if (std::ranges::count(gaps, output_fill()) == std::ssize(gaps)) return AssertionSuccess();
  return AssertionFailure() << "a gap between the rows of out was overwritten";
}

AssertionResult problem::run() {
  upload();
  const AssertionResult enqueued = enqueue();
  return enqueued ? download() : enqueued;
}

AssertionResult problem::decodes_right() {
  const AssertionResult ran = run();
  return ran ? is_right() : ran;
}

reference::verdict problem::errors() const {
  return detail::oracle::judge(config_->for_reference(args), reference::data::any, {});
}

AssertionResult problem::is_right(const std::vector<int>& requests) const {
  std::vector<int> judged = requests;
  if (config_->sparse()) {
    judged.clear();
    for (const int request : requests) {
      for (int token = first_token(request); token < first_token(request + 1); ++token)
        judged.push_back(token);
    }
  }
  // The bound in the 2-norm is promised for N(0,1) values at the scales of real models.
  const bool normal = !spec_.edit_query && !spec_.edit_row && !(extra_ && extra_->spec_.edit_row) &&
                      std::abs(args.sm_scale) <= 0.1352F;
  const reference::verdict verdict = detail::oracle::judge(
      config_->for_reference(args), normal ? reference::data::normal : reference::data::any, judged);
  if (verdict.ok()) return AssertionSuccess();
  return AssertionFailure() << verdict.failure << " (worst: relative error " << verdict.relative_error
                            << ", element " << verdict.element_error << " of its bound, lse "
                            << verdict.lse_error << ")";
}

AssertionResult problem::is_untouched() {
  const AssertionResult guarded = download();
  if (!guarded) return guarded;
  for (buffer& memory : outputs_) {
    if (std::ranges::count(memory.host(), output_fill()) != std::ssize(memory.host())) {
      return AssertionFailure() << "out or lse was written";
    }
  }
  return workspace_.is_poison() ? AssertionSuccess() : AssertionFailure() << "the workspace was written";
}

double problem::out(int token, int head, int column) const {
  if (config_->output == format::fp32)
    return reinterpret_cast<const float*>(args.out.row(token, head))[column];
  std::uint16_t code = 0;
  std::memcpy(&code, args.out.row(token, head) + (sizeof(code) * column), sizeof(code));
  using detail::oracle::number;
  return detail::oracle::value_of(config_->output == format::bf16 ? number::bf16 : number::fp16, code);
}

double problem::lse(int token, int head) const { return args.lse[(std::int64_t{token} * args.heads) + head]; }

std::vector<std::uint8_t> problem::bits(int first, int end) const {
  std::vector<std::uint8_t> bytes;
  const auto append = [&](const void* from, std::size_t count) {
    bytes.resize(bytes.size() + count);
    std::memcpy(bytes.data() + bytes.size() - count, from, count);
  };
  for (int token = first; token < (end < 0 ? args.tokens : end); ++token) {
    for (int head = 0; head < args.heads; ++head) {
      append(args.out.row(token, head), args.out.element_bytes * config_->latent);
      if (args.lse != nullptr) append(args.lse + (std::int64_t{token} * args.heads) + head, sizeof(float));
    }
  }
  return bytes;
}

}  // namespace mla::test
