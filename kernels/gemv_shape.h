#pragma once

#include <cstddef>

#include "base/bytes.h"
#include "kernels/architecture.h"
#include "kernels/formats/matrix.h"

// How a product with few input rows is spread over a GPU. A warp takes a tile of eight matrix rows, four chunks of
// each a step, through the tensor cores, which take up to eight input rows for the price of one.
namespace volley {

// Steps of up to this many rows take the decode kernels.
inline constexpr int kFewRows = 16;
inline constexpr int kGemvRows = 8;
inline constexpr int kGemvTileRows = 8;
inline constexpr int kGemvStepChunks = 4;
inline constexpr int kGemvStepWeights = kGemvStepChunks * kChunkWeights;
// The (tile, part of the columns) pairs of one block, whose sums wait in shared memory.
inline constexpr int kGemvMostSlices = 128;

constexpr int gemv_steps(int cols) { return ceil_div(cols, kGemvStepWeights); }

// In halves. The extra 16 bytes put neighbouring rows in different banks of shared memory.
constexpr int gemv_operand_stride(int cols) { return round_up(cols, kGemvStepWeights) + 8; }

constexpr size_t gemv_operand_bytes(int rows, int cols) { return size_t{2} * rows * gemv_operand_stride(cols); }

constexpr size_t gemv_shared_bytes(int rows, int cols, int slices) {
  return gemv_operand_bytes(rows, cols) + sizeof(float) * slices * rows * kGemvTileRows;
}

// With room for the fewest slices that a block can have, and for a kernel's own few arrays.
constexpr bool gemv_fits(const Architecture& architecture, int rows, int cols) {
  return rows <= kGemvRows && gemv_shared_bytes(rows, cols, 16) + kKiB <= architecture.shared_bytes;
}

// The warps that share a tile's columns: the fewest that let each fetch its whole part at once.
constexpr int gemv_split(int cols, int warps) {
  constexpr int kStepsAtOnce = 6;
  int split = 1;
  while (split < warps && gemv_steps(cols) > split * kStepsAtOnce) split *= 2;
  return split;
}

}  // namespace volley
