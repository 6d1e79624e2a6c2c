// Reads and writes of the residual. With one stream, a read is a fused residual add and RMSNorm. With
// hyper-connections, read_residual() takes the first of residual_one_row.cu, residual_fused.cu and residual_tiled.cu
// that can do the step.

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/hyper/residual.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 512;

// A block for each (row, stream).
__global__ void write_streams(const Link link, const ResidualWrite write, Rows<float> residual) {
  const Turn turn(link);
  turn.await();
  const int hidden = write.update.cols;
  for (int col = threadIdx.x; col < hidden; col += kThreads) {
    residual[blockIdx.x][blockIdx.y * hidden + col] = written(write, residual, hidden, blockIdx.x, blockIdx.y, col);
  }
}

__global__ void read_single_stream(const ResidualRead op) {
  enter_kernel();
  const int row = blockIdx.x;
  const int hidden = op.shape.hidden;
  float squares = 0;
#pragma unroll 5
  for (int col = threadIdx.x; col < hidden; col += kThreads) {
    const float value = written(op.pending, op.residual, hidden, row, 0, col);
    op.residual[row][col] = value;
    squares += value * value;
  }
  const float scale = inverse_rms(block_sum(squares), op.shape);
  for (int col = threadIdx.x; col < hidden; col += kThreads) {
    op.out[row][col] = op.residual[row][col] * scale * op.weights.norm[col];
  }
}

constexpr int kHeldFours = kMostHeldColumns / (4 * kThreads);

// With `halves`, that takes the result in place of op.out.
struct Norm {
  ResidualRead op;
  Rows<Half> halves;
  Rows<float> inverse_rms;
};

// The same for rows that are aligned and fit the registers, with one round of loads. Grid: (row, stream).
__global__ void __launch_bounds__(kThreads) norm_held_stream(const Link link, const __grid_constant__ Norm call) {
  __shared__ float4 squares[kThreads / kWarp / 4];
  const Turn turn(link);
  const ResidualRead& op = call.op;
  const int row = blockIdx.x;
  const int stream = blockIdx.y;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeldFours; ++i) {
      const int col = 4 * (i * kThreads + threadIdx.x);
      if (col < op.shape.hidden) visit(i, col);
    }
  };
  float4 norm[kHeldFours] = {};
  each([&](int i, int col) { norm[i] = four_at(op.weights.norm.data() + stream * op.shape.hidden + col); });
  turn.await();

  const WrittenStream source(op, row, stream);
  WrittenStream::Loaded loaded[kHeldFours] = {};
  each([&](int i, int col) { loaded[i] = source.load(col); });
  const float gain = source.load_gain();
  float sum = 0;
  each([&](int i, int col) {
    loaded[i].value = source.value(loaded[i], gain);
    source.store(col, loaded[i].value);
    sum += sum_of_squares(loaded[i].value);
  });
  sum = warp_sum(sum);
  if (lane_index() == 0) (&squares->x)[warp_index()] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll
  for (const float4 four : squares) sum += (four.x + four.y) + (four.z + four.w);
  const float scale = inverse_rms(sum, op.shape);
  each([&](int i, int col) {
    const float4 result = normalized(loaded[i].value, scale, norm[i]);
    if (call.halves.empty()) {
      *reinterpret_cast<float4*>(op.out[row] + col) = result;
    } else {
      store_halves(call.halves[row] + stream * op.shape.hidden + col, result);
    }
  });
  if (threadIdx.x == 0 && !call.halves.empty()) call.inverse_rms[row][stream] = scale;
}

void launch_norm(const Queue& queue, std::string_view name, const Norm& call) {
  const int rows = call.op.residual.rows;
  const LaunchShape shape{.grid = dim3(rows, call.op.shape.streams),
                          .block = kThreads,
                          .shared_percent = rows <= FusedReadScratch::kMaxRows ? kBesideGemv : kAsNeeded};
  launch<norm_held_stream>(queue, name, shape, call);
}

void read_one_stream(const Queue& queue, const ResidualRead& op) {
  if (holds_pieces(op) && holds_pieces(op.out) && op.shape.hidden <= kMostHeldColumns) {
    return launch_norm(queue, "read_single_stream", {op});
  }
  launch<read_single_stream>(queue, "read_single_stream", {dim3(op.residual.rows), kThreads}, op);
}

}  // namespace

void normalize_streams(const Queue& queue, const ResidualRead& op, Rows<Half> normalized, Rows<float> inverse_rms) {
  launch_norm(queue, "hyper_norm", {op, normalized, inverse_rms});
}

void write_residual(const Queue& queue, const ResidualWrite& write, Rows<float> residual) {
  if (write.update.empty()) return;
  const dim3 grid(residual.rows, residual.cols / write.update.cols);
  launch<write_streams>(queue, "write_streams", {grid, kThreads}, write, residual);
}

void read_residual(const Queue& queue, const ResidualRead& op, Carver scratch) {
  if (op.residual.rows == 0) return;
  if (op.shape.streams == 1) {
    read_one_stream(queue, op);
  } else if (can_read_one_row(op)) {
    read_one_row(queue, op, scratch);
  } else if (can_fuse_read(op)) {
    read_fused(queue, op, scratch);
  } else {
    read_tiled(queue, op, scratch);
  }
}

}  // namespace volley::cuda
