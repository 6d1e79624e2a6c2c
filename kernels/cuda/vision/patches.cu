// The vision tower's work between its GEMMs: its inputs, LayerNorm, biases and the rotation of its heads. A thread
// block takes one row.

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/reference/vision_arithmetic.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void fill_inputs(const PatchInputs op) {
  enter_kernel();
  const int row = blockIdx.x;
  for (int i = threadIdx.x; i < op.values.cols; i += kThreads) op.values[row][i] = reference::patch_value(op, row, i);
  for (int i = threadIdx.x; i < op.positions.cols; i += kThreads) {
    op.positions[row][i] = reference::patch_position(op, row, i);
  }
}

// Calls use(i, load(i)) for the thread's share of `count` items, with several loads in flight before the first store.
template <class Load, class Use>
__device__ __forceinline__ void for_items(int count, Load load, Use use) {
  constexpr int kTogether = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kTogether * kThreads) {
    decltype(load(0)) loaded[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kThreads < count) loaded[i] = load(first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kThreads < count) use(first + i * kThreads, loaded[i]);
    }
  }
}

// A thread reads back only the columns that it wrote.
__global__ void normalise_rows(const LayerNorm op) {
  extern __shared__ float x[];
  enter_kernel();
  const int row = blockIdx.x;
  const int width = op.residual.cols;
  float sum = 0;
  for_items(
      width,
      [&](int i) { return op.residual[row][i] + (op.update.empty() ? 0 : op.update[row][i] + op.update_bias[i]); },
      [&](int i, float value) {
        if (!op.update.empty()) op.residual[row][i] = value;
        sum += x[i] = value;
      });
  if (op.out.empty()) return;
  const float mean = block_sum(sum) / width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += kThreads) squares += (x[i] - mean) * (x[i] - mean);
  const float factor = rsqrtf(block_sum(squares) / width + op.epsilon);
  for_items(
      width, [&](int i) { return (x[i] - mean) * factor * op.weight[i] + op.bias[i]; },
      [&](int i, float value) { op.out[row][i] = value; });
}

__global__ void activate_rows(Rows<float> x, const float* bias, Activation activation) {
  enter_kernel();
  float* row = x[blockIdx.x];
  for_items(
      x.cols, [&](int i) { return row[i] + bias[i]; },
      [&](int i, float value) { row[i] = reference::activate(activation, value); });
}

__global__ void rotate_heads(const PatchProjection op, Divisor by_pairs) {
  constexpr float kHalfTurnsPerRadian = 0.31830988618379067F;
  __shared__ float sines[PatchHeads::kMaxDim / 2];
  __shared__ float cosines[PatchHeads::kMaxDim / 2];
  enter_kernel();
  const PatchHeads& heads = op.target;
  const int patch = op.first_patch + blockIdx.x;
  const int pairs = heads.dim / 2;
  if (threadIdx.x < pairs) {
    sincospif(kHalfTurnsPerRadian * reference::patch_angle(op, patch, threadIdx.x), &sines[threadIdx.x],
              &cosines[threadIdx.x]);
  }
  __syncthreads();
  const auto load = [&](int index) {
    const int column = by_pairs(index) * pairs + index;
    const float* qkv = op.qkv[blockIdx.x];
    return float2{qkv[column] + op.bias[column], qkv[column + pairs] + op.bias[column + pairs]};
  };
  for_items(3 * heads.heads * pairs, load, [&](int index, float2 both) {
    const auto [x, y] = both;
    const int unit = by_pairs(index);
    const int i = index - unit * pairs;
    const int part = (unit >= heads.heads ? 1 : 0) + (unit >= 2 * heads.heads ? 1 : 0);
    const uint32_t pair =
        part == 2 ? pack_operands(x, y) : pack_operands(x * cosines[i] - y * sines[i], y * cosines[i] + x * sines[i]);
    Half* all = part == 0 ? heads.queries : part == 1 ? heads.keys : heads.values;
    Half* head = all + heads.offset(unit - part * heads.heads, patch);
    head[i] = {static_cast<uint16_t>(pair)};
    head[i + pairs] = {static_cast<uint16_t>(pair >> 16)};
  });
}

}  // namespace

void prepare_patches(const Queue& queue, const PatchInputs& op) {
  launch<fill_inputs>(queue, "vision_inputs", {dim3(op.values.rows), kThreads}, op);
}

void layer_norm(const Queue& queue, const LayerNorm& op) {
  launch<normalise_rows>(queue, "vision_norm", {dim3(op.residual.rows), kThreads, op.residual.cols * sizeof(float)},
                         op);
}

void add_bias(const Queue& queue, Rows<float> x, std::span<const float> bias, Activation activation) {
  launch<activate_rows>(queue, "vision_bias", {dim3(x.rows), kThreads}, x, bias.data(), activation);
}

void store_patch_heads(const Queue& queue, const PatchProjection& op) {
  launch<rotate_heads>(queue, "vision_heads", {dim3(op.qkv.rows), kThreads}, op, Divisor(op.target.dim / 2));
}

}  // namespace volley::cuda
