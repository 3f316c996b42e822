// How the reference reads its arguments. It decodes numbers and follows tables by itself, from their
// definitions, so that a fault in format/ or paging/ cannot cancel out. It takes only the types from there.
// A format or a number type that the library does not ship has one definition, its traits, and is read by
// that.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "mla/core/args.hpp"
#include "mla/format/formats.hpp"
#include "mla/paging/block_table.hpp"
#include "mla/paging/page_list.hpp"
#include "mla/paging/top_k.hpp"
#include "mla/paging/top_k_positions.hpp"

namespace mla::detail::oracle {

inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double inf = std::numeric_limits<double>::infinity();

enum class number { f32, bf16, fp16, e4m3fn, e4m3fnuz, e2m1, e8m0 };

template <class T>
concept known_number =
    wide_float<T> || fp8_float<T> || std::is_same_v<T, fp4_e2m1x2> || std::is_same_v<T, e8m0>;

template <known_number T>
constexpr number number_of() {
  if (std::is_same_v<T, bf16>) return number::bf16;
  if (std::is_same_v<T, fp16>) return number::fp16;
  if (std::is_same_v<T, fp8_e4m3fn>) return number::e4m3fn;
  if (std::is_same_v<T, fp8_e4m3fnuz>) return number::e4m3fnuz;
  if (std::is_same_v<T, fp4_e2m1x2>) return number::e2m1;
  return std::is_same_v<T, e8m0> ? number::e8m0 : number::f32;
}

/// A sign, an exponent and a mantissa, with subnormals and no special codes.
inline double finite_value(int code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  const double magnitude = std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) == 0 ? magnitude : -magnitude;
}

inline double ieee_half_value(int code, int exponent_bits) {
  const int mantissa_bits = 15 - exponent_bits;
  const int infinite = ((1 << exponent_bits) - 1) << mantissa_bits;
  if (code % 0x8000 > infinite) return nan;
  if (code % 0x8000 == infinite) return code == infinite ? inf : -inf;
  return finite_value(code, exponent_bits, mantissa_bits, (1 << (exponent_bits - 1)) - 1);
}

/// For types of at most 16 bits.
inline double value_of(number type, int code) {
  switch (type) {
    case number::bf16:
      return ieee_half_value(code, 8);
    case number::fp16:
      return ieee_half_value(code, 5);
    case number::e4m3fn:
      return code % 0x80 == 0x7F ? nan : finite_value(code, 4, 3, 7);
    case number::e4m3fnuz:
      return code == 0x80 ? nan : finite_value(code, 4, 3, 8);
    case number::e2m1:
      return finite_value(code, 2, 1, 1);
    default:
      return code == 0xFF ? nan : std::ldexp(1.0, code - 127);
  }
}

/// Reads `values.size()` numbers of a type with `Bits` bits through a table of all its codes.
template <number Type, std::size_t Bits>
void look_up(const unsigned char* bytes, std::span<double> values) {
  static const std::vector<double> table = [] {
    std::vector<double> all(std::size_t{1} << Bits);
    for (std::size_t code = 0; code < all.size(); ++code) all[code] = value_of(Type, static_cast<int>(code));
    return all;
  }();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if constexpr (Bits == 16) {
      values[i] = table[bytes[2 * i] + (256U * bytes[(2 * i) + 1])];
    } else if constexpr (Bits == 8) {
      values[i] = table[bytes[i]];
    } else {
      values[i] = table[i % 2 == 0 ? bytes[i / 2] % 16U : bytes[i / 2] / 16U];
    }
  }
}

using row_reader = void (*)(const void* row, std::span<double> values);

template <class T>
void read_own_elements(const void* row, std::span<double> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = element<T>::read(static_cast<const T*>(row), static_cast<int>(i));
  }
}

template <class T>
void read_own_scales(const void* row, std::span<double> values) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = to_float(static_cast<const T*>(row)[i]);
}

/// A tensor whose element type is known at run time. Strides are in bytes.
struct plane {
  number type = number::f32;
  row_reader read_own = nullptr;  // in place of `type`, if that is no known_number
  const void* data = nullptr;
  std::int64_t outer_stride = 0;
  std::int64_t inner_stride = 0;

  template <bool Scales = false, class T>
  static plane of(const tensor<T>& view) {
    using value = std::remove_const_t<T>;
    constexpr std::int64_t size = sizeof(T);
    plane result{.data = view.data,
                 .outer_stride = view.outer_stride * size,
                 .inner_stride = view.inner_stride * size};
    if constexpr (known_number<value>) {
      result.type = number_of<value>();
    } else if constexpr (Scales) {
      result.read_own = read_own_scales<value>;
    } else {
      result.read_own = read_own_elements<value>;
    }
    return result;
  }

  /// The first values of a row.
  void read(std::int64_t outer, std::int64_t inner, std::span<double> values) const {
    if (values.empty()) return;
    const auto* bytes =
        static_cast<const unsigned char*>(data) + (outer * outer_stride) + (inner * inner_stride);
    if (read_own != nullptr) {
      read_own(bytes, values);
      return;
    }
    if (type == number::bf16) look_up<number::bf16, 16>(bytes, values);
    if (type == number::fp16) look_up<number::fp16, 16>(bytes, values);
    if (type == number::e4m3fn) look_up<number::e4m3fn, 8>(bytes, values);
    if (type == number::e4m3fnuz) look_up<number::e4m3fnuz, 8>(bytes, values);
    if (type == number::e2m1) look_up<number::e2m1, 4>(bytes, values);
    if (type == number::e8m0) look_up<number::e8m0, 8>(bytes, values);
    for (std::size_t i = 0; type == number::f32 && i < values.size(); ++i) {
      float value = 0;
      std::memcpy(&value, bytes + (i * sizeof(float)), sizeof(float));
      values[i] = value;
    }
  }
};

/// decode_args with the config as run-time values, so that the loops are written and compiled once.
struct call {
  std::size_t latent = 0;
  std::size_t rope = 0;
  bool fast = false;
  int batch = 0;
  int tokens = 0;
  int heads = 0;

  plane q_latent;
  plane q_rope;
  double q_scale = 1;
  const std::int32_t* qo_indptr = nullptr;

  plane cache_latent;
  plane cache_rope;
  std::size_t bf16_tail = 0;  // values at the end of a row of cache_latent, whose others are a byte each
  plane block_scales;
  std::size_t scale_block = 0;    // values per block scale
  std::size_t scaled_values = 0;  // the first so many of a row have block scales
  double cache_scale = 1;
  std::int64_t pages = 0;
  std::int64_t page_size = 0;

  std::optional<page_list> list;  // exactly one of these four
  std::optional<block_table> table;
  std::optional<top_k> sparse;
  std::optional<top_k_positions> positions;
  context_shard shard;
  /// Holds only a second cache and its lists. Its slots count on from the last of the first cache.
  std::shared_ptr<const call> extra;

  plane out;
  const float* lse = nullptr;
  double lse_unit = 1;  // natural LSE = stored LSE * lse_unit

  double sm_scale = 0;
  bool causal = false;
  int window = 0;
  double logit_cap = 0;
  const float* sinks = nullptr;
};

template <class Config>
call describe(const decode_args<Config>& args) {
  call result;
  result.latent = Config::latent;
  result.rope = Config::rope;
  result.fast = Config::precision == precision::fast;
  result.batch = args.batch;
  result.tokens = args.tokens;
  result.heads = args.heads;

  result.q_latent = plane::of(args.q.latent);
  result.q_rope = plane::of(args.q.rope);
  if (args.q.scale != nullptr) result.q_scale = *args.q.scale;
  result.qo_indptr = args.qo_indptr;

  result.cache_latent = plane::of(args.cache.latent);
  result.cache_rope = plane::of(args.cache.rope);
  result.block_scales = plane::of</*Scales=*/true>(args.cache.block_scales);
  if constexpr (std::is_same_v<typename Config::cache, mxfp4>) {
    result.scale_block = 32;
    result.scaled_values = result.latent + result.rope;
  } else if constexpr (std::is_same_v<typename Config::cache, ds_v32>) {
    result.scale_block = 128;
    result.scaled_values = result.latent;
  } else if constexpr (std::is_same_v<typename Config::cache, ds_v4> ||
                       std::is_same_v<typename Config::cache, ds_v4_fnuz>) {
    result.scale_block = 64;
    result.scaled_values = 448;
    result.bf16_tail = 64;
  } else if constexpr (std::is_same_v<typename Config::cache, ds_v41>) {
    result.scale_block = 32;
    result.scaled_values = 512;
  } else if constexpr (std::is_same_v<typename Config::cache, ds_v41_fp4>) {
    result.scale_block = 16;
    result.scaled_values = 512;
  } else if constexpr (!half_float<typename Config::cache> && !fp8_float<typename Config::cache>) {
    using own = format<typename Config::cache>;
    result.scaled_values = result.latent + (own::scaled_rope ? result.rope : 0);
    result.scale_block = std::min(result.scaled_values, static_cast<std::size_t>(own::scale_block));
  }
  if (args.cache.scale != nullptr) result.cache_scale = *args.cache.scale;
  result.pages = args.cache.pages;
  result.page_size = args.cache.page_size;

  if constexpr (std::is_same_v<typename Config::paging, page_list>) {
    result.list = args.pages;
  } else if constexpr (std::is_same_v<typename Config::paging, block_table>) {
    result.table = args.pages;
  } else if constexpr (std::is_same_v<typename Config::paging, top_k>) {
    result.sparse = args.pages;
  } else {
    result.positions = args.pages;
  }
  result.shard = args.shard;
  if constexpr (has_extra<Config>) {
    result.extra = std::make_shared<call>(
        describe(decode_args<extra_config<Config>>{.cache = args.extra.cache, .pages = args.extra.pages}));
  }

  result.out = plane::of(args.out);
  result.lse = args.lse;
  result.lse_unit = args.lse_base == lse_base::two ? std::log(2.0) : 1.0;
  result.sm_scale = args.sm_scale;
  result.causal = args.causal;
  result.window = args.window;
  result.logit_cap = args.logit_cap;
  result.sinks = args.sinks;
  return result;
}

/// Query tokens [first, end) of q.
struct token_range {
  int first = 0;
  int end = 0;
};

/// Request number `batch` stands for the padding.
inline token_range query_tokens(const call& args, int request) {
  const auto start_of = [&](int index) {
    if (index > args.batch) return args.tokens;
    if (args.batch == 0) return 0;
    if (args.qo_indptr == nullptr) return index * (args.tokens / args.batch);
    return std::clamp(args.qo_indptr[index], 0, args.tokens);
  };
  return {start_of(request), std::max(start_of(request), start_of(request + 1))};
}

/// The slots (page * page_size + offset) of a request's cached tokens in order, or nothing if it is corrupt.
using slot_list = std::optional<std::vector<std::int64_t>>;

/// Under a window, only those from the first that one of the request's query tokens sees.
inline slot_list slots_of_pages(const call& args, int request, const std::int32_t* ids, std::int64_t length) {
  if (length > max_length) return std::nullopt;
  const token_range queries = query_tokens(args, request);
  const std::int64_t first_position = length - (queries.end - queries.first);  // of the first query token
  const std::int64_t oldest = args.window == 0 ? 0 : first_position - (args.window - 1);
  std::vector<std::int64_t> slots;
  for (std::int64_t t = std::max<std::int64_t>(oldest, 0); t < length; ++t) {
    const std::int64_t page = ids[t / args.page_size];
    if (page < 0 || page >= args.pages) return std::nullopt;
    slots.push_back((page * args.page_size) + (t % args.page_size));
  }
  return slots;
}

inline slot_list slots_of(const call& args, const page_list& list, int request) {
  const std::int64_t first = list.indptr[request];
  const std::int64_t count = list.indptr[request + 1] - first;
  if (count == 0) return std::vector<std::int64_t>{};
  const bool full = args.page_size == 1 || list.last_page_len == nullptr;
  const std::int64_t unused = full ? 0 : args.page_size - list.last_page_len[request];
  if (first < 0 || count < 0 || first + count > list.index_count) return std::nullopt;
  if (unused < 0 || unused > args.page_size) return std::nullopt;
  return slots_of_pages(args, request, list.indices + first, (count * args.page_size) - unused);
}

inline slot_list slots_of(const call& args, const block_table& table, int request) {
  const std::int64_t length = table.lengths[request];
  if (length < 0 || length > table.width * args.page_size) return std::nullopt;
  return slots_of_pages(args, request, table.table + (request * table.stride), length);
}

inline slot_list slots_of(const call& args, const top_k& sparse, int request) {
  const int length = sparse.lengths == nullptr ? sparse.k : sparse.lengths[request];
  if (length < 0 || length > sparse.k) return std::nullopt;
  std::vector<std::int64_t> slots;
  for (int i = 0; i < length; ++i) {
    const std::int64_t slot = sparse.slots[(request * sparse.stride) + i];
    if (slot < -1 || slot >= args.pages * args.page_size) return std::nullopt;
    if (slot != -1) slots.push_back(slot);
  }
  return slots;
}

inline slot_list slots_of(const call& args, const top_k_positions& sparse, int request) {
  const int length = sparse.lengths == nullptr ? sparse.k : sparse.lengths[request];
  const int row = sparse.requests == nullptr ? request : sparse.requests[request];
  if (length < 0 || length > sparse.k) return std::nullopt;
  if (length > 0 && (row < 0 || row >= sparse.table_rows)) return std::nullopt;
  std::vector<std::int64_t> slots;
  for (int i = 0; i < length; ++i) {
    const std::int64_t position = sparse.positions[(request * sparse.stride) + i];
    if (position == -1) continue;
    if (position < 0 || position >= sparse.table_width * args.page_size) return std::nullopt;
    const std::int64_t page = sparse.table[(row * sparse.table_stride) + (position / args.page_size)];
    if (page < 0 || page >= args.pages) return std::nullopt;
    slots.push_back((page * args.page_size) + (position % args.page_size));
  }
  return slots;
}

inline slot_list slots_of_both(const call& args, int request) {
  slot_list slots = slots_of(args, args.sparse.value_or(top_k{}), request);
  const slot_list more = slots_of(*args.extra, args.extra->sparse.value_or(top_k{}), request);
  if (!slots || !more) return std::nullopt;
  for (const std::int64_t slot : *more) slots->push_back((args.pages * args.page_size) + slot);
  return slots;
}

/// The slots that one query token of a request sees.
inline slot_list visible_slots(const call& args, int request, int token) {
  if (request == args.batch) return std::vector<std::int64_t>{};
  if (args.extra) return slots_of_both(args, request);
  if (args.sparse) return slots_of(args, *args.sparse, request);
  if (args.positions) return slots_of(args, *args.positions, request);
  slot_list slots;
  if (args.list) slots = slots_of(args, *args.list, request);
  if (args.table) slots = slots_of(args, *args.table, request);
  if (!slots || !args.causal) return slots;

  // Positions count through the whole request, over all ranks. The last query token has the last one.
  const auto position_of = [&](std::size_t local) {
    const std::int64_t turns = static_cast<std::int64_t>(local) / args.shard.interleave;  // of this rank
    const std::int64_t of_others = (turns * (args.shard.ranks - 1)) + args.shard.rank;
    return static_cast<std::int64_t>(local) + (of_others * args.shard.interleave);
  };
  const std::int64_t length = args.shard.ranks == 1 ? std::ssize(*slots) : args.shard.lengths[request];
  const std::int64_t own_position = length - (query_tokens(args, request).end - token);
  while (!slots->empty() && position_of(slots->size() - 1) > own_position) slots->pop_back();
  if (args.window != 0 && std::ssize(*slots) > args.window)
    slots->erase(slots->begin(), slots->end() - args.window);
  return slots;
}

/// The latent and rope values of one head's query, scaled.
inline void read_query(const call& args, int token, int head, std::span<double> values) {
  args.q_latent.read(token, head, values.first(args.latent));
  args.q_rope.read(token, head, values.last(args.rope));
  for (double& value : values) value *= args.q_scale;
}

/// The latent and rope values of one cached token, scaled.
inline void read_row(const call& both, std::int64_t slot, std::span<double> values) {
  const bool in_extra = both.extra && slot >= both.pages * both.page_size;
  const call& args = in_extra ? *both.extra : both;
  if (in_extra) slot -= both.pages * both.page_size;
  const std::int64_t page = slot / args.page_size;
  const std::int64_t offset = slot % args.page_size;
  const std::size_t codes = args.latent - args.bf16_tail;
  args.cache_latent.read(page, offset, values.first(codes));
  if (args.bf16_tail != 0) {
    plane tail = args.cache_latent;
    tail.type = number::bf16;
    tail.data = static_cast<const unsigned char*>(tail.data) + codes;
    tail.read(page, offset, values.subspan(codes, args.bf16_tail));
  }
  args.cache_rope.read(page, offset, values.last(args.rope));
  if (args.scale_block != 0) {
    std::vector<double> scales(args.scaled_values / args.scale_block);
    args.block_scales.read(page, offset, scales);
    for (std::size_t block = 0; block < scales.size(); ++block) {
      for (double& value : values.subspan(block * args.scale_block, args.scale_block)) value *= scales[block];
    }
  }
  if (args.cache_scale == 1) return;
  for (double& value : values) value *= args.cache_scale;
}

}  // namespace mla::detail::oracle
