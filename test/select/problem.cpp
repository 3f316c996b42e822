#include "select/problem.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "support/values.hpp"

namespace mla::test::indexer {
namespace {

// Every row is longer than it needs to be.
constexpr int q_stride = index_width + 16;
constexpr int row_gap = 3;
constexpr std::int32_t wild = 0x7F7F7F7F;

constexpr std::size_t count(std::int64_t a, std::int64_t b = 1, std::int64_t c = 1) {
  return static_cast<std::size_t>(a * b * c);
}

/// About N(0,1), or one of -1, 0 and 1.
float draw(data kind, generator& random) {
  if (kind == data::integers) return static_cast<float>(random.between(-1, 1));
  return static_cast<float>(random.between(-1000, 1000) + random.between(-1000, 1000)) / 800;
}

void write_fp8(bool fnuz, data kind, generator random, std::uint8_t* codes) {
  for (int i = 0; i < index_width; ++i) {
    const float value = draw(kind, random);
    codes[i] = fnuz ? from_float<fp8_e4m3fnuz>(value).bits : from_float<fp8_e4m3fn>(value).bits;
    if (kind != data::any_codes) continue;
    const auto code = static_cast<std::uint8_t>(random.between(0, 255));
    if (fnuz ? code != 0x80 : code % 0x80 != 0x7F) codes[i] = code;
  }
}

void write_mxfp4(data kind, generator random, int position, std::uint8_t* codes, std::uint8_t* scales) {
  // The integers have magnitudes of 0 and 1.
  const int mask = kind == data::integers ? 0xAA : 0xFF;
  for (int i = 0; i < index_width / 2; ++i)
    codes[i] = static_cast<std::uint8_t>(random.between(0, 255) & mask);
  const int spread = kind == data::any_codes ? 24 : kind == data::integers ? 1 : 2;
  const int rise = kind == data::rising ? std::min(position / 512, 60) : 0;
  for (int i = 0; i < 4; ++i) scales[i] = static_cast<std::uint8_t>(127 + rise - random.between(0, spread));
}

}  // namespace

struct problem::sizes {
  int heads;
  int code_bytes;
  int tokens;
  int pages = 2;  // that no request has
  int width = 1;
  int longest = 1;

  explicit sizes(const spec& wanted)
      : heads(64 >> static_cast<int>(wanted.config)),
        code_bytes(wanted.config == config::mxfp4_16 ? 64 : 128),
        tokens(wanted.padding) {
    for (const request& one : wanted.requests) {
      const int own = detail::ceil_div(one.length, wanted.page_size);
      tokens += one.queries;
      pages += own;
      width = std::max(width, own + 1);
      longest = std::max(longest, one.length);
    }
  }
};

template <class Visit>
auto problem::with_args(bool on_host, Visit visit) {
  if (spec_.config == config::fn_64) return visit(args<fn_64>(on_host));
  if (spec_.config == config::fnuz_32) return visit(args<fnuz_32>(on_host));
  return visit(args<mxfp4_16>(on_host));
}

problem::problem(const spec& wanted) : problem(wanted, sizes(wanted)) {}

problem::problem(const spec& wanted, const sizes& size)
    : spec_(wanted),
      heads_(size.heads),
      code_bytes_(size.code_bytes),
      tokens_(size.tokens),
      pages_(size.pages),
      width_(size.width),
      scores_width_(wanted.scores_width.value_or(size.longest)),
      page_stride_((std::int64_t{wanted.page_size} * (code_bytes_ + 4)) + 16),
      q_(count(tokens_, heads_, q_stride), wanted.config == config::fnuz_32 ? 0x80 : 0xFF, false),
      weights_(count(tokens_, heads_ + row_gap, 4), 0xFF, false),
      keys_(count(pages_, page_stride_), 0xFF, false),
      entries_(count(std::ssize(wanted.requests) + 1, width_, 4), 0x7F, false),
      indptr_(count(std::ssize(wanted.requests) + 1, 4), 0, false),
      lengths_(count(std::ssize(wanted.requests), 4), 0, false),
      qo_indptr_(count(std::ssize(wanted.requests) + 1, 4), 0, false),
      visible_(uploaded(wanted.visible)),
      positions_(count(tokens_, wanted.k + row_gap, 4), 0x7F),
      scores_(count(tokens_, scores_width_ + row_gap, 4), 0xFF) {
  write_tables();
  for (int i = 0; i < std::ssize(spec_.requests); ++i) write_request(i, qo_indptr()[count(i)]);
  std::size_t bytes = 0;
  const status sized = with_args(false, [&]<class Config>(const select_args<Config>& call) {
    return entry_points<Config>::workspace_size(call, bytes);
  });
  if (!sized.ok()) throw std::runtime_error(sized.message());
  workspace_.emplace(bytes);
}

void problem::write_tables() {
  std::vector<std::int32_t> ids(count(pages_));
  std::iota(ids.begin(), ids.end(), 0);
  generator random(count(pages_));
  for (int i = pages_ - 1; i > 0; --i) std::swap(ids[count(i)], ids[count(random.between(0, i))]);

  const std::span indptr = indptr_.host<std::int32_t>();
  for (std::size_t i = 0; i < spec_.requests.size(); ++i) {
    const int length = spec_.requests[i].length;
    const int own = detail::ceil_div(length, spec_.page_size);
    indptr[i + 1] = indptr[i] + own;
    qo_indptr()[i + 1] = qo_indptr()[i] + spec_.requests[i].queries;
    lengths()[i] = spec_.config == config::fnuz_32 ? length - ((own - 1) * spec_.page_size) : length;
    std::copy_n(ids.begin() + indptr[i], own, entries_of(static_cast<int>(i)).begin());
  }
}

std::span<std::int32_t> problem::entries_of(int request) {
  const std::span indptr = indptr_.host<std::int32_t>().subspan(count(request));
  const std::size_t first = spec_.config == config::fnuz_32 ? count(indptr[0]) : count(request, width_);
  return entries_.host<std::int32_t>().subspan(first, count(indptr[1] - indptr[0]));
}

std::uint8_t* problem::page_of(int request, int position) {
  return keys_.host().data() + (entries_of(request)[count(position / spec_.page_size)] * page_stride_);
}

void problem::write_request(int index, int first_token) {
  const request& one = spec_.requests[count(index)];
  const std::uint64_t seed = mix(7, count(one.seed < 0 ? index : one.seed));
  const bool fnuz = spec_.config == config::fnuz_32;
  generator random(seed);
  for (int i = 0; i < one.queries * heads_; ++i) {
    const int token = first_token + (i / heads_);
    write_fp8(fnuz, spec_.data, generator(mix(~seed, count(i))),
              &q_.host()[count((token * heads_) + (i % heads_), q_stride)]);
    weights_.host<float>()[count(token, heads_ + row_gap) + count(i % heads_)] = draw(spec_.data, random);
  }

  const bool same = spec_.data == data::equal || spec_.data == data::rising;
  for (int t = 0; t < one.length; ++t) {
    const generator of_key(mix(seed + 1, same ? 0 : count(t)));
    std::uint8_t* codes = page_of(index, t) + count(t % spec_.page_size, code_bytes_);
    std::uint8_t* scales =
        page_of(index, t) + count(spec_.page_size, code_bytes_) + count(t % spec_.page_size, 4);
    if (spec_.config == config::mxfp4_16) {
      write_mxfp4(spec_.data, of_key, t, codes, scales);
      continue;
    }
    write_fp8(fnuz, spec_.data, of_key, codes);
    float scale = spec_.data == data::rising ? 1 + (static_cast<float>(t) * 0x1p-20F) : 1.0F;
    if (spec_.data == data::normal) scale = static_cast<float>(random.between(500, 1000)) / 999;
    if (spec_.data == data::any_codes)
      scale = std::ldexp(draw(data::normal, random), random.between(-40, 40));
    std::memcpy(scales, &scale, sizeof(scale));
  }
}

void problem::spoil_key(int request, int position) {
  const std::size_t scales = count(spec_.page_size, code_bytes_) + count(position % spec_.page_size, 4);
  std::memset(page_of(request, position) + scales, 0xFF, 4);
}

void shuffle_pages(std::span<std::uint8_t> pool, int page_size, std::size_t page_stride) {
  const std::vector plain(pool.begin(), pool.end());
  for (std::size_t page = 0; page < pool.size(); page += page_stride) {
    for (std::size_t i = 0; std::cmp_less(i, page_size); ++i) {
      for (std::size_t d = 0; d < index_width; ++d)
        pool[page + (2048 * (i / 16)) + (256 * (d / 16)) + (16 * (i % 16)) + (d % 16)] =
            plain[page + (128 * i) + d];
    }
  }
}

void problem::shuffle_keys() { shuffle_pages(keys_.host(), spec_.page_size, count(page_stride_)); }

template <class Config>
select_args<Config> problem::args(bool on_host) {
  const auto in = [&]<class T>(buffer& memory, T /*type*/) {
    return on_host ? memory.host<T>().data() : memory.device<T>();
  };
  select_args<Config> call;
  call.batch = static_cast<int>(spec_.requests.size());
  call.tokens = tokens_;
  call.q = {in(q_, typename select_args<Config>::query_type{}), std::int64_t{heads_} * q_stride, q_stride};
  call.weights = {in(weights_, 0.0F), heads_ + row_gap};
  if (spec_.ragged) call.qo_indptr = in(qo_indptr_, 0);
  call.keys = packed_index_keys<typename Config::keys>(in(keys_, std::uint8_t{}), pages_, spec_.page_size,
                                                       page_stride_);
  if constexpr (std::is_same_v<typename Config::paging, page_list>) {
    call.pages = {in(indptr_, 0), in(entries_, 0), std::ssize(entries_.host<std::int32_t>()),
                  in(lengths_, 0)};
  } else {
    call.pages = {in(entries_, 0), width_, width_, in(lengths_, 0)};
  }
  call.causal = spec_.causal;
  if (!spec_.visible.empty()) call.visible = in(visible_, 0);
  call.k = spec_.k;
  call.positions = {in(positions_, 0), spec_.k + row_gap};
  if (scores_width_ > 0) call.scores = {in(scores_, 0.0F), scores_width_ + row_gap};
  call.scores_width = scores_width_;
  if (workspace_) {
    call.workspace = workspace_->device();
    call.workspace_bytes = workspace_->size();
  }
  return call;
}

template select_args<fn_64> problem::args(bool);
template select_args<shuffled_64> problem::args(bool);
template select_args<mxfp4_16> problem::args(bool);

void problem::upload() {
  std::ranges::fill(positions_.host(), 0x7F);
  std::ranges::fill(scores_.host(), 0xFF);
  for (const buffer* memory :
       {&q_, &weights_, &keys_, &entries_, &indptr_, &lengths_, &qo_indptr_, &positions_, &scores_}) {
    memory->upload();
  }
  if (workspace_) workspace_->poison();
}

void problem::upload_slowly(const backend::stream& queue) {
  upload();
  std::vector<backend::transfer> transfers;
  for (buffer* memory : {&q_, &weights_, &entries_, &lengths_, &qo_indptr_}) {
    staged_.push_back(uploaded(std::vector(memory->host().begin(), memory->host().end())));
    backend::fill(memory->device(), 0x7F, memory->size());
    transfers.push_back({memory->device(), staged_.back().device(), memory->size()});
  }
  backend::copy_slowly(transfers, queue);
}

status problem::enqueue(const backend::stream& queue) {
  return with_args(false, [&]<class Config>(const select_args<Config>& call) {
    return entry_points<Config>::select(call, queue);
  });
}

status problem::validate() {
  upload();
  return with_args(false, [&]<class Config>(const select_args<Config>& call) {
    return entry_points<Config>::validate(call, backend::stream());
  });
}

void problem::download() {
  positions_.download();
  scores_.download();
}

void problem::run(int threads) {
  upload();
  const backend::stream queue(threads);
  if (const status result = enqueue(queue); !result.ok()) throw std::runtime_error(result.message());
  queue.synchronize();
  download();
}

void problem::run_in_large_pool(std::int64_t bytes) {
  const auto first = static_cast<int>(bytes / page_stride_);
  const auto shift_ids = [&](int pages) {
    for (int i = 0; i < std::ssize(spec_.requests); ++i) {
      for (std::int32_t& id : entries_of(i)) id += pages;
    }
  };
  shift_ids(first);
  upload();
  shift_ids(-first);
  const device_memory pool = allocate(count(first + pages_, page_stride_));
  auto* start = static_cast<std::uint8_t*>(pool.get());
  backend::copy(start + count(first, page_stride_), keys_.host().data(), keys_.size());
  const backend::stream queue;
  const status result = with_args(false, [&]<class Config>(select_args<Config> call) {
    call.keys =
        packed_index_keys<typename Config::keys>(start, first + pages_, spec_.page_size, page_stride_);
    return entry_points<Config>::select(call, queue);
  });
  if (!result.ok()) throw std::runtime_error(result.message());
  queue.synchronize();
  download();
}

std::vector<std::int32_t> problem::positions(int token) {
  const std::span row =
      positions_.host<std::int32_t>().subspan(count(token, spec_.k + row_gap), count(spec_.k));
  return {row.begin(), row.end()};
}

std::vector<std::uint32_t> problem::scores(int token) {
  const std::span row = scores_.host<std::uint32_t>().subspan(count(token, scores_width_ + row_gap));
  return {row.begin(), row.begin() + scores_width_};
}

std::vector<reference::key_score> problem::true_scores(int token) {
  return with_args(true, [&](const auto& call) { return reference::score_keys(call, token); })
      .value_or(std::vector<reference::key_score>{});
}

bool problem::wrote_only_results() {
  bool gaps = true;
  for (int token = 1; token <= tokens_; ++token) {
    for (std::size_t i = 1; i <= row_gap; ++i) {
      gaps = gaps && positions_.host<std::int32_t>()[count(token, spec_.k + row_gap) - i] == wild &&
             scores_.host<std::int32_t>()[count(token, scores_width_ + row_gap) - i] == -1;
    }
  }
  return gaps && positions_.guards_intact() && scores_.guards_intact() && workspace_ &&
         workspace_->guards_intact();
}

testing::AssertionResult problem::is_right(std::span<const int> tokens) {
  if (!wrote_only_results()) return testing::AssertionFailure() << "memory outside the results was written";
  const bool short_sums = is_hopper() && spec_.config != config::fnuz_32;
  double error = short_sums ? reference::hopper_score_error : reference::fp32_score_error;
  if (spec_.data == data::integers) error = 0;
  const reference::selection_verdict verdict =
      with_args(true, [&](const auto& call) { return reference::judge(call, error, tokens); });
  if (verdict.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << verdict.failure << "; the worst error is " << verdict.score_error;
}

std::string config_name(const testing::TestParamInfo<config>& info) {
  return std::array{"fn_64", "fnuz_32", "mxfp4_16"}[static_cast<std::size_t>(info.param)];
}

}  // namespace mla::test::indexer
