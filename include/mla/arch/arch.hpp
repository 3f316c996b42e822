// Selects the vendor's files. Code outside arch/ and the main loops uses only these names, which both
// vendors define in mla::detail::arch.
//
// device.hpp:
//   compiled_target, wave_size        of this compiler pass; target::none in the host pass
//   thread_index(), workgroup_index(), workgroup_count()
//   workgroup_in_team_order(size)     workgroup_index(), permuted so that each `size` in a row share an L2
//   sync_wave()                       orders the shared-memory accesses of one wave
//   sync_workgroup()                  a barrier that orders shared memory
//   shared_memory<T>()                the launch's dynamic shared memory, aligned to 1024 bytes
//   reread_parameter(value, offset)   a kernel parameter at that offset; earlier reads of it need not be kept
//   prefetch_parameters<Bytes>()      a hint that so many bytes of the kernel's parameters will be read
//   uniform(x)                        x, which the caller knows to be the same across the wave
//   shuffle_xor(x, mask)              x of lane ^ mask; the whole wave must call it
//   wave_index()                      in a form that the compiler knows to be uniform
//   fresh_lane()                      the lane's number; what follows from it is not hoisted above the call
//   from_lane(x, lane)                x of one lane; the whole wave must call it
//   any(x)                            whether x holds in some lane; the whole wave must call it
//   exp2(x), log2(x), reciprocal(x), fmax(a, b)      fmax passes over a NaN
//   pack<T>(low, high)                two floats rounded to nearest even bf16 or fp16, in one word
//   prefetch_parts(latent, bytes, rope, bytes)      a hint to bring both parts of a row into L2
//   touch(word)                       a hint to bring it into L1
//   discard_line(pointer)             a hint that the 128 bytes from there on are no longer needed
//   wave_max(x)                       of an int; the whole wave must call it
//
// lanes.hpp; the whole wave must call the first three:
//   shuffle(x, lane)                  x of the lane that each lane names
//   wave_sum(x), wave_running_sum(x)  over all lanes, or those up to and including this one
//   fresh_thread()                    as fresh_lane(), for the thread's number
//   count_bits(x), bit_width(x)       as std::popcount and std::bit_width
//   look_up_nibbles(table, word, half)      for each nibble of that half, one of eight bytes, with its sign
//   count_in_shared(counter)          adds one, atomically
//   load_word(pointer)                4 bytes of global memory
//
// scan.hpp:
//   workgroup_scan<T, Threads>        `storage`, exclusive(storage, value, identity, op, total) and sync(),
//                                     for a whole workgroup or for its first
//                                     quickest_scan_threads<its threads> or shortest_scan_threads<the same>
//
// runtime.hpp (host):
//   stream, device_info, query_device(info), launch(kernel, shape, stream, arguments...),
//   copy_to_host(host, device, bytes, stream)
#pragma once

#include "mla/core/platform.hpp"

#if MLA_HIP
#include "mla/arch/amd/device.hpp"
#include "mla/arch/amd/lanes.hpp"
#include "mla/arch/amd/runtime.hpp"
#include "mla/arch/amd/scan.hpp"
#elif MLA_CUDA
#include "mla/arch/nvidia/device.hpp"
#include "mla/arch/nvidia/lanes.hpp"
#include "mla/arch/nvidia/runtime.hpp"
#include "mla/arch/nvidia/scan.hpp"
#include "mla/arch/nvidia/vote.hpp"
#else
#error \
    "This header needs a HIP or CUDA compiler. With a host compiler, include <mla/mla.hpp> and use mla::cpu."
#endif

namespace mla::detail::arch {

/// Whether MLA_OUT_OF_LINE makes a call.
inline constexpr bool has_functions_out_of_line = MLA_CUDA;

/// For online_softmax.
struct fast_math {
  MLA_DEVICE static float exp2(float x) { return arch::exp2(x); }
  MLA_DEVICE static float log2(float x) { return arch::log2(x); }
  MLA_DEVICE static float reciprocal(float x) { return arch::reciprocal(x); }
  MLA_DEVICE static float fmax(float a, float b) { return arch::fmax(a, b); }
};

}  // namespace mla::detail::arch
