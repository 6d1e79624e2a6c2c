#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kThreads = 512;

__device__ Half operand(float value) { return {static_cast<uint16_t>(pack_operands(value, 0))}; }

// A block for each (row, stream).
__global__ void write_streams(const ResidualWrite write, Rows<float> residual) {
  enter_kernel();
  const int hidden = write.update.cols;
  for (int col = threadIdx.x; col < hidden; col += kThreads) {
    residual[blockIdx.x][blockIdx.y * hidden + col] = written(write, residual, hidden, blockIdx.x, blockIdx.y, col);
  }
}

// Applies the pending write to the block's (row, stream) and returns the stream's 1 / rms.
__device__ float write_and_measure(const ResidualRead& op) {
  const int hidden = op.shape.hidden;
  float squares = 0;
#pragma unroll 5
  for (int col = threadIdx.x; col < hidden; col += kThreads) {
    const float value = written(op.pending, op.residual, hidden, blockIdx.x, blockIdx.y, col);
    op.residual[blockIdx.x][blockIdx.y * hidden + col] = value;
    squares += value * value;
  }
  return inverse_rms(block_sum(squares), op.shape);
}

__global__ void read_single_stream(const ResidualRead op) {
  enter_kernel();
  const float scale = write_and_measure(op);
  for (int col = threadIdx.x; col < op.shape.hidden; col += kThreads) {
    op.out[blockIdx.x][col] = op.residual[blockIdx.x][col] * scale * op.weights.norm[col];
  }
}

__global__ void normalize_streams(const ResidualRead op, const TiledReadScratch scratch) {
  enter_kernel();
  const int row = blockIdx.x;
  const float scale = write_and_measure(op);
  if (threadIdx.x == 0) scratch.inverse_rms[row][blockIdx.y] = scale;
  const int first = blockIdx.y * op.shape.hidden;
  for (int col = first + threadIdx.x; col < first + op.shape.hidden; col += kThreads) {
    scratch.normalized[row][col] = operand(op.residual[row][col] * scale * op.weights.norm[col]);
  }
  const int padding = op.residual.cols + threadIdx.x;
  if (blockIdx.y == 0 && padding < scratch.normalized.cols) scratch.normalized[row][padding] = {};
}

// The gains hold the inject product on entry.
__global__ void activate_low_rank(const ResidualRead op, const TiledReadScratch scratch) {
  enter_kernel();
  const int row = blockIdx.x;
  for (int col = threadIdx.x; col < scratch.activated.cols; col += kThreads) {
    scratch.activated[row][col] =
        operand(col < op.shape.low_rank ? silu(scratch.down[row][col] / op.shape.streams) : 0);
  }
  for (int stream = threadIdx.x; stream < op.weights.inject.rows; stream += kThreads) {
    op.gains[row][stream] = injection_gain(op.gains[row][stream] / op.shape.streams);
  }
}

__global__ void mix_streams(const ResidualRead op, const TiledReadScratch scratch) {
  enter_kernel();
  const int row = blockIdx.x;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= op.shape.hidden) return;
  float sum = 0;
#pragma unroll 4
  for (int stream = 0; stream < op.shape.streams; ++stream) {
    const int at = stream * op.shape.hidden + col;
    sum += sigmoid(scratch.up[row][at]) * op.residual[row][at] * scratch.inverse_rms[row][stream] * op.weights.norm[at];
  }
  op.out[row][col] = sum / op.shape.streams;
}

void read_tiled(const Queue& queue, const ResidualRead& op, Carver free) {
  const int rows = op.residual.rows;
  const TiledReadScratch scratch(free, op.shape, rows);
  launch<normalize_streams>(queue, "normalize_streams", {dim3(rows, op.shape.streams), kThreads}, op, scratch);
  project_tiled(queue, {.x = scratch.normalized, .weights = op.weights.down, .out = scratch.down});
  if (!op.weights.inject.empty()) {
    project_tiled(queue, {.x = scratch.normalized, .weights = op.weights.inject, .out = op.gains});
  }
  launch<activate_low_rank>(queue, "activate_low_rank", {dim3(rows), kThreads}, op, scratch);
  project_tiled(queue, {.x = scratch.activated, .weights = op.weights.up, .out = scratch.up});
  launch<mix_streams>(queue, "mix_streams", {dim3(rows, ceil_div(op.shape.hidden, kThreads)), kThreads}, op, scratch);
}

}  // namespace

void write_residual(const Queue& queue, const ResidualWrite& write, Rows<float> residual) {
  if (write.update.empty()) return;
  const dim3 grid(residual.rows, residual.cols / write.update.cols);
  launch<write_streams>(queue, "write_streams", {grid, kThreads}, write, residual);
}

void read_residual(const Queue& queue, const ResidualRead& op, Carver scratch) {
  if (op.residual.rows == 0) return;
  if (op.shape.streams == 1) {
    launch<read_single_stream>(queue, "read_single_stream", {dim3(op.residual.rows), kThreads}, op);
  } else if (can_read_one_row(queue.architecture, op)) {
    read_one_row(queue, op, scratch);
  } else if (can_fuse_read(queue.architecture, op)) {
    read_fused(queue, op, scratch);
  } else {
    read_tiled(queue, op, scratch);
  }
}

}  // namespace volley::cuda
