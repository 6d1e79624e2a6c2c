#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operand_rows.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/tile.cuh"

namespace volley::cuda {
namespace {

constexpr int kRoundingThreads = 128;

__global__ void round_kernel(Rows<const float> x, Rows<Half> operands) {
  enter_kernel();
  const int k = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (k >= MatrixFormat::padded(x.cols)) return;
  const OperandRow<float> row{x[blockIdx.x], x.cols};
  *reinterpret_cast<uint2*>(operands[blockIdx.x] + k) = row.pack(row.fetch(k));
}

// `aligned` says that every quad of the output is whole and can be one store.
__device__ __forceinline__ void store_quad(const TiledProduct& op, bool aligned, int row, int output, float4 sums) {
  if (output >= op.weights.rows) return;
  const float factor = op.gate_logit.empty() ? 1.0F : sigmoid(op.gate_logit[row][0]);
  float* out = op.out[row] + output;
  const float values[] = {factor * sums.x, factor * sums.y, factor * sums.z, factor * sums.w};
  if (aligned) {
    auto* quad = reinterpret_cast<float4*>(out);
    const float4 held = op.accumulate ? *quad : float4{};
    *quad = {values[0] + held.x, values[1] + held.y, values[2] + held.z, values[3] + held.w};
    return;
  }
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (output + i < op.weights.rows) out[i] = values[i] + (op.accumulate ? out[i] : 0.0F);
  }
}

// Neighbouring blocks have the same weights, so that those come from memory once.
template <class Shape, class Quad>
__global__ void __launch_bounds__(Shape::kThreads) tiled_kernel(TiledProduct op, QuadMatrix weights, bool aligned) {
  enter_kernel();
  const int first_row = blockIdx.x * Shape::kRows;
  const int first_output = blockIdx.y * Shape::kOutputs;
  multiply_tile<Shape>(
      Quad(weights, first_output + Shape::quad_output()), op.weights.cols, op.x,
      min(op.x.rows - first_row, Shape::kRows), [&](int row) { return first_row + row; },
      [&](int row, int output, float4 sums) { store_quad(op, aligned, first_row + row, first_output + output, sums); });
}

template <class Shape>
dim3 grid_of(const TiledProduct& op) {
  return dim3(ceil_div(op.x.rows, Shape::kRows), ceil_div(op.weights.rows, Shape::kOutputs));
}

template <class Shape>
int64_t blocks_of(const TiledProduct& op) {
  const dim3 grid = grid_of<Shape>(op);
  return int64_t{grid.x} * grid.y;
}

template <class Shape, class Quad>
void launch_tiles(const Queue& queue, const TiledProduct& op) {
  const bool aligned = reinterpret_cast<uintptr_t>(op.out.data) % sizeof(float4) == 0 && op.out.stride % kQuad == 0 &&
                       op.weights.rows % kQuad == 0;
  launch<tiled_kernel<Shape, Quad>>(
      queue, "project_tiled", {grid_of<Shape>(op), dim3(Shape::kThreads), Shape::shared_bytes(queue.architecture)}, op,
      QuadMatrix(op.weights), aligned);
}

// Large tiles run one to a multiprocessor, so they pay only where their waves are well filled with real outputs.
bool large_tiles_pay(const TiledProduct& op, int multiprocessors) {
  const int64_t covered = round_up(blocks_of<LargeTile>(op), multiprocessors) * LargeTile::kRows * LargeTile::kOutputs;
  return 10 * int64_t{op.x.rows} * op.weights.rows >= 7 * covered;
}

template <class Quad>
void choose_and_launch(const Queue& queue, const TiledProduct& op) {
  const int multiprocessors = queue.architecture.multiprocessors;
  // Too few outputs to occupy the card: split the inputs instead.
  if (blocks_of<DeepTile>(op) <= 5 * multiprocessors / 2) return launch_tiles<DeepTile, Quad>(queue, op);
  // FP32 weights are rare, and converting them takes registers that a large tile does not leave.
  if constexpr (!std::is_same_v<Quad, MatrixQuad<F32Decoder>>) {
    if (blocks_of<SplitTile>(op) <= multiprocessors) return launch_tiles<SplitTile, Quad>(queue, op);
    if (large_tiles_pay(op, multiprocessors)) return launch_tiles<LargeTile, Quad>(queue, op);
  }
  launch_tiles<SmallTile, Quad>(queue, op);
}

}  // namespace

void round_operands(const Queue& queue, Rows<const float> x, Rows<Half> operands) {
  const dim3 grid(x.rows, ceil_div(MatrixFormat::padded(x.cols), 4 * kRoundingThreads));
  launch<round_kernel>(queue, "round_operands", {grid, dim3(kRoundingThreads)}, x, operands);
}

void project_tiled(const Queue& queue, const TiledProduct& op) {
  with_quad(op.weights.format, [&](auto tag) { choose_and_launch<typename decltype(tag)::type>(queue, op); });
}

}  // namespace volley::cuda
