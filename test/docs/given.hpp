// What the manual's fragments take as given.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mla/mla.hpp>

namespace given {

struct my_config : mla::default_config {
  using cache = mla::fp8_e4m3fn;
};

// NOLINTBEGIN(*-non-const-global-variables): declarations that are only compiled
extern mla::stream stream;
extern int batch, heads, max_batch, max_position, page_size, pages, parts, tokens, width;
extern std::size_t bytes;
extern const mla::bf16 *new_rows, *outs, *q;
extern mla::bf16* out;
extern const mla::fp8_e4m3fn* q8;
extern const float *cache_scale, *cos_sin, *lses, *weights;
extern const std::int32_t *lengths, *table;
extern std::int32_t* selected;
extern const std::int64_t *positions, *slots;
extern void *rows, *workspace;
// NOLINTEND(*-non-const-global-variables)

}  // namespace given
