// What the two kernels of the vision tower's attention share. A block takes one head, and each warp 16 queries.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda {

inline constexpr int kChunk = 8;      // halves in a 16-byte load
inline constexpr int kUsualDim = 80;  // the published heads of 72, in whole squares

inline dim3 attention_grid(const PatchAttention& op, int threads) {
  return dim3(ceil_div(op.out.rows, threads / kWarp * kSquare), op.source.heads);
}

__device__ inline int first_query() { return (blockIdx.x * (blockDim.x / kWarp) + warp_index()) * kSquare; }

// On Hopper, for heads of up to kUsualDim.
void attend_patches_in_warpgroups(const Queue& queue, const PatchAttention& op);

// The online softmax of a square of queries, in base 2, and their sums of values. The totals cover only the lane's own
// columns.
template <int kDimSquares>
struct Attending {
  LeftSquare queries[kDimSquares];
  SquareSums sums[kDimSquares];
  float highest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};
  float scale;

  __device__ explicit Attending(int dim) : scale(std::numbers::log2e_v<float> * rsqrtf(dim)) {}

  // Turns the scores of the first `keys` into weights. They are relative to an earlier maximum while none is far above
  // it, which saves rescaling the sums for nearly every tile.
  template <int kCount>
  __device__ __forceinline__ void weigh(SquareSums (&scores)[kCount], int keys) {
    if (keys < kCount * kSquare) {
#pragma unroll
      for (int i = 0; i < kCount * SquareSums::kValues; ++i) {
        if (i / SquareSums::kValues * kSquare + SquareSums::column(i % SquareSums::kValues) >= keys)
          scores[i / SquareSums::kValues].values[i % SquareSums::kValues] = -INFINITY;
      }
    }
    constexpr float kMostExcess = 8;
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount * SquareSums::kValues; ++i) {
      top[SquareSums::side(i)] =
          fmaxf(top[SquareSums::side(i)], scores[i / SquareSums::kValues].values[i % SquareSums::kValues]);
    }
    if (__any_sync(kAllLanes, fmaxf(top[0] * scale - highest[0], top[1] * scale - highest[1]) > kMostExcess)) {
      float rescale[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float raised = fmaxf(highest[side], SquareSums::row_max(top[side]) * scale);
        rescale[side] = power_of_two(highest[side] - raised);
        highest[side] = raised;
        totals[side] *= rescale[side];
      }
#pragma unroll
      for (SquareSums& square : sums) {
#pragma unroll
        for (int i = 0; i < SquareSums::kValues; ++i) square.values[i] *= rescale[SquareSums::side(i)];
      }
    }
#pragma unroll
    for (SquareSums& square : scores) {
#pragma unroll
      for (int i = 0; i < SquareSums::kValues; ++i) {
        square.values[i] = power_of_two(fmaf(square.values[i], scale, -highest[SquareSums::side(i)]));
        totals[SquareSums::side(i)] += square.values[i];
      }
    }
  }

  __device__ __forceinline__ void store(const PatchAttention& op) {
#pragma unroll
    for (float& total : totals) total = SquareSums::row_sum(total);
#pragma unroll
    for (int j = 0; j < kDimSquares * SquareSums::kValues; ++j) {
      const int k = j / SquareSums::kValues;
      const int i = j % SquareSums::kValues;
      const int row = first_query() + SquareSums::row(i);
      const int column = k * kSquare + SquareSums::column(i);
      if (row >= op.out.rows || column >= op.source.dim) continue;
      op.out[row][blockIdx.y * op.source.dim + column] = __fdividef(sums[k].values[i], totals[SquareSums::side(i)]);
    }
  }
};

}  // namespace volley::cuda
