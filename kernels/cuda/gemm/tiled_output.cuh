// How the kernels of linear_tiled.h store their sums.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/gemm/linear_tiled.h"

namespace volley::cuda {

struct TiledOutput {
  Rows<float> out;
  int outputs = 0;
  bool aligned = false;

  TiledOutput() = default;
  explicit TiledOutput(const Gemm& gemm) : out(gemm.out), outputs(gemm.weights.rows), aligned(stores_float4(gemm)) {}

  // `output` is a multiple of four, and may be past the end.
  __device__ __forceinline__ void store(Rows<const float> gate_logit, int row, int output, float4 sums,
                                        int64_t offset = 0) const {
    if (output >= outputs) return;
    if (!gate_logit.empty()) sums = sigmoid(gate_logit[row][0]) * sums;
    store_four(out[row] + output + offset, sums, outputs - output, aligned);
  }
};

// Adds every `stride`-th part of four sums, from part `first` on, with several loads in flight.
__device__ __forceinline__ float4 add_splits(const SplitSums& sums, int row, int col, int first = 0, int stride = 1) {
  constexpr int kTogether = 8;
  float4 total{};
#pragma unroll 1
  for (; first < sums.splits; first += kTogether * stride) {
    float4 parts[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int split = first + i * stride;
      parts[i] = split < sums.splits ? four_at(sums.first[split * sums.first.rows + row] + col) : float4{};
    }
#pragma unroll
    for (const float4 part : parts) total = total + part;
  }
  return total;
}

}  // namespace volley::cuda
