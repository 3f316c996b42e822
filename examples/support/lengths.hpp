// The cache lengths of a batch, from a shape such as 65536+63x512, and the pages that they take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "command_line.hpp"

namespace support {

inline constexpr int longest_request = 1 << 30;
inline constexpr int largest_batch = 1 << 20;

/// Terms joined by +. A term is LENGTH, BATCHxLENGTH, or TOTAL/BATCH for requests that share TOTAL evenly.
inline std::vector<int> parse_shape(const std::string& shape) {
  const std::string where = "in the shape '" + shape + "', ";
  std::vector<int> lengths;
  for (const std::string& term : split(shape, "+")) {
    const std::size_t mark = term.find_first_of("xX/");
    const bool shared = mark != std::string::npos && term[mark] == '/';
    std::string count = mark == std::string::npos ? "1" : term.substr(0, mark);
    std::string tokens = mark == std::string::npos ? term : term.substr(mark + 1);
    if (shared) std::swap(count, tokens);
    const int batch = parse_int(count, 1, largest_batch, where + "a batch");
    const int length = parse_int(tokens, 0, longest_request, where + "a length");
    for (int i = 0; i < batch; ++i) lengths.push_back(shared ? (length + batch - 1 - i) / batch : length);
  }
  return lengths;
}

/// The offsets of a page list for these lengths.
struct page_counts {
  std::vector<std::int32_t> indptr{0};
  std::vector<std::int32_t> last_page_len;
  std::int64_t tokens = 0;

  page_counts(const std::vector<int>& lengths, int page_size) {
    for (const int length : lengths) {
      const std::int64_t end = indptr.back() + ((std::int64_t{length} + page_size - 1) / page_size);
      if (end * page_size > longest_request)
        throw std::runtime_error("the batch needs more than 2^30 cache rows");
      indptr.push_back(static_cast<std::int32_t>(end));
      last_page_len.push_back(length == 0 ? 0 : ((length - 1) % page_size) + 1);
      tokens += length;
    }
  }

  [[nodiscard]] int pages() const { return indptr.back(); }
};

}  // namespace support
