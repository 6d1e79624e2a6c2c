#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/carver.h"
#include "base/rows.h"

namespace volley::cpu {

// Host memory for temporaries that only ever grows. It is aligned, so that no vector load straddles a cache line.
// Its contents are unspecified, and each take ends the life of the one before.
class Scratch {
 public:
  std::span<std::byte> take(size_t bytes) {
    const size_t blocks = ceil_div(bytes, sizeof(Block));
    if (blocks_.size() < blocks) blocks_.resize(blocks);
    return std::as_writable_bytes(std::span(blocks_));
  }

  Rows<float> take_rows(int rows, int cols) {
    return Carver(take(sizeof(float) * rows * cols)).take_rows<float>(rows, cols);
  }

 private:
  struct alignas(Carver::kAlignment) Block {
    std::byte bytes[Carver::kAlignment];
  };

  std::vector<Block> blocks_;
};

}  // namespace volley::cpu
