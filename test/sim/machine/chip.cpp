// The only file of the machine that is compiled per target.
#include "sim/control.hpp"

#ifdef __gfx950__
const mla::sim::target mla::sim::chip = mla::sim::target::gfx950;
#else
const mla::sim::target mla::sim::chip = mla::sim::target::gfx942;
#endif
