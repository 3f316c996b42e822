// What clang-tidy reads of the Python bindings, whose own units are generated at run time.
#include "../python/mla/csrc/append.hpp"
#include "../python/mla/csrc/append_keys.hpp"
#include "../python/mla/csrc/decode.hpp"
#include "../python/mla/csrc/gather.hpp"
#include "../python/mla/csrc/merge.hpp"
#include "../python/mla/csrc/quantize.hpp"
#include "../python/mla/csrc/quantize_output.hpp"
#include "../python/mla/csrc/select_tokens.hpp"

namespace mla::python {

template void decode<default_config>(call&);
template void append<default_config, bf16>(call&);
template void gather<default_config, bf16>(call&);
template void merge<bf16>(call&);
template void quantize<bf16, fp8_e4m3fn>(call&);
template void quantize_output<bf16, fp8_e4m3fn>(call&);
template void select_tokens<default_select_config>(call&);
template void append_keys<mxfp4, bf16>(call&);

}  // namespace mla::python
