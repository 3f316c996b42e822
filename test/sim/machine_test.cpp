// The simulator's own tests: its models against published facts, and its traps.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "mla/arch/amd/instructions.hpp"
#include "mla/arch/amd/runtime.hpp"
#include "sim/control.hpp"

namespace mla::sim {
namespace {

namespace arch = detail::arch;

constexpr bool on_gfx950 = arch::compiled_target == target::gfx950;
constexpr std::uint32_t poison = 0xFF80FF80;

void run_wave(const std::function<void()>& kernel) { run({.lds_bytes = 32768}, kernel); }

template <class T>
T* lds() {
  return static_cast<T*>(lds_base());
}

// ---- The matrix unit

struct cell {
  int row;
  int column;
};

/// Lane 0's elements first.
using layout = std::vector<cell>;

layout published(const std::string& instruction, const std::string& matrix) {
  const std::string name = instruction + " " + matrix + " ";
  std::ifstream file(MLA_MFMA_LAYOUTS);
  layout cells;
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(name)) continue;
    std::istringstream pairs(line.substr(name.size()));
    char comma = 0;
    for (cell next{}; pairs >> next.row >> comma >> next.column;) cells.push_back(next);
  }
  return cells;
}

/// Deals random matrices to the lanes by the layouts, and compares what `instruction` makes of them with
/// their product.
template <int Words, class Instruction>
void expect_product(number type, const layout& a, const layout& b, const layout& d, Instruction instruction) {
  const std::size_t per_lane = a.size() / lanes;
  ASSERT_GT(per_lane, 0U);
  ASSERT_EQ(b.size(), a.size());
  ASSERT_EQ(d.size(), 256U);
  std::mt19937 random(settings().seed);
  std::array<std::array<float, 128>, 128> left{};
  std::array<std::array<float, 128>, 128> right{};
  std::array<arch::words<Words>, lanes> a_registers{};
  std::array<arch::words<Words>, lanes> b_registers{};
  const auto deal = [&](const layout& cells, auto& matrix, auto& registers) {
    for (std::size_t i = 0; i < cells.size(); ++i) {
      const float value = matrix[cells[i].row][cells[i].column] = static_cast<float>(random() % 15) - 7;
      const auto bit = static_cast<int>(i % per_lane * (std::size_t{32} * Words / per_lane));
      registers[i / per_lane][bit / 32] |= encode(type, value) << (bit % 32);
    }
  };
  deal(a, left, a_registers);
  deal(b, right, b_registers);

  std::array<vec<float, 4>, lanes> results{};
  run_wave(
      [&] { results[lane()] = instruction(a_registers[lane()], b_registers[lane()], {100, 200, 300, 400}); });
  for (int i = 0; i < 256; ++i) {
    auto expected = static_cast<float>(100 * ((i % 4) + 1));
    for (int k = 0; k < 128; ++k) expected += left[d[i].row][k] * right[k][d[i].column];
    ASSERT_EQ(results[i / 4][i % 4], expected) << "lane " << i / 4 << ", register " << i % 4;
  }
}

template <class Instruction>
void expect_published(number type, const std::string& name, Instruction instruction) {
  expect_product<2>(type, published(name, "A"), published(name, "B"), published(name, "D"), instruction);
}

TEST(Mfma, FollowsAmdsTables) {
  expect_published(number::bf16, "16x16x16_bf16", arch::mfma_16x16x16<bf16>);
  expect_published(number::fp16, "16x16x16_f16", arch::mfma_16x16x16<fp16>);
  expect_published(number::e4m3, "16x16x32_fp8_fp8", arch::mfma_16x16x32_fp8);
}

// AMD's tables stop at gfx942. The 16-bit forms of depth 32 have the layout of its fp8 form.
TEST(Mfma, DeepFormsExistOnGfx950Alone) {
  if (!on_gfx950) {
    EXPECT_DEATH(run_wave([] { arch::mfma_16x16x32<bf16>({}, {}, {}); }), "no such MFMA");
    return;
  }
  const std::string like = "16x16x32_fp8_fp8";
  const layout d = published(like, "D");
  expect_product<4>(number::bf16, published(like, "A"), published(like, "B"), d, arch::mfma_16x16x32<bf16>);
  expect_product<4>(number::fp16, published(like, "A"), published(like, "B"), d, arch::mfma_16x16x32<fp16>);
  layout a;
  layout b;
  for (int i = 0; i < lanes * 32; ++i) {
    const int k = (i % 32 / 16 * 64) + (i / 32 / 16 * 16) + (i % 16);
    a.push_back({i / 32 % 16, k});
    b.push_back({k, i / 32 % 16});
  }
  expect_product<8>(number::e4m3, a, b, d, arch::mfma_16x16x128<fp8_e4m3fn>);
}

// ---- Numbers

TEST(Numbers, Fp8IsTheChipsOwn) {
  EXPECT_EQ(decode(number::e4m3, 0x38), on_gfx950 ? 1.0F : 0.5F);
  EXPECT_EQ(decode(number::e4m3, 0x7E), on_gfx950 ? 448.0F : 224.0F);
  EXPECT_EQ(decode(number::e4m3, 0x01), on_gfx950 ? 0x1p-9F : 0x1p-10F);
  EXPECT_EQ(decode(number::e4m3, on_gfx950 ? 0x80 : 0x7F), on_gfx950 ? 0.0F : 240.0F);
  EXPECT_TRUE(std::isnan(decode(number::e4m3, on_gfx950 ? 0x7F : 0x80)));
  EXPECT_TRUE(std::isnan(decode(number::e4m3, encode(number::e4m3, 1000))));
  EXPECT_EQ(encode(number::e4m3, -1e-9F), on_gfx950 ? 0x80U : 0x00U);
}

TEST(Numbers, RoundToNearestEven) {
  for (const number type : {number::bf16, number::fp16, number::e4m3, number::e2m1}) {
    for (std::uint32_t code = 0; std::isfinite(decode(type, code + 1)) && decode(type, code + 1) > 0;
         ++code) {
      const float low = decode(type, code);
      const float middle = low + ((decode(type, code + 1) - low) / 2);
      ASSERT_EQ(encode(type, low), code);
      ASSERT_EQ(encode(type, middle), code + (code % 2));
      ASSERT_EQ(encode(type, std::nextafter(middle, detail::infinity)), code + 1);
    }
  }
  EXPECT_EQ(arch::floats_to_bf16(1, -2), 0xC0003F80U);
  EXPECT_EQ(arch::floats_to_fp16(1, 1e6F), 0x7C003C00U);
  EXPECT_EQ(arch::truncate_to_fp16(1.0009F, 1e6F), 0x7BFF3C00U);
  EXPECT_EQ(arch::fp4_to_bf16<1>(0xF100, 5.0F), arch::floats_to_bf16(2, -24));
  EXPECT_EQ(arch::permute_bytes(0x87060504, 0x03020100, 0x0B0C0401), 0xFF000401U);
}

// ---- LDS

template <class T>
void expect_columns() {
  constexpr int rows = 8 / sizeof(T);
  constexpr int pitch = 32;
  run_wave([] {
    for (int i = lane(); i < rows * pitch; i += lanes) lds<T>()[i] = static_cast<T>(i);
    barrier();
    // Groups 0 and 2 address the left 16 columns of the rows, and groups 1 and 3 the right.
    const int c = lane() % 16;
    const T* own = lds<T>() + (c / (16 / rows) * pitch) + (c % (16 / rows) * rows) + (lane() & 16);
    const auto column = detail::bit_cast<vec<T, rows>>(arch::lds_load_transposed<8 * sizeof(T)>(own));
    for (int row = 0; row < rows; ++row) EXPECT_EQ(column[row], (row * pitch) + (lane() % 32));
  });
}

TEST(Lds, TransposingReadsGiveColumnsOnGfx950Alone) {
  if (!on_gfx950) {
    EXPECT_DEATH(expect_columns<std::uint16_t>(), "only gfx950");
    return;
  }
  expect_columns<std::uint16_t>();
  expect_columns<std::uint8_t>();
}

TEST(Lds, IsPoisonedForEachWorkgroup) {
  run({.workgroups = 2, .lds_bytes = 256},
      [] { EXPECT_EQ(std::exchange(lds<std::uint32_t>()[lane()], 0), poison); });
}

TEST(Lds, HasTheChipsSize) {
  const std::size_t size = on_gfx950 ? 163840 : 65536;
  run({.lds_bytes = size}, [] {});
  EXPECT_DEATH(run({.lds_bytes = size + 1}, [] {}), "more LDS than a CU has");
  EXPECT_DEATH(run_wave([] { arch::lds_load<float>(lds<char>() + 32768); }), "outside the LDS");
  EXPECT_DEATH(run_wave([] { arch::lds_load<double>(lds<char>() + 4); }), "not aligned");
}

TEST(Lds, CopiesLandInOrderAndOnlyAtTheirWait) {
  const std::array<std::uint32_t, 2> source{7, 8};
  run_wave([&] {
    std::uint32_t* own = lds<std::uint32_t>() + lane();
    own[0] = own[65] = 0;
    barrier();
    arch::copy_to_lds<4, 0>(source.data(), 0);
    arch::copy_to_lds<4, 4>(source.data(), 256);
    barrier();
    EXPECT_EQ(own[0], poison);
    arch::wait_for_copies<1>();
    EXPECT_EQ(own[0], 7U);
    EXPECT_EQ(own[65], poison);
    arch::wait_for_copies<0>();
    EXPECT_EQ(own[65], 8U);
  });
  EXPECT_DEATH(run_wave([&] { arch::copy_to_lds<4, 0>(source.data(), lane() * 4); }), "disagree on its base");
}

TEST(Lds, NothingMayMeetACopyInFlight) {
  const std::uint32_t source = 7;
  const auto after_a_copy = [&](bool barrier_between, const std::function<void()>& access) {
    run_wave([&] {
      arch::copy_to_lds<4, 0>(&source, 256);
      if (barrier_between) barrier();
      access();
    });
  };
  for (const bool between : {false, true}) {
    EXPECT_DEATH(after_a_copy(between, [] { arch::lds_load<float>(lds<char>() + 508); }),
                 "no wait has covered");
    EXPECT_DEATH(after_a_copy(between, [] { arch::lds_store(lds<char>() + 256, 1.0F); }),
                 "no wait has covered");
    EXPECT_DEATH(after_a_copy(between, [&] { arch::copy_to_lds<4, 0>(&source, 4); }), "no wait has covered");
    after_a_copy(between, [] {
      arch::lds_load<float>(lds<char>() + 252);
      arch::lds_load<float>(lds<char>() + 512);
      arch::wait_for_copies<0>();
      arch::lds_load<float>(lds<char>() + 256);
    });
  }
}

template <class T>
std::int64_t clocks_of_strided_read(int stride) {
  reset_counters();
  settings().counting = true;
  run_wave([&] { arch::lds_load<T>(lds<char>() + (std::ptrdiff_t{lane()} * stride)); });
  settings().counting = false;
  return counters().lds_clocks;
}

TEST(Lds, CountsBankConflicts) {
  const int phases = on_gfx950 ? 1 : 2;  // of a 4-byte read
  EXPECT_EQ(clocks_of_strided_read<float>(0), phases);
  EXPECT_EQ(clocks_of_strided_read<float>(4), phases);
  EXPECT_EQ(clocks_of_strided_read<float>(8), 2 * phases);
  EXPECT_EQ(clocks_of_strided_read<float>(256), 64);
  EXPECT_EQ(counters().lds_conflict_clocks, 64 - phases);
  EXPECT_EQ(clocks_of_strided_read<double>(8), 2 * phases);
  EXPECT_EQ(clocks_of_strided_read<arch::words<4>>(16), 4 * phases);
  EXPECT_EQ(clocks_of_strided_read<arch::words<4>>(256), 64);
}

TEST(Memory, LoadsAndCopiesMustBeAligned) {
  alignas(4) const std::array<char, 8> source{};
  EXPECT_DEATH(run_wave([&] { arch::global_load<float>(&source[2]); }), "not aligned");
  EXPECT_DEATH(run_wave([&] { arch::copy_to_lds<4, 0>(&source[2], 0); }), "not aligned");
}

TEST(Memory, CountsRepeatedReads) {
  const std::array<float, 32> values{};
  reset_counters();
  watch(values.data(), 16 * sizeof(float));
  run_wave([&] { arch::global_load<float>(&values[lane() % 32]); });
  EXPECT_EQ(counters().watched_bytes, 128);
  EXPECT_EQ(counters().distinct_bytes, 64);
  reset_counters();
}

// ---- Order

TEST(Order, WorkgroupsAndWavesAreShuffled) {
  std::set<std::vector<int>> orders;
  for (int launch = 0; launch < 100; ++launch) {
    std::vector<int> order;
    run({.workgroups = 2, .threads = 128}, [&] {
      if (lane() == 0) order.push_back((here().workgroup * 2) + (here().thread / lanes));
    });
    orders.insert(order);
  }
  EXPECT_EQ(orders.size(), 8U);
}

TEST(Order, NoWavePassesABarrierEarly) {
  int arrived = 0;
  run({.threads = 256}, [&] {
    ++arrived;
    barrier();
    EXPECT_EQ(arrived, 256);
  });
}

TEST(Order, LanesMustMeet) {
  EXPECT_DEATH(run_wave([] {
                 if (lane() < 32) barrier();
               }),
               "diverged");
  EXPECT_DEATH(run_wave([] { arch::uniform(lane()); }), "lanes differ");
}

// ---- The runtime

void reread_second(std::int32_t /*first*/, double second, std::size_t offset, double* found) {
  *found = arch::reread_parameter(second, offset);
}

TEST(Runtime, AParameterIsRereadByItsOffset) {
  const auto found_at = [](std::size_t offset) {
    double found = 0;
    EXPECT_TRUE(
        arch::launch(reread_second, {.workgroups = 1, .threads = lanes}, nullptr, 1, 2.5, offset, &found)
            .ok());
    return found;
  };
  EXPECT_EQ(found_at(8), 2.5);
  EXPECT_NE(found_at(0), 2.5);
  EXPECT_DEATH(found_at(32), "outside the kernel's parameters");
}

TEST(Runtime, EachErrorForMissingCodeMeansAnUnsupportedDevice) {
  for (const hipError_t error : {hipErrorNoBinaryForGpu, hipErrorInvalidDeviceFunction,
                                 hipErrorInvalidKernelFile, hipErrorInvalidImage}) {
    EXPECT_EQ(arch::to_status(error, "call").code, status_code::unsupported_device) << error;
  }
  EXPECT_EQ(arch::to_status(hipErrorInvalidValue, "call").code, status_code::runtime_error);
}

}  // namespace
}  // namespace mla::sim
