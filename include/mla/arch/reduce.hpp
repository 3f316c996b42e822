// Selects the vendor's reductions. They are apart from arch.hpp because the decode kernels need none.
//
//   reduce_lanes<Lanes>(value, op)   joins each `Lanes` neighbouring lanes, a power of two, and gives all of
//                                    them the result; the whole wave must call it
//   workgroup_reduce<T, Threads>     `storage`, and reduce(storage, value, op), whose result only thread 0
//   has
#pragma once

#include "mla/arch/arch.hpp"

#if MLA_HIP
#include "mla/arch/amd/reduce.hpp"
#else
#include "mla/arch/nvidia/reduce.hpp"
#endif
