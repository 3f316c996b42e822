// A small problem on the host, with its answer.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "mla/mla.hpp"
#include "mla/reference.hpp"

namespace mla::test {

struct small_rows : default_config {
  using paging = block_table;
  static constexpr int latent = 256;
  static constexpr int rope = 0;
};

struct small_fast_rows : small_rows {
  static constexpr mla::precision precision = mla::precision::fast;
};

/// Requests of 600 and 0 tokens and a padding token, with the reference's own result rounded into out and
/// lse.
template <class Config>
struct solved {
  static constexpr std::size_t width = 256;
  static constexpr int heads = 2;
  static constexpr int length = 600;

  std::vector<bf16> q = normal(width * heads * 3, 1);
  std::vector<bf16> rows = normal(width * length, 2);
  std::vector<bf16> out = std::vector<bf16>(q.size());
  std::array<float, 6> lse{};
  std::array<std::int32_t, 2> table{0, 0};
  std::array<std::int32_t, 2> lengths{length, 0};
  std::array<std::int32_t, 3> qo_indptr{0, 1, 2};
  decode_args<Config> args;

  solved() {
    args.batch = 2;
    args.tokens = 3;
    args.heads = heads;
    args.q = packed_query<Config>(q.data(), heads);
    args.qo_indptr = qo_indptr.data();
    args.cache = packed_cache<Config>(rows.data(), 1, length);
    args.pages = {table.data(), 1, 1, lengths.data()};
    args.out = packed_output<Config>(out.data(), heads);
    args.lse = lse.data();
    args.sm_scale = 0.02F;
    std::size_t index = 0;
    for (int token = 0; token < args.tokens; ++token) {
      for (const reference::row& row : reference::attend(args, token)) {
        for (std::size_t i = 0; i < width; ++i)
          out[(index * width) + i] = from_float<bf16>(static_cast<float>(row.out[i]));
        lse[index++] = static_cast<float>(row.lse);
      }
    }
  }

  static std::vector<bf16> normal(std::size_t count, unsigned seed) {
    std::mt19937 random(seed);
    std::normal_distribution<float> distribution;
    std::vector<bf16> values(count);
    for (bf16& value : values) value = from_float<bf16>(distribution(random));
    return values;
  }

  void scale_out(float factor) {
    for (bf16& value : out) value = from_float<bf16>(to_float(value) * factor);
  }

  [[nodiscard]] std::string failure(reference::data values = reference::data::normal,
                                    std::span<const int> requests = {}) const {
    return reference::judge(args, values, requests).failure;
  }
};

}  // namespace mla::test
