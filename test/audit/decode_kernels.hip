// The decode and reduce kernels of the config under audit.
#include "probe/config.hpp"

template mla::status mla::decode(const decode_args<sim::probed_config>&, stream);
