// What the kernels that read and write the residual share. kernels/ops/residual.h has the formulas.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/operands.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/scratch/dense.h"

namespace volley::cuda {

__device__ inline float gain_of(const ResidualWrite& write, int row, int stream) {
  return write.gains.empty() ? 1.0F : write.gains[row][stream];
}

// One value of the residual with the write applied. Always the same fused multiply-add, so that it makes no
// difference to the bits which kernel applies a write, or where a pipeline is cut.
__device__ inline float written(float value, float gain, float update) { return fmaf(gain, update, value); }

__device__ inline float written(const ResidualWrite& write, Rows<const float> residual, int hidden, int row, int stream,
                                int col) {
  const float value = residual[row][stream * hidden + col];
  return write.update.empty() ? value : written(value, gain_of(write, row, stream), write.update[row][col]);
}

__device__ inline float inverse_rms(float sum_of_squares, const ResidualShape& shape) {
  return rsqrtf(__fdividef(sum_of_squares, shape.hidden) + shape.epsilon);
}

__device__ inline float injection_gain(float mean) { return 2 * sigmoid(mean); }

__device__ inline float sum_of_squares(float4 x) { return (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w); }

__device__ inline float4 normalized(float4 x, float scale, float4 norm) {
  return {x.x * scale * norm.x, x.y * scale * norm.y, x.z * scale * norm.z, x.w * scale * norm.w};
}

// Whether a read's inputs can be loaded four values at a time.
inline bool holds_pieces(const ResidualRead& op) {
  return op.shape.hidden % 4 == 0 && holds_pieces(op.residual) && holds_pieces(op.pending.update) &&
         holds_fours(op.weights.norm.data());
}

// One stream of one row, four values at a time, with the pending write applied as it is read.
class WrittenStream {
 public:
  struct Loaded {
    float4 value, update;
  };

  __device__ WrittenStream(const ResidualRead& op, int row, int stream) : op_(op), row_(row), stream_(stream) {}

  __device__ Loaded load(int col) const {
    if (op_.pending.update.empty()) return {four_at(values() + col)};
    return {four_at(values() + col), four_at(op_.pending.update[row_] + col)};
  }
  __device__ float load_gain() const { return op_.pending.update.empty() ? 0 : gain_of(op_.pending, row_, stream_); }
  __device__ static float4 value(const Loaded& in, float gain) {
    return {written(in.value.x, gain, in.update.x), written(in.value.y, gain, in.update.y),
            written(in.value.z, gain, in.update.z), written(in.value.w, gain, in.update.w)};
  }
  __device__ void store(int col, float4 value) const {
    if (!op_.pending.update.empty()) *reinterpret_cast<float4*>(values() + col) = value;
  }

 private:
  __device__ float* values() const { return op_.residual[row_] + stream_ * op_.shape.hidden; }

  const ResidualRead& op_;
  int row_;
  int stream_;
};

inline constexpr int kMostHeldColumns = 8192;
// Applies the pending write, and leaves each normalised stream and its 1 / rms. It needs holds_pieces(op), and
// streams of up to kMostHeldColumns.
void normalize_streams(const Queue& queue, const ResidualRead& op, Rows<Half> normalized, Rows<float> inverse_rms);

// A hyper-connection read of a few rows in three launches, for the shapes that it can take.
bool can_fuse_read(const ResidualRead& op);
void read_fused(const Queue& queue, const ResidualRead& op, Carver scratch);
// The same for a single row in two launches, with the same scratch.
bool can_read_one_row(const ResidualRead& op);
void read_one_row(const Queue& queue, const ResidualRead& op, Carver scratch);
// The end of a read in one launch, from the activated low rank on. It needs holds_pieces() of the read and its output,
// and returns false, having launched nothing, for other formats and shapes than those that are published.
bool multiply_and_mix(const Queue& queue, const ResidualRead& op, const Operands& activated,
                      Rows<const float> inverse_rms);
// For any rows and shapes.
void read_tiled(const Queue& queue, const ResidualRead& op, Carver scratch);

}  // namespace volley::cuda
