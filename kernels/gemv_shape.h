#pragma once

#include <cstddef>

#include "base/bytes.h"
#include "kernels/architecture.h"
#include "kernels/formats/matrix.h"

// How a product with few input rows is spread over a GPU. A warp streams a tile of eight matrix rows, four chunks of
// each a step, through the tensor cores, which take up to eight input rows for the price of one.
namespace volley {

inline constexpr int kGemvRows = 8;
inline constexpr int kGemvTileRows = 8;
inline constexpr int kGemvStepChunks = 4;
inline constexpr int kGemvStepWeights = kGemvStepChunks * kChunkWeights;
inline constexpr int kGemvWarps = 8;

constexpr int gemv_steps(int cols) { return ceil_div(cols, kGemvStepWeights); }

// In halves. The extra 16 bytes put neighbouring rows in different banks of shared memory.
constexpr int gemv_operand_stride(int cols) { return round_up(cols, kGemvStepWeights) + 8; }

constexpr size_t gemv_operand_bytes(int rows, int cols) { return size_t{2} * rows * gemv_operand_stride(cols); }

// The input rows wait in shared memory, beside a few KiB of sums.
constexpr bool gemv_fits(const Architecture& architecture, int rows, int cols) {
  return rows <= kGemvRows && gemv_operand_bytes(rows, cols) + 8 * kKiB <= architecture.shared_bytes;
}

// The warps that share a tile's columns: enough to keep the memory busy, while each has a few steps to take.
constexpr int gemv_split(const Architecture& architecture, int tiles, int cols) {
  constexpr int kWarpsPerMultiprocessor = 12;
  constexpr int kFewestSteps = 4;
  int split = 1;
  while (split < kGemvWarps && tiles * split < kWarpsPerMultiprocessor * architecture.multiprocessors &&
         gemv_steps(cols) >= 2 * split * kFewestSteps) {
    split *= 2;
  }
  return split;
}

}  // namespace volley
