// One softmax over two caches. The other files run these configs with the second one empty.
#include <cmath>
#include <limits>
#include <string>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

MLA_SUITE(TwoCaches, c.extra_cache.has_value());
MLA_SUITE(CorruptSecondCache, c.extra_cache.has_value());
MLA_SUITE(TwoScaledCaches, c.extra_cache.has_value() && c.block_scaled());

TEST_P(TwoCaches, ListsMeetAnywhereInATile) {
  const ints first =
      sized(ints{0, 0, 5, 1, 31, 64, 77}, ints{0, 0, 5, 1, 8, 16, 31, 32, 63, 64, 65, 128, 200},
            ints{0, 0, 5, 1, 8, 16, 31, 32, 63, 64, 65, 128, 200});
  ints second = random_lengths(static_cast<int>(first.size()), 1, sized(100, 200, 700));
  second[0] = second[2] = 0;
  for (const int splits : {automatic, 1, 3}) {
    problem both =
        make({.lengths = first, .splits = splits, .holes = 0, .list_lengths = true, .sinks = {1, -2}});
    both.add_extra({.lengths = second, .page_size = 2, .holes = 0, .list_lengths = true});
    EXPECT_TRUE(both.decodes_right()) << splits << " splits";
    EXPECT_TRUE(both.enqueue(entry::validate));
  }
}

TEST_P(TwoCaches, AWindowAndATopKAtAnyHeadCount) {
  for (const int heads : sized(ints{8, 64}, ints{8, 64}, ints{8, 16, 32, 64, 128})) {
    for (const int tokens : sized(ints{1}, ints{3}, ints{1, 24, 150})) {
      problem both =
          make({.lengths = ints(tokens, 128), .heads = heads, .page_size = 64, .holes = 0, .sinks = {3}});
      both.add_extra({.lengths = ints(tokens, sized(200, 512, 512)), .page_size = 64, .holes = 0});
      EXPECT_TRUE(both.decodes_right()) << heads << " heads, " << tokens << " query tokens";
    }
  }
}

TEST_P(TwoCaches, EachHasItsOwnStridesAndHoles) {
  for (const layout order : {layout::split, layout::padded, layout::transposed, layout::reversed}) {
    problem both = make({.lengths = {40, 0, 3}, .page_size = 1, .holes = 70, .cache_scale = 0.3F});
    both.add_extra({.lengths = {90, 9, 0}, .page_size = 7, .holes = 140, .layout = order});
    EXPECT_TRUE(both.decodes_right()) << "layout " << static_cast<int>(order);
  }
}

TEST_P(TwoCaches, ShareOneSoftmax) {
  // One token of value 4, and three of value 0.
  problem both = make(crafted({.lengths = {1}}, [](int, int) { return 4.0F; }));
  both.add_extra(crafted({.lengths = {3}}, [](int, int) { return 0.0F; }));
  ASSERT_TRUE(both.decodes_right());
  EXPECT_TRUE(has_result(both, 0, 1, std::log(4)));
}

TEST_P(TwoCaches, TheFirstMayHaveNoPool) {
  problem both = make({.lengths = {0, 0}, .holes = 0});
  both.args.pages = 0;
  both.args.latent.data = both.args.rope.data = both.args.block_scales.data = nullptr;
  both.add_extra({.lengths = {70, 1}});
  EXPECT_TRUE(both.decodes_right());
}

TEST_P(TwoScaledCaches, EveryBlockHasAScaleOfItsOwn) {
  const auto uneven = [](int, int token, std::span<float> values) {
    for (int i = 0; i < std::ssize(values); ++i)
      values[i] = std::ldexp(values[i], (((i / 16 * 5) + token) % 13) - 9);
  };
  problem both = make({.lengths = {1, 0, 37}, .sm_scale = 0.01F, .edit_row = uneven});
  both.add_extra({.lengths = {0, 1, 90}, .edit_row = uneven});
  EXPECT_TRUE(both.decodes_right());
}

TEST_P(TwoCaches, ARequestHasTheSameBitsInAnyBatch) {
  const int length = sized(300, 600, 2000);
  problem alone = make({.lengths = {70}, .batch_invariant = true, .list_lengths = true});
  alone.add_extra({.lengths = {length}, .list_lengths = true});
  problem crowded = make({.lengths = {70, 128, 3}, .batch_invariant = true, .list_lengths = true});
  crowded.add_extra({.lengths = {length, 9, length + 50}, .list_lengths = true});
  ASSERT_TRUE(alone.decodes_right());
  ASSERT_TRUE(crowded.run());
  EXPECT_TRUE(same_bits(alone.bits(), crowded.bits(0, 1)));
}

TEST_P(CorruptSecondCache, IsContainedAndNamed) {
  // The first pool is the larger, so it holds the slot that the second does not.
  problem both = make({.lengths = {200, 5, 9}, .finite_outputs = true});
  problem& extra = both.add_extra({.lengths = {3, 20, 7}, .page_size = 2, .list_lengths = true});
  const auto expect_contained = [&](const std::string& message) {
    EXPECT_TRUE(both.decodes_right());
    EXPECT_TRUE(std::isnan(both.out(1, 0, 0)));
    EXPECT_EQ(config().call(entry::validate, both.on_device(), both.stream()).message(), message);
  };
  const std::size_t index = extra.entry_index(1, 17);
  for (const int value : {extra.args.pages * 2, -2, std::numeric_limits<int>::max()}) {
    extra.entries[index] = value;
    expect_contained("extra.pages.slots[" + std::to_string(index) +
                     "] of request 1: must be -1 or name a row of the cache");
  }
  extra.entries[index] = -1;
  for (const int value : {extra.args.top_k.k + 1, -1, std::numeric_limits<int>::max()}) {
    extra.lengths[1] = value;
    expect_contained("extra.pages.lengths[1] of request 1: must be from 0 to pages.k");
  }
}

TEST_P(CorruptSecondCache, DoesNotHideCorruptionInTheFirst) {
  // The second pool is the larger, so it holds the slot that the first does not.
  problem both = make({.lengths = {3, 20, 7}, .list_lengths = true, .finite_outputs = true});
  both.add_extra({.lengths = {600, 5, 9}});
  const std::size_t index = both.entry_index(1, 17);
  both.entries[index] = both.args.pages * both.args.page_size;
  EXPECT_TRUE(both.decodes_right());
  EXPECT_TRUE(std::isnan(both.out(1, 0, 0)));

  // A length that the two lists would have room for together.
  both.entries[index] = -1;
  both.lengths[2] = both.args.top_k.k + 1;
  EXPECT_TRUE(both.decodes_right());
  EXPECT_TRUE(std::isnan(both.out(2, 0, 0)));
}

TEST_P(TwoCaches, BadArgumentsAreRefusedByName) {
  problem both = make({.lengths = {5, 5}, .cache_scale = 0.5F});
  both.add_extra({.lengths = {9, 9}});
  const auto blamed = [&](auto change) {
    arguments args = both.on_device();
    change(args.extra);
    return std::string(config().call(entry::decode, args, both.stream()).argument);
  };
  both.upload();
  EXPECT_EQ(blamed([](auto& extra) { extra.latent.data = nullptr; }), "extra.cache.latent");
  EXPECT_EQ(blamed([](auto& extra) { extra.page_size = 0; }), "extra.cache.page_size");
  EXPECT_EQ(blamed([](auto& extra) { extra.drops_scale = true; }), "extra.cache.scale");
  EXPECT_EQ(blamed([](auto& extra) { extra.top_k.slots = nullptr; }), "extra.pages.slots");
  EXPECT_EQ(blamed([](auto& extra) { extra.top_k.stride = 1; }), "extra.pages.stride");
  EXPECT_EQ(blamed([](auto& extra) { extra.top_k.stride = extra.top_k.k = 1 << 30; }), "extra.pages.k");
  EXPECT_TRUE(both.is_untouched());
}

}  // namespace
}  // namespace mla::test
