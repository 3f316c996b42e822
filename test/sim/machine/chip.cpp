// The only file of the machine that is compiled per target.
#include "sim/control.hpp"

#ifdef __gfx950__
const mla::target mla::sim::chip = mla::target::gfx950;
#else
const mla::target mla::sim::chip = mla::target::gfx942;
#endif
