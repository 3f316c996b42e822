// What a call does besides computing: launches, graphs, streams, the workspace and repeatability.
#include <algorithm>
#include <deque>
#include <functional>
#include <utility>

#include "suite/suite.hpp"

namespace mla::test {
namespace {

MLA_SUITE(Calls, true);
MLA_SUITE(OneSplit, c.splits == dynamic || c.splits == 1);
MLA_SUITE(AutomaticSplits, c.splits == dynamic || c.splits == automatic);
MLA_SUITE(FixedSplits, c.splits == dynamic);
MLA_SUITE(Launches, machine().gpu);

ints cut_lengths() { return {sized(600, 900, 6000), 33, 0, sized(70, 300, 900)}; }

backend::graph capture(const problem& call, entry which = entry::decode) {
  return {call.stream(), [&call, which] { EXPECT_TRUE(call.enqueue(which)); }};
}

TEST_P(Launches, AtMostTwoAndOneWithOneSplit) {
  for (const int splits : {automatic, 1, 8}) {
    const problem call =
        make({.lengths = {70, 3}, .padding = 1, .splits = splits, .q_scale = 1, .sinks = {0}});
    const int reduces = call.args.splits == 1 ? 0 : 1;
    EXPECT_EQ(capture(call).launches(), 1 + reduces);
    EXPECT_EQ(capture(call, entry::decode_partials).launches(), 1);
    EXPECT_EQ(capture(call, entry::reduce).launches(), reduces);
    EXPECT_EQ(capture(call, entry::check).launches(), 0);
  }
}

TEST_P(Calls, CheckAndCaptureWriteNothing) {
  problem call = make({.lengths = {70, 3}});
  call.upload();
  EXPECT_TRUE(call.enqueue(entry::check));
  EXPECT_TRUE(call.enqueue(entry::validate));
  const backend::graph unused = capture(call);
  EXPECT_TRUE(call.is_untouched());
}

TEST_P(Calls, InputsAreNotWritten) {
  problem call = make({.lengths = cut_lengths(), .padding = 1});
  ASSERT_TRUE(call.run());
  for (std::deque<buffer>* group : {&call.values(), &call.tables()}) {
    for (buffer& input : *group) {
      const std::vector<std::uint8_t> before(input.host().begin(), input.host().end());
      input.download();
      EXPECT_TRUE(input.guards_intact() && std::ranges::equal(before, input.host()));
    }
  }
}

TEST_P(Calls, DecodeAndReduceAloneGiveTheSameBits) {
  for (const int splits : {automatic, 3}) {
    problem call = make({.lengths = cut_lengths(), .padding = 1, .splits = splits, .sinks = {3}});
    ASSERT_TRUE(call.decodes_right());
    const std::vector<std::uint8_t> whole = call.bits();
    call.upload();
    ASSERT_TRUE(call.enqueue(entry::decode_partials));
    call.stream().synchronize();
    ASSERT_TRUE(call.enqueue(entry::reduce));
    ASSERT_TRUE(call.download());
    EXPECT_TRUE(same_bits(call.bits(), whole)) << splits << " splits";
  }
}

TEST_P(Calls, SameBitsEveryRunAndWithAnyNumberOfThreads) {
  problem call = make({.lengths = cut_lengths(), .queries = {1, 3, 1, 2}});
  ASSERT_TRUE(call.decodes_right());
  const std::vector<std::uint8_t> first = call.bits();
  for (const int threads : sized(ints{1}, ints{1, 3, 7}, range(1, 9))) {
    call.use_stream(backend::stream(threads));
    ASSERT_TRUE(call.run());
    ASSERT_TRUE(same_bits(call.bits(), first)) << threads;
  }
}

TEST_P(Calls, ReorderingPagesChangesNoBit) {
  problem one = make({.lengths = cut_lengths(), .page_seed = 2});
  problem other = make({.lengths = cut_lengths(), .page_seed = 3});
  ASSERT_TRUE(one.decodes_right());
  ASSERT_TRUE(other.run());
  EXPECT_TRUE(same_bits(one.bits(), other.bits()));
}

TEST_P(Calls, AWorkspaceAlignedTo16BytesGivesTheSameBits) {
  problem on_lines = make({.lengths = cut_lengths()});
  problem off_lines = make({.lengths = cut_lengths(), .workspace_on_lines = false});
  ASSERT_TRUE(on_lines.run());
  ASSERT_TRUE(off_lines.decodes_right());
  EXPECT_TRUE(same_bits(on_lines.bits(), off_lines.bits()));
}

TEST_P(Calls, GraphFollowsLengthsAndTablesThatChangeInPlace) {
  const int longest = sized(500, 900, 9000);
  problem call = make({.lengths = {longest, longest, 70}});
  call.set_lengths({1, 1, 1});
  call.upload();
  const backend::graph graph = capture(call);
  for (const ints& lengths : {ints{longest, 0, 70}, ints{1, 2, 3}, ints{longest / 2, longest / 2, 33}}) {
    call.set_lengths(lengths);
    call.upload_tables();
    graph.replay();
    ASSERT_TRUE(call.download());
    EXPECT_TRUE(call.is_right()) << "first length " << lengths[0];
  }
}

TEST_P(Calls, BackToBackCallsShareOneWorkspace) {
  std::deque<problem> calls;
  for (const int index : range(0, sized(2, 3, 4))) {
    ints lengths = cut_lengths();
    std::rotate(lengths.begin(), lengths.begin() + (index % 4), lengths.end());
    problem& call = calls.emplace_back(config(), spec{.lengths = lengths, .seed = 10U + index});
    call.args.workspace = calls.front().args.workspace;
    call.use_stream(calls.front().stream());
    call.upload();
  }
  const backend::graph all(calls.front().stream(), [&] {
    for (const problem& call : calls) EXPECT_TRUE(call.enqueue());
  });
  all.replay();
  for (problem& call : calls) {
    ASSERT_TRUE(call.download());
    EXPECT_TRUE(call.is_right());
  }
}

testing::AssertionResult decodes_right_after(problem& call, const std::vector<backend::transfer>& transfers) {
  const testing::AssertionResult ran = run_after(call, transfers);
  return ran ? call.is_right() : ran;
}

/// Zeros the values and these tables on the device, and enqueues a kernel that restores them, then the
/// decode.
testing::AssertionResult decodes_right_after_writer(problem& call, const ints& tables) {
  call.upload();
  late_writes writes;
  const auto stage = [&](buffer& input) {
    writes.add(input);
    backend::fill(input.device(), 0, input.size());
  };
  // The cache is by far the largest, and comes first, so that all else is written late.
  std::for_each(call.values().rbegin(), call.values().rend(), stage);
  for (const int table : tables) stage(call.tables()[table]);
  return decodes_right_after(call, writes.transfers);
}

TEST_P(Calls, SeesWhatTheKernelBeforeItWrote) {
  problem call = make({.lengths = {sized(150, 150, 1500), 33},
                       .queries = {1, 2},
                       .padding = 1,
                       .q_scale = 0.5F,
                       .cache_scale = 0.25F,
                       .sinks = {5}});
  const ints tables = range(0, static_cast<int>(call.tables().size()));
  EXPECT_TRUE(decodes_right_after_writer(call, tables));
  EXPECT_TRUE(decodes_right_after_writer(call, {}));
  // A kernel that starts early must read no table before its wait. Only real launches overlap.
  for (const int table : sized(ints{}, ints{}, tables))
    EXPECT_TRUE(decodes_right_after_writer(call, {table})) << "table " << table;
}

/// Puts the tables on the device as `spoil` leaves them, and enqueues a kernel that mends them, then the
/// decode.
testing::AssertionResult decodes_right_after_mending(problem& call, const std::function<void()>& spoil) {
  // The writer copies this first, or it would be done before the decode has read anything.
  const buffer delay(sized(2, 2, 1 << 20), 0);
  late_writes writes;
  writes.transfers.push_back({delay.device(), delay.device() + (delay.size() / 2), delay.size() / 2});
  for (buffer& table : call.tables()) writes.add(table);
  spoil();
  call.upload();
  for (std::size_t i = 0; i < writes.sources.size(); ++i)
    std::ranges::copy(writes.sources[i].host(), call.tables()[i].host().begin());
  return decodes_right_after(call, writes.transfers);
}

TEST_P(OneSplit, SeesASingleEntryThatTheKernelBeforeItWrote) {
  // These lie at the ends of the first look-ups. Only real launches overlap.
  problem call = make({.lengths = {200}, .page_size = 1, .splits = 1});
  for (const int token : sized(ints{64}, ints{64}, ints{0, 63, 64, 127, 128, 199})) {
    const auto spoil = [&] { call.entries[call.entry_index(0, token)] = detail::max_int; };
    EXPECT_TRUE(decodes_right_after_mending(call, spoil)) << "token " << token;
  }
}

/// Each of these requests in turn has half its length until the kernel before the decode ends.
void expect_stale_lengths_to_be_seen(problem& call, const ints& lengths, const ints& requests) {
  for (const int request : requests) {
    ints stale = lengths;
    stale[request] /= 2;
    EXPECT_TRUE(decodes_right_after_mending(call, [&] { call.set_lengths(stale); }))
        << "request " << request << " of " << lengths.size();
  }
}

TEST_P(AutomaticSplits, SeeASingleLengthThatTheKernelBeforeWrote) {
  // In these batches each thread of the scheduler reads one, two and five neighbouring lengths.
  for (const int run : sized(ints{2}, ints{2}, ints{1, 2, 5})) {
    ints lengths = random_lengths(sized(3, 3, (256 * run) - 50), 1, 40 / run);
    std::fill_n(lengths.begin(), std::max(run, 3), sized(70, 300, 1500));
    problem call = make({.lengths = lengths});
    expect_stale_lengths_to_be_seen(call, lengths, range(sized(1, 1, 0), run));
  }
}

TEST_P(AutomaticSplits, SeeAWrittenLengthInALargeBatch) {
  ints lengths = random_lengths(sized(3, 3, 9000), 0, 2);
  lengths.back() = sized(70, 300, 1500);
  problem call = make({.lengths = lengths, .heads = 1, .page_size = 4});
  expect_stale_lengths_to_be_seen(call, lengths, {static_cast<int>(lengths.size()) - 1});
}

TEST_P(Calls, TheKernelAfterItSeesItsResult) {
  problem call = make({.lengths = cut_lengths()});
  ASSERT_TRUE(call.decodes_right());
  const std::span<const float> expected(call.args.lse,
                                        static_cast<std::size_t>(call.args.tokens) * call.args.heads);
  const std::vector<float> right(expected.begin(), expected.end());
  buffer copy(expected.size_bytes(), 0);
  copy.upload();
  call.upload();
  ASSERT_TRUE(call.enqueue());
  backend::copy_slowly({{copy.device(), call.on_device().lse, copy.size()}}, call.stream());
  copy.download();
  EXPECT_TRUE(std::ranges::equal(copy.host<float>(), right));
}

TEST_P(OneSplit, NeedsNoWorkspace) {
  problem call = make({.lengths = cut_lengths(), .splits = 1});
  EXPECT_EQ(call.args.workspace_bytes, 0U);
  EXPECT_EQ(call.args.workspace, nullptr);
  EXPECT_TRUE(call.decodes_right());
}

std::size_t workspace_for(const config& kind, int batch, int splits) {
  arguments sizes;  // and no pointer
  sizes.batch = sizes.tokens = batch;
  sizes.heads = kind.heads == dynamic ? 16 : kind.heads;
  sizes.splits = splits;
  std::size_t bytes = 0;
  EXPECT_TRUE(kind.workspace_size(sizes, bytes).ok());
  return bytes / (sizeof(float) * (kind.latent + 1));
}

TEST_P(AutomaticSplits, WorkspaceDoesNotGrowWithTheBatch) {
  EXPECT_GT(workspace_for(config(), 1, automatic), 0U);
  EXPECT_LE(workspace_for(config(), 1 << 20, automatic), workspace_for(config(), 1, automatic));
}

TEST_P(Calls, AWorkspaceForTheLargestCallServesEverySmallerOne) {
  for (const int heads : config().heads == dynamic ? ints{5, 16, 24, 128} : ints{config().heads}) {
    for (const bool invariant : {false, true}) {
      const auto bytes_for = [&](int batch, int queries) {
        arguments sizes;
        sizes.tokens = batch * queries;
        sizes.batch = config().sparse() ? sizes.tokens : batch;
        sizes.heads = heads;
        sizes.splits = config().splits == dynamic ? automatic : config().splits;
        sizes.batch_invariant = invariant;
        std::size_t bytes = 0;
        EXPECT_TRUE(config().workspace_size(sizes, bytes).ok());
        return bytes;
      };
      for (const int batch : {1, 7, 300}) {
        for (const int queries : range(1, 20)) {
          ASSERT_LE(bytes_for(batch, queries), bytes_for(batch, queries + 1))
              << heads << " heads x " << queries;
          ASSERT_LE(bytes_for(batch, queries), bytes_for(batch + 1, queries))
              << heads << " heads x " << queries;
        }
      }
    }
  }
}

TEST_P(FixedSplits, WorkspaceHoldsOnePartialPerSplitAndRow) {
  const std::size_t heads = config().heads == dynamic ? 16 : config().heads;
  for (const auto& [batch, splits] : {std::pair{10, 7}, std::pair{1 << 9, 1024}}) {
    const std::size_t partials = heads * batch * splits;
    EXPECT_GE(workspace_for(config(), batch, splits), partials);
    // A GPU adds 32 bytes for each of those and for each workgroup, to list the cut pieces in.
    EXPECT_LE(workspace_for(config(), batch, splits), partials + (partials / 32) + 16);
  }
}

}  // namespace
}  // namespace mla::test
