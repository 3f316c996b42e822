// Caches outlive programs: engines offload them and send them between machines. So the packed layouts, the
// bytes that `append` writes and the values that `decode` reads from them never change.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <mla/mla.hpp>
#include <mla/reference.hpp>
#include <vector>

namespace {

template <class Format, int Latent = 512, int Rope = 64>
struct config : mla::default_config {
  using query = mla::fp8_e4m3fn;  // suits every cache
  using cache = Format;
  using paging = mla::top_k;
  static constexpr int latent = Latent;
  static constexpr int rope = Rope;
};

/// FNV-1a.
template <class T>
std::uint32_t digest(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  std::uint32_t hash = 2166136261U;
  for (std::size_t i = 0; i < values.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 16777619U;
  return hash;
}

struct pinned {
  int row_bytes;
  int scale_bytes;
  std::uint32_t written;
  std::uint32_t read;
};

/// Appends 2 pages of 3 tokens, whose size changes every 32 values. Then each query token attends to one of
/// them, which gives back its latent part.
template <class Config>
void expect(const pinned& expected) {
  constexpr int tokens = 6;
  constexpr int width = Config::latent + Config::rope;
  ASSERT_EQ(mla::packed_row_bytes<Config>, expected.row_bytes);
  ASSERT_EQ(mla::packed_scale_bytes<Config>, expected.scale_bytes);

  std::vector<float> values(std::size_t{tokens} * width);
  for (int i = 0; i < tokens * width; ++i)
    values[i] = std::ldexp(static_cast<float>((i * 7919 % 2003) - 1001), (i / 32 % 7) - 10);
  const std::int32_t slots[tokens] = {4, 0, 5, 2, 1, 3};
  const float scale = 0.75F;
  std::vector<std::uint8_t> memory(std::size_t{tokens} * (expected.row_bytes + expected.scale_bytes));
  auto cache = mla::packed_cache<Config>(memory.data(), 2, 3,
                                         memory.data() + (std::size_t{tokens} * expected.row_bytes));
  cache.scale = &scale;
  ASSERT_TRUE(
      mla::cpu::append(mla::append_args<Config, float>{
                           tokens, {values.data(), width}, {&values[Config::latent], width}, slots, cache})
          .ok());
  EXPECT_EQ(digest(memory), expected.written);

  const std::vector<mla::fp8_e4m3fn> q(values.size());
  std::vector<mla::bf16> out(std::size_t{tokens} * Config::latent);
  mla::decode_args<Config> args;
  args.batch = args.tokens = tokens;
  args.heads = args.splits = 1;
  args.q = mla::packed_query<Config>(q.data(), 1);
  args.cache = cache;
  args.pages = {slots, 1, 1};
  args.out = mla::packed_output<Config>(out.data(), 1);
  args.sm_scale = 1;
  ASSERT_EQ(mla::cpu::decode(args).message(), "success");
  EXPECT_EQ(digest(out), expected.read);
}

TEST(Stored, Bf16) { expect<config<mla::bf16>>({1152, 0, 0x93068383, 0x8A3E312D}); }
TEST(Stored, Fp16) { expect<config<mla::fp16>>({1152, 0, 0xBEE62CCA, 0xED2C9BB7}); }
TEST(Stored, E4m3fn) { expect<config<mla::fp8_e4m3fn>>({576, 0, 0xB60B8D45, 0xFD5E7689}); }
TEST(Stored, E4m3fnuz) { expect<config<mla::fp8_e4m3fnuz>>({576, 0, 0x62468E9F, 0x111CE76A}); }
TEST(Stored, Mxfp4) { expect<config<mla::mxfp4>>({288, 18, 0x7F869A55, 0x18C00C78}); }
TEST(Stored, NarrowMxfp4) { expect<config<mla::mxfp4, 256, 32>>({144, 9, 0xE1780414, 0x809B3274}); }
TEST(Stored, V32) { expect<config<mla::ds_v32>>({656, 0, 0x907E38FD, 0x5025C1AC}); }
TEST(Stored, NarrowV32) { expect<config<mla::ds_v32, 256>>({400, 0, 0xFE2F880B, 0xDE787EB9}); }

}  // namespace
