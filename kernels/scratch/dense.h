#pragma once

#include "base/carver.h"
#include "base/half.h"
#include "kernels/ops/residual.h"

namespace volley {

// The FP16 input of a tiled GEMM.
inline Rows<Half> carve_operands(Carver& scratch, int rows, int cols) {
  return scratch.take_rows<Half>(rows, MatrixFormat::padded(cols));
}

struct FeedForwardScratch {
  Rows<float> gate;
  Rows<float> up;

  FeedForwardScratch(Carver& scratch, int rows, int width)
      : gate(scratch.take_rows<float>(rows, width)), up(scratch.take_rows<float>(rows, width)) {}
};

// A hyper-connection read of a few rows, between its kernels.
struct FusedReadScratch {
  static constexpr int kMaxRows = 32;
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
  Rows<float> down;
  Rows<Half> activated;
  Rows<float> up;

  TiledReadScratch(Carver& scratch, const ResidualShape& shape, int rows)
      : normalized(carve_operands(scratch, rows, shape.streams * shape.hidden)),
        inverse_rms(scratch.take_rows<float>(rows, shape.streams)),
        down(scratch.take_rows<float>(rows, shape.low_rank)),
        activated(carve_operands(scratch, rows, shape.low_rank)),
        up(scratch.take_rows<float>(rows, shape.streams * shape.hidden)) {}
};

}  // namespace volley
