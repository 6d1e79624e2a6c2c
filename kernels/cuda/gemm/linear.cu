// Linear layers and the SwiGLU feed-forward block. linear() chooses the kernel by the number of input rows:
//   1, from Hopper on   linear_streamed.cu, for F16 and int8 if the shapes suit it
//   2 to 16             linear_small_m.cu, for F16, int8 and Q8_0; before Hopper, from 7
//   up to 16            gemv/gemv.cu
//   more                one of those of linear_tiled.h

#include <algorithm>
#include <array>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/linear_tiled.h"
#include "kernels/cuda/gemm/stream_plan.h"
#include "kernels/cuda/gemv/gemv.h"
#include "kernels/cuda/ops.h"
#include "kernels/gemv_plan.h"
#include "kernels/gemv_shape.h"
#include "kernels/scratch/dense.h"

namespace volley::cuda {
namespace {

__global__ void round_gated_operands(Rows<const float> gates, Rows<const float> ups, Operands operands) {
  enter_kernel();
  using Row = OperandRow<float>;
  for (int col = 4 * threadIdx.x; col < operands.cols; col += 4 * blockDim.x) {
    const GatedOperandRow::Raw raw{Row{gates[blockIdx.x], gates.cols}.fetch(col),
                                   Row{ups[blockIdx.x], ups.cols}.fetch(col)};
    store_operands(operands, blockIdx.x, col, GatedOperandRow::pack(raw));
  }
}

Operands round_gated(const Queue& queue, Rows<const float> gate, Rows<const float> up, Carver& scratch) {
  const Operands operands = as_operands(queue.architecture, carve_operands(scratch, gate.rows, gate.cols));
  launch<round_gated_operands>(queue, "gemm_round_gated", {dim3(gate.rows), 256}, gate, up, operands);
  return operands;
}

Operands rounded(const Queue& queue, Rows<const float> x, Carver& scratch) {
  const Operands operands = as_operands(queue.architecture, carve_operands(scratch, x.rows, x.cols));
  round_operands(queue, x, operands);
  return operands;
}

// Every block reads all of the input, so many rows are worth a launch that halves their bytes. It also aligns them.
GemvInput gemv_input(const Queue& queue, Rows<const float> x, Carver& scratch) {
  return holds_pieces(x) && x.rows <= kMmaColumns ? GemvInput(x) : GemvInput(rounded(queue, x, scratch));
}

// Its many small blocks gain from dependent launch, but little from a chain.
int fewest_small_m_rows(const Architecture& architecture) { return architecture.dependent_launch() ? 2 : 7; }

std::span<float> split_room(int cols, int rows, Carver& scratch) {
  return scratch.take<float>(split_sums_count(cols, rows));
}

}  // namespace

void linear(const Queue& queue, Rows<const float> x, std::span<const Gemm> gemms, Carver scratch,
            std::span<const Matrix> upcoming) {
  if (gemms.size() > kMaxGemms) throw Failure("{} GEMMs at once; the most is {}", gemms.size(), kMaxGemms);
  if (x.rows == 0 || linear_streamed(queue, x, gemms, upcoming)) return;
  if (x.rows > kFewRows) {
    const Operands operands = rounded(queue, x, scratch);
    return linear_tiled(queue, {operands}, gemms, split_room(x.cols, x.rows, scratch));
  }
  if (x.rows >= fewest_small_m_rows(queue.architecture) &&
      std::ranges::all_of(gemms, [](const Gemm& each) { return decodes_lightly(each.weights.format); })) {
    return linear_small_m(queue, rounded(queue, x, scratch), gemms);
  }
  gemv(queue, gemv_input(queue, x, scratch), gemms);
}

void linear_gated(const Queue& queue, const GatedGemm& op, Carver scratch) {
  const std::array gemms{Gemm{op.down, op.out}};
  if (op.gate.rows == 0) return;
  if (op.gate.rows > kFewRows) {
    const Operands operands = round_gated(queue, op.gate, op.up, scratch);
    return linear_tiled(queue, {operands, op.gate_logit}, gemms, split_room(op.gate.cols, op.gate.rows, scratch));
  }
  const bool aligned = holds_pieces(op.gate) && holds_pieces(op.up) && op.gate.stride == op.up.stride;
  gemv(queue, aligned ? GemvInput(op.gate, op.up) : GemvInput(round_gated(queue, op.gate, op.up, scratch)), gemms,
       op.gate_logit);
}

void feed_forward(const Queue& queue, Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out,
                  Carver scratch) {
  if (x.rows == 0) return;
  const FeedForwardScratch halves(scratch, x.rows, weights.gate.rows);
  if (x.rows <= kFewRows && weights.gate.format == weights.up.format) {
    const Rows<Half> gated = carve_operands(scratch, x.rows, weights.gate.rows);
    gemv_swiglu(queue, gemv_input(queue, x, scratch), weights.gate, weights.up, gated);
    return gemv(queue, GemvInput(gated), std::array{Gemm{weights.down, out}});
  }
  const Gemm gemms[] = {{weights.gate, halves.gate}, {weights.up, halves.up}};
  linear(queue, x, gemms, scratch);
  linear_gated(queue, {.gate = halves.gate, .up = halves.up, .down = weights.down, .out = out}, scratch);
}

}  // namespace volley::cuda
