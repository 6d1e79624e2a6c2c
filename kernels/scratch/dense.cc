#include "kernels/scratch/dense.h"

#include <algorithm>

#include "kernels/gemv_shape.h"
#include "kernels/scratch/workspace.h"

namespace volley {

size_t linear_scratch_bytes(int cols, int rows) {
  Carver counter;
  carve_operands(counter, rows, cols);
  counter.take<float>(split_sums_count(cols, rows));
  return counter.used();
}

size_t feed_forward_scratch_bytes(int hidden, int width, int rows) {
  const auto halves = [&](int count) {
    Carver counter;
    const FeedForwardScratch layout(counter, count, width);
    return counter.used();
  };
  // The GEMV writes the second GEMM's input while it reads the first's.
  const int few = std::min(rows, kFewRows);
  return std::max(halves(rows) + linear_scratch_bytes(std::max(hidden, width), rows),
                  halves(few) + linear_scratch_bytes(hidden, few) + linear_scratch_bytes(width, few));
}

size_t residual_read_scratch_bytes(const ResidualShape& shape, int rows) {
  if (shape.streams == 1) return 0;
  Carver fused;
  const FusedReadScratch fused_layout(fused, shape, std::min(rows, FusedReadScratch::kMaxRows));
  Carver tiled;
  const TiledReadScratch tiled_layout(tiled, shape, rows);
  return std::max(fused.used(), tiled.used());
}

}  // namespace volley
