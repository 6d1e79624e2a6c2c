#include "kernels/scratch/moe.h"

#include <algorithm>

#include "kernels/gemv_shape.h"
#include "kernels/scratch/dense.h"
#include "kernels/scratch/workspace.h"

namespace volley {

MoeScratch carve_moe(const MoeShape& shape, int rows, Carver& carver) {
  const int pairs = rows * shape.top_k;
  MoeScratch scratch;
  scratch.logits = carver.take_rows<float>(rows, shape.experts);
  if (shape.shared_width > 0) {
    scratch.shared_gate = carver.take_rows<float>(rows, shape.shared_width);
    scratch.shared_up = carver.take_rows<float>(rows, shape.shared_width);
    scratch.shared_logit = carver.take_rows<float>(rows, 1);
  }
  scratch.slots = carver.take<int32_t>(pairs);
  scratch.route_weights = carver.take<float>(pairs);
  scratch.intermediate = carver.take_rows<Half>(pairs, round_up(shape.width, 4 * kChunkWeights));
  scratch.intermediate.cols = MatrixFormat::padded(shape.width);
  if (rows <= kMaxUngroupedRows) {
    scratch.quantized = carver.take_rows<QuantizedChunk>(pairs, shape.width / kChunkWeights);
  }
  if (rows == 1) return scratch;

  scratch.operands = carver.take_rows<Half>(rows, MatrixFormat::padded(shape.hidden));
  scratch.experts = carver.take<int32_t>(pairs);
  scratch.order = carver.take<int32_t>(pairs);
  scratch.batches = carver.take<ExpertBatch>(ExpertBatch::most(pairs, shape.experts, ExpertBatch::kSmallest));
  scratch.results = carver.take_rows<Half>(pairs, MatrixFormat::padded(shape.hidden));
  return scratch;
}

Qpn8Scratch carve_qpn8(const MoeShape& shape, int rows, Carver& carver) {
  const int pairs = rows * shape.top_k;
  return {.inputs = carver.take_rows<QuantizedChunk>(rows, shape.hidden / kChunkWeights),
          .intermediate = carver.take_rows<QuantizedChunk>(pairs, shape.width / kChunkWeights),
          .results = carver.take_rows<float>(pairs, shape.hidden)};
}

size_t qpn8_scratch_bytes(const MoeShape& shape, int rows) {
  Carver counter;
  carve_moe(shape, std::min(rows, kMaxQpn8Rows), counter);
  carve_qpn8(shape, std::min(rows, kMaxQpn8Rows), counter);
  return std::max(counter.used(), moe_scratch_bytes(shape, rows));
}

size_t moe_scratch_bytes(const MoeShape& shape, int rows) {
  Carver counter;
  carve_moe(shape, rows, counter);
  // Many rows are rounded into MoeScratch::operands.
  Carver splits;
  splits.take<float>(split_sums_count(shape.hidden, rows));
  const size_t bytes = counter.used() + std::max({linear_scratch_bytes(shape.hidden, std::min(rows, kFewRows)),
                                                  splits.used(), linear_scratch_bytes(shape.shared_width, rows)});
  return rows > kMaxUngroupedRows ? std::max(bytes, moe_scratch_bytes(shape, kMaxUngroupedRows)) : bytes;
}

}  // namespace volley
