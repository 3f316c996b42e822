// Builds a problem's tensors and tables.
#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "mla/cpu/threads.hpp"
#include "support/problem.hpp"
#include "support/values.hpp"

namespace mla::test {
namespace {

enum key_kind { query_key, row_key, hole_key };

struct tensor_shape {
  std::int64_t outer;
  std::int64_t inner;
  test::layout layout;
  std::uint8_t fill;
  bool written = false;
};

using named_part = std::pair<plane*, row_part>;

/// One allocation whose rows hold these parts, in order.
void add_fused(std::deque<buffer>& buffers, const tensor_shape& shape, const std::vector<named_part>& parts) {
  const std::int64_t alignment = parts.size() > 1 ? 16 : 1;
  std::int64_t row_bytes = 0;
  for (const auto& [view, part] : parts) row_bytes += detail::round_up<std::int64_t>(part.bytes, alignment);
  if (row_bytes == 0) return;

  const bool padded = shape.layout == layout::padded;
  std::int64_t inner_stride = row_bytes + (padded ? 48 : 0);
  std::int64_t outer_stride = (shape.inner * inner_stride) + (padded ? 80 : 0);
  std::uint8_t* first =
      buffers.emplace_back(shape.outer * outer_stride, shape.fill, shape.written).host().data();
  if (shape.layout == layout::transposed) {
    outer_stride = row_bytes;
    inner_stride = shape.outer * row_bytes;
  } else if (shape.layout == layout::reversed && shape.outer > 0) {
    first += (shape.outer * outer_stride) - row_bytes;
    outer_stride = -outer_stride;
    inner_stride = -inner_stride;
  }
  for (const auto& [view, part] : parts) {
    const std::int64_t size = part.element_bytes;
    if (part.bytes > 0) *view = {first, outer_stride / size, inner_stride / size, size};
    first += detail::round_up<std::int64_t>(part.bytes, alignment);
  }
}

void add_tensors(std::deque<buffer>& buffers, const tensor_shape& shape,
                 const std::vector<named_part>& parts) {
  if (shape.layout != layout::split && shape.layout != layout::transposed) {
    add_fused(buffers, shape, parts);
    return;
  }
  for (const named_part& part : parts) add_fused(buffers, shape, {part});
}

int pages_for(int length, int page_size) { return (length + page_size - 1) / page_size; }

int constant_or(int constant, int value) { return constant == dynamic ? value : constant; }

}  // namespace

problem::problem(const test::config& config, test::spec spec) : config_(&config), spec_(std::move(spec)) {
  if (spec_.queries.empty() && spec_.padding > 0)
    spec_.queries.assign(spec_.lengths.size(), spec_.each_queries);
  first_tokens_.push_back(0);
  for (std::size_t r = 0; r < spec_.lengths.size(); ++r) {
    first_tokens_.push_back(first_tokens_.back() +
                            (spec_.queries.empty() ? spec_.each_queries : spec_.queries.at(r)));
  }
  args.tokens = first_tokens_.back() + spec_.padding;
  args.batch = config.sparse() ? args.tokens : requests();
  args.heads = constant_or(config.heads, spec_.heads);
  args.page_size = constant_or(config.page_size, spec_.page_size);
  args.splits = constant_or(config.splits, spec_.splits);
  args.causal = spec_.causal;
  args.window = spec_.window;
  args.batch_invariant = spec_.batch_invariant;
  args.sm_scale = spec_.sm_scale;
  args.logit_cap = config.logit_cap ? spec_.logit_cap : 0;
  if (spec_.q_scale) args.q_scale = add_floats({*spec_.q_scale});
  if (spec_.cache_scale) args.cache_scale = add_floats({*spec_.cache_scale});
  if (!spec_.sinks.empty()) {
    std::vector<float> sinks(args.heads);
    for (std::size_t h = 0; h < sinks.size(); ++h) sinks[h] = spec_.sinks[h % spec_.sinks.size()];
    args.sinks = add_floats(sinks);
  }
  deal_pages();
  make_queries();
  make_cache();
  make_tables();
  make_outputs();
}

problem& problem::add_extra(test::spec spec) {
  if (!config_->extra_cache) throw std::invalid_argument("the config has no second cache");
  extra_config_ = std::make_unique<test::config>(*config_);
  extra_config_->cache = *config_->extra_cache;
  extra_config_->cache_row = describe_shipped(extra_config_->cache, config_->latent, config_->rope);
  extra_config_->page_size = dynamic;
  spec.seed += spec_.seed;
  spec.cache_scale = spec_.cache_scale;
  spec.heads = spec.splits = 1;  // its q and outputs go unused
  extra_ = std::make_unique<problem>(*extra_config_, std::move(spec));
  const arguments& own = extra_->args;
  if (own.tokens != args.tokens) throw std::invalid_argument("the two specs differ in their query tokens");
  args.extra = {own.latent, own.rope, own.block_scales, own.pages, own.page_size, own.top_k};
  for (buffer& memory : extra_->values_) values_.push_back(std::move(memory));
  for (buffer& memory : extra_->tables_) tables_.push_back(std::move(memory));
  return *extra_;
}

void problem::deal_pages() {
  constexpr int spare_pages = 2;
  args.pages = spare_pages;
  for (const int length : spec_.lengths) args.pages += pages_for(local_length(length), args.page_size);
  std::vector<std::int32_t> ids(args.pages);
  std::iota(ids.begin(), ids.end(), 0);
  generator random(spec_.page_seed);
  const int first = spec_.page_seed % 2 == 0 ? 1 : 0;
  for (int i = first; i < args.pages; ++i) std::swap(ids[i], ids[random.between(i, args.pages - 1)]);

  auto next = ids.begin() + spare_pages;
  for (const int length : spec_.lengths) {
    const auto end = next + pages_for(local_length(length), args.page_size);
    pages_.emplace_back(std::exchange(next, end), end);
  }
}

void problem::make_queries() {
  const row_format stored = describe_shipped(config_->query, config_->latent, config_->rope);
  const row_parts& parts = stored.parts;
  const std::uint8_t fill = spec_.zero_unused ? 0 : stored.poison;
  add_tensors(values_, {args.tokens, args.heads, spec_.layout, fill},
              {{&args.q_latent, parts.latent}, {&args.q_rope, parts.rope}});

  // Under top_k the padding tokens are requests like any other, so their q is in use.
  const int used_tokens = config_->sparse() ? args.tokens : first_tokens_.back();
  std::vector<float> values(config_->width());
  int request = 0;
  for (int token = 0; token < used_tokens; ++token) {
    while (request < requests() && first_token(request + 1) <= token) ++request;
    const int query = token - first_token(request);
    for (int head = 0; head < args.heads; ++head) {
      fill_normal(key(request, query_key, (query * args.heads) + head), 1 / spec_.q_scale.value_or(1),
                  values);
      if (spec_.edit_query && request < requests()) spec_.edit_query(request, query, head, values);
      stored.encode(values, true, {args.q_latent.row(token, head), args.q_rope.row(token, head), nullptr});
    }
  }
}

void problem::make_cache() {
  const row_format& stored = config_->cache_row;
  const row_parts& parts = stored.parts;
  const std::uint8_t fill = spec_.zero_unused ? 0 : stored.poison;
  const tensor_shape shape{args.pages, args.page_size, spec_.layout, fill};
  if (stored.scales_apart) {
    add_tensors(values_, shape, {{&args.latent, parts.latent}, {&args.rope, parts.rope}});
    // The scales' base must be aligned to 4 bytes, and that of reversed rows of 18 bytes would not be.
    const layout order = spec_.layout == layout::reversed ? layout::packed : spec_.layout;
    add_tensors(values_, {args.pages, args.page_size, order, fill}, {{&args.block_scales, parts.scales}});
  } else {
    add_tensors(values_, shape,
                {{&args.latent, parts.latent}, {&args.block_scales, parts.scales}, {&args.rope, parts.rope}});
  }

  std::vector<std::pair<int, int>> tokens;
  for (int request = 0; request < requests(); ++request) {
    for (int token = 0; token < local_length(spec_.lengths[request]); ++token)
      tokens.emplace_back(request, token);
  }
  constexpr std::int64_t tokens_at_once = 1024;
  detail::parallel_for(
      detail::ceil_div<std::int64_t>(std::ssize(tokens), tokens_at_once), [&](std::int64_t chunk) {
        std::vector<float> values(config_->width());
        const std::int64_t end = std::min<std::int64_t>((chunk + 1) * tokens_at_once, std::ssize(tokens));
        for (std::int64_t i = chunk * tokens_at_once; i < end; ++i) {
          const auto [request, token] = tokens[i];
          const int position = (((token / spec_.interleave * spec_.ranks) + spec_.rank) * spec_.interleave) +
                               (token % spec_.interleave);
          fill_normal(key(request, row_key, position), 1 / spec_.cache_scale.value_or(1), values);
          if (spec_.edit_row) spec_.edit_row(request, position, values);
          stored.encode(values, spec_.edit_row != nullptr,
                        {row(args.latent, request, token), row(args.rope, request, token),
                         row(args.block_scales, request, token)});
        }
      });
}

void problem::make_tables() {
  const std::size_t batch = args.batch;
  const int gap = spec_.layout == layout::padded ? 5 : 0;
  const int longest = batch == 0 || spec_.lengths.empty() ? 0 : local_length(std::ranges::max(spec_.lengths));
  if (config_->paging == table::page_list) {
    offsets = add_table(batch + 1);
    entries = add_table(args.pages + gap + pages_for(spec_.spare_tokens, args.page_size));
    lengths = add_table(batch);
    args.page_list = {offsets.data(), entries.data(), std::ssize(entries), lengths.data()};
  } else if (config_->paging == table::block_table) {
    const int width = pages_for(longest + (spec_.spare_tokens / std::max(args.batch, 1)), args.page_size);
    entries = add_table(batch * (width + gap));
    lengths = add_table(batch);
    args.block_table = {entries.data(), width, width + gap, lengths.data()};
  } else {
    const int k = longest + spec_.holes;
    entries = add_table(batch * (k + gap));
    if (spec_.list_lengths) lengths = add_table(batch);
    args.top_k = {entries.data(), k, k + gap, spec_.list_lengths ? lengths.data() : nullptr};
    if (config_->positions()) make_page_ids();
  }
  if (!config_->sparse() && (!spec_.queries.empty() || spec_.padding > 0)) {
    qo_indptr = add_table(batch + 1);
    std::ranges::copy(first_tokens_, qo_indptr.begin());
    args.qo_indptr = qo_indptr.data();
  }
  if (!config_->sparse() && spec_.ranks > 1) {
    shard_lengths = add_table(batch);
    args.shard = {spec_.rank, spec_.ranks, shard_lengths.data(), spec_.interleave};
  }
  set_lengths(spec_.lengths);
}

void problem::make_page_ids() {
  int width = 0;
  for (const std::vector<std::int32_t>& own : pages_) width = std::max(width, static_cast<int>(own.size()));
  const int stride = width + (spec_.layout == layout::padded ? 3 : 0);
  page_ids = add_table(pages_.size() * stride);
  table_rows = add_table(args.tokens);
  const top_k& lists = args.top_k;
  args.top_k_positions = {lists.slots, lists.k, lists.stride, lists.lengths,    page_ids.data(),
                          requests(),  width,   stride,       table_rows.data()};
  // Padding tokens keep a junk row where a length of 0 allows it.
  if (!spec_.list_lengths) std::ranges::fill(table_rows, 0);
  for (int request = 0; request < requests(); ++request) {
    std::ranges::copy(pages_[request], page_ids.data() + page_index(request, 0));
    for (int token = first_token(request); token < first_token(request + 1); ++token)
      table_rows[token] = requests() - 1 - request;
  }
}

void problem::set_lengths(const std::vector<int>& shorter) {
  const std::array<std::int32_t, 4> junk{0, 0x7FFFFFFF, -1, -123456789};
  for (std::size_t i = 0; i < entries.size(); ++i) entries[i] = junk[i % junk.size()];
  if (!shard_lengths.empty()) std::ranges::copy(shorter, shard_lengths.begin());
  if (config_->sparse()) {
    list_slots(shorter);
  } else {
    list_pages(shorter);
  }
}

void problem::list_pages(const std::vector<int>& whole_lengths) {
  if (!offsets.empty()) offsets[0] = 0;
  for (int request = 0; request < requests(); ++request) {
    const int length = local_length(whole_lengths.at(request));
    const int pages = pages_for(length, args.page_size);
    const int queries = std::max(first_token(request + 1) - first_token(request), 1);
    const int oldest = spec_.window == 0 ? 0 : std::max(length - queries + 1 - spec_.window, 0);
    for (int page = oldest / args.page_size; page < pages; ++page)
      entries[entry_index(request, 0) + page] = pages_[request][page];
    lengths[request] = length;
    if (config_->paging == table::page_list) {
      offsets[request + 1] = offsets[request] + pages;
      // At page size 1 some callers pass the length here, and the others 1.
      const bool whole = length == 0 || (args.page_size == 1 && request % 2 == 0);
      if (!whole) lengths[request] = length - ((pages - 1) * args.page_size);
    }
  }
}

void problem::list_slots(const std::vector<int>& whole_lengths) {
  const auto clear = [&](int token, int k) {
    std::fill_n(entries.data() + (token * args.top_k.stride), k, -1);
    if (spec_.list_lengths) lengths[token] = k;
  };
  for (int token = first_tokens_.back(); token < args.tokens; ++token)
    clear(token, spec_.list_lengths ? 0 : args.top_k.k);
  for (int request = 0; request < requests(); ++request) {
    for (int token = first_token(request); token < first_token(request + 1); ++token) {
      const int hidden = spec_.causal ? first_token(request + 1) - 1 - token : 0;
      const int visible = local_length(std::max(whole_lengths.at(request) - hidden, 0));
      generator random(key(request, hole_key, token - first_token(request)));
      const int k = spec_.list_lengths ? visible + spec_.holes : args.top_k.k;
      clear(token, k);
      for (int i = 0, count = 0; count < visible; ++i) {
        if (random.between(1, k - i) <= visible - count)
          entries[(token * args.top_k.stride) + i] = listed(request, count++);
      }
    }
  }
}

void problem::make_outputs() {
  const row_parts parts = describe_shipped(config_->output, config_->latent, 0).parts;
  add_tensors(outputs_, {args.tokens, args.heads, spec_.layout, output_fill(), true},
              {{&args.out, parts.latent}});
  args.lse =
      outputs_.emplace_back(sizeof(float) * args.tokens * args.heads, output_fill()).host<float>().data();

  const status sized = config_->workspace_size(args, args.workspace_bytes);
  if (!sized.ok()) throw std::invalid_argument(sized.message());
  workspace_ = scratch(args.workspace_bytes, spec_.workspace_on_lines);
  if (args.workspace_bytes > 0) args.workspace = workspace_.device();
}

int problem::first_token(int request) const { return first_tokens_.at(request); }

std::size_t problem::entry_index(int request, int token) const {
  if (config_->paging == table::page_list) return offsets[request] + (token / args.page_size);
  if (config_->paging == table::block_table)
    return (request * args.block_table.stride) + (token / args.page_size);
  const auto first = entries.begin() + (first_token(request) * args.top_k.stride);
  return std::find(first, first + args.top_k.k, listed(request, token)) - entries.begin();
}

std::size_t problem::page_index(int request, int token) const {
  return ((requests() - 1 - request) * args.top_k_positions.table_stride) + (token / args.page_size);
}

std::uint8_t* problem::row(const plane& part, int request, int token) const {
  return part.row(pages_[request][token / args.page_size], token % args.page_size);
}

int problem::local_length(int whole_length) const {
  const int round = spec_.ranks * spec_.interleave;
  return (whole_length / round * spec_.interleave) +
         std::clamp((whole_length % round) - (spec_.rank * spec_.interleave), 0, spec_.interleave);
}

std::int32_t problem::listed(int request, int token) const {
  if (config_->positions()) return token;
  return (pages_[request][token / args.page_size] * args.page_size) + (token % args.page_size);
}

std::uint64_t problem::key(int request, int kind, int index) const {
  const int id = request < std::ssize(spec_.ids) ? spec_.ids[request] : request;
  return mix(mix(mix(spec_.seed, id), kind), index);
}

std::span<std::int32_t> problem::add_table(std::size_t count) {
  return tables_.emplace_back(count * sizeof(std::int32_t), 0x7F, false).host<std::int32_t>();
}

const float* problem::add_floats(const std::vector<float>& floats) {
  const std::span<float> host =
      values_.emplace_back(floats.size() * sizeof(float), 0xFF, false).host<float>();
  std::ranges::copy(floats, host.begin());
  return host.data();
}

}  // namespace mla::test
