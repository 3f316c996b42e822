// What the scheduler tells the memory system.
#pragma once

#include <cstddef>
#include <string>

#include "sim/lane.hpp"

namespace mla::sim {

/// Gives the next workgroup poisoned LDS and no loads in flight.
void reset_lds(std::size_t bytes, int waves);

/// All lanes of the running wave have met, so what each did since they last met now forms instructions.
void retire_accesses();

/// "file:line", without the directory.
std::string name_of(site where);

}  // namespace mla::sim
