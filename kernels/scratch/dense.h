#pragma once

#include <algorithm>
#include <span>

#include "base/carver.h"
#include "base/half.h"
#include "kernels/ops/residual.h"

namespace volley {

// The tiled GEMMs take this many inputs at a time: a chunk for each of four lanes.
inline constexpr int kStepInputs = 64;
// From this many rows on, Hopper can multiply them with wgmma, which needs whole steps.
inline constexpr int kFewestWarpgroupRows = 97;

// The FP16 input of a tiled GEMM.
inline Rows<Half> carve_operands(Carver& scratch, int rows, int cols) {
  return scratch.take_rows<Half>(rows, round_up(cols, rows >= kFewestWarpgroupRows ? kStepInputs : kChunkWeights));
}

// Room for the sums of a tiled GEMM whose blocks split the inputs, which they do while it has too few outputs to fill a
// card. Short rows are never split.
constexpr size_t split_sums_count(int cols, int rows) {
  constexpr int kOutputsForEachInput = 12;
  constexpr int kMostOutputs = 192 * 128;
  if (cols < 512 || rows <= 1) return 0;
  return size_t{1} * std::min(rows, 64) * std::min(cols * kOutputsForEachInput, kMostOutputs);
}

struct FeedForwardScratch {
  Rows<float> gate;
  Rows<float> up;

  FeedForwardScratch(Carver& scratch, int rows, int width)
      : gate(scratch.take_rows<float>(rows, width)), up(scratch.take_rows<float>(rows, width)) {}
};

// A hyper-connection read of a few rows, between its kernels.
struct FusedReadScratch {
  static constexpr int kMaxRows = 24;
  static constexpr int kMaxStreams = 4;

  Rows<float> partial;      // [rows, low_rank + streams, kMaxStreams]: each stream's part of down and inject
  Rows<float> inverse_rms;  // [rows, streams]
  Rows<Half> normalized;

  FusedReadScratch(Carver& scratch, const ResidualShape& shape, int rows)
      : partial(scratch.take_rows<float>(rows, (shape.low_rank + shape.streams) * kMaxStreams)),
        inverse_rms(scratch.take_rows<float>(rows, shape.streams)),
        normalized(carve_operands(scratch, rows, shape.streams * shape.hidden)) {}
};

// A hyper-connection read of many rows.
struct TiledReadScratch {
  Rows<Half> normalized;
  Rows<float> inverse_rms;
  std::span<float> down;  // with `inject`, for each split of the inputs
  Rows<Half> activated;
  Rows<float> up;

  TiledReadScratch(Carver& scratch, const ResidualShape& shape, int rows)
      : normalized(carve_operands(scratch, rows, shape.streams * shape.hidden)),
        inverse_rms(scratch.take_rows<float>(rows, shape.streams)),
        down(scratch.take<float>(std::max(size_t{2} * rows * (round_up(shape.low_rank, 4) + round_up(shape.streams, 4)),
                                          split_sums_count(shape.streams * shape.hidden, rows)))),
        activated(carve_operands(scratch, rows, shape.low_rank)),
        up(scratch.take_rows<float>(rows, shape.streams * shape.hidden)) {}
};

}  // namespace volley
