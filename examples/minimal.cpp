// One whole decode call: three requests over a paged bf16 cache, checked against the float64 reference.
//
//   g++ -std=c++20 -O3 -Iinclude examples/minimal.cpp
//   nvcc -x cu -std=c++20 -O3 -Iinclude -gencode=arch=compute_90a,code=sm_90a examples/minimal.cpp
//   hipcc -x hip -std=c++20 -O3 -Iinclude --offload-arch=gfx942 examples/minimal.cpp
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mla/mla.hpp>
#include <mla/reference.hpp>
#include <random>
#include <vector>

namespace {

// The config holds what is fixed at compile time. By default q, the cache and the output are bf16, and a row
// has 512 latent values and then 64 of rope.
struct config : mla::default_config {
  using paging = mla::block_table;
};

#if MLA_GPU
namespace backend = mla;
#else
namespace backend = mla::cpu;
#endif

/// Pinned host memory, which the device can reach too, until the program ends. An engine passes the device
/// memory that it has.
template <class T>
T* allocate(std::size_t count) {
  void* memory = nullptr;
#if MLA_HIP
  if (hipHostMalloc(&memory, count * sizeof(T), hipHostMallocDefault) != hipSuccess) memory = nullptr;
#elif MLA_CUDA
  if (cudaMallocHost(&memory, count * sizeof(T)) != cudaSuccess) memory = nullptr;
#else
  memory = std::calloc(count, sizeof(T));
#endif
  if (memory == nullptr) {
    std::fputs("error: out of memory\n", stderr);
    std::exit(2);
  }
  return static_cast<T*>(memory);
}

bool wait_for_device() {
#if MLA_HIP
  return hipDeviceSynchronize() == hipSuccess;
#elif MLA_CUDA
  return cudaDeviceSynchronize() == cudaSuccess;
#else
  return true;
#endif
}

const std::int32_t* integers(const std::vector<std::int32_t>& values) {
  auto* copy = allocate<std::int32_t>(values.size());
  std::copy(values.begin(), values.end(), copy);
  return copy;
}

const mla::bf16* normal_values(std::size_t count, std::mt19937& random) {
  auto* values = allocate<mla::bf16>(count);
  std::normal_distribution<float> normal;
  std::generate_n(values, count, [&] { return mla::from_float<mla::bf16>(normal(random)); });
  return values;
}

/// Returns the exit code. Test runners read 77 as "skipped".
int fail(const mla::status& status) {
  std::fprintf(stderr, "error: %s\n", status.message().c_str());
  return status.code == mla::status_code::unsupported_device ? 77 : 2;
}

}  // namespace

int main() {
  constexpr int batch = 3;
  constexpr int tokens = 4;  // of all requests together: the second has a draft token as well
  constexpr int heads = 16;
  constexpr int pages = 8;
  constexpr int page_size = 64;

  // The workspace depends on these sizes and on no length, so an engine allocates it once.
  mla::decode_args<config> args;
  args.batch = batch;
  args.tokens = tokens;
  args.heads = heads;
  if (const mla::status sized = backend::workspace_size(args, args.workspace_bytes); !sized.ok())
    return fail(sized);
  args.workspace = allocate<std::byte>(args.workspace_bytes);

  // q is [tokens, heads, 576], and request b owns its tokens from qo_indptr[b] up to qo_indptr[b + 1].
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): the same data on every run
  args.q = mla::packed_query<config>(normal_values(tokens * heads * 576, random), heads);
  args.qo_indptr = integers({0, 1, 3, 4});

  // The cache is [pages, page_size, 576], and holds the query tokens' own rows already. A row of the table
  // lists a request's pages; entries past its length are ignored.
  args.cache = mla::packed_cache<config>(normal_values(pages * page_size * 576, random), pages, page_size);
  args.pages.table = integers({5, 0, 3,   // request 0
                               7, 2, -1,  // request 1
                               4, -1, -1});
  args.pages.width = 3;
  args.pages.stride = 3;
  args.pages.lengths = integers({150, 65, 9});

  args.sm_scale = 0.1352F;  // DeepSeek V3's
  args.causal = true;       // request 1's first query token does not see its second

  // The output is [tokens, heads, 512]. The log-sum-exp, [tokens, heads], is optional.
  args.out = mla::packed_output<config>(allocate<mla::bf16>(tokens * heads * 512), heads);
  args.lse = allocate<float>(tokens * heads);

  // On a GPU this only enqueues the work: on the default stream, or on one given as a second argument.
  if (const mla::status decoded = backend::decode(args); !decoded.ok()) return fail(decoded);
  if (!wait_for_device()) {
    std::fputs("error: the device reported a fault\n", stderr);
    return 2;
  }

  const mla::reference::verdict verdict = mla::reference::judge(args, mla::reference::data::normal);
  std::printf("error %.2e relative to float64\n", verdict.relative_error);
  if (!verdict.ok()) std::printf("MISMATCH %s\n", verdict.failure.c_str());
  return verdict.ok() ? 0 : 1;
}
