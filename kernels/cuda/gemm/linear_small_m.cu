// The small-M GEMM, for F16 and int8 weights and 9 to 16 input rows, as in a batch of decodes. These formats take
// little decoding, so it is quicker to read so many rows through L1 than to wait for them in shared memory, as gemv/
// does.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/gemv_shape.h"

namespace volley::cuda {
namespace {

constexpr int kMTiles = kFewRows / kMTileRows;
// Volta's sums take four times the registers.
constexpr int most_warps(bool volta) { return volta ? 8 : 16; }
constexpr int kWarpFragments = kWarpOutputs / kFragmentOutputs;

struct SmallMGemms {
  Matrix weights[kMaxGemms];
  Rows<float> out[kMaxGemms];
  int first_block[kMaxGemms + 1];
};

// A block computes 32 outputs, and its warps split the inputs (split-K).
__global__ void __launch_bounds__(most_warps(kVoltaCode) * kWarp, 1)
    small_m_kernel(const __grid_constant__ SmallMGemms op, Rows<const Half> x) {
  extern __shared__ float4 parts[];  // [warp, row, fragment]
  release_next_kernel();
  int index = 0;
  while (blockIdx.x >= op.first_block[index + 1]) ++index;
  const int first_output = (blockIdx.x - op.first_block[index]) * kWarpOutputs;
  const int warp = warp_uniform(warp_index());
  const int warps = blockDim.x / kWarp;
  const Half* own[kMTiles];
#pragma unroll
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    const int row = m_tile * kMTileRows + ExpertGemv::fragment();
    own[m_tile] = row < x.rows ? x[row] : nullptr;
  }
  const auto multiply = [&](const auto& weights) {
    multiply_small_m(
        weights, own, x.cols, warp, warps, [] { await_earlier_kernels(); },
        [&](int row, int fragment, float4 sums) { parts[(warp * kFewRows + row) * kWarpFragments + fragment] = sums; });
  };
  const Matrix& matrix = op.weights[index];
  const int fragment_output = first_output + kFragmentOutputs * ExpertGemv::fragment();
  if (matrix.format.encoding == MatrixEncoding::kF16) {
    multiply(MatrixFragment<F16Decoder>(matrix, fragment_output, false));
  } else {
    multiply(MatrixFragment<Int8Decoder>(matrix, fragment_output, false));
  }
  __syncthreads();

  const int output = first_output + lane_index();
  if (output >= matrix.rows) return;
  for (int row = warp; row < x.rows; row += warps) {
    float sum = 0;
#pragma unroll 4
    for (int part = 0; part < warps; ++part) {
      sum += reinterpret_cast<const float*>(parts)[(part * kFewRows + row) * kWarpOutputs + lane_index()];
    }
    op.out[index][row][output] = sum;
  }
}

}  // namespace

void linear_small_m(const Queue& queue, Rows<const Half> x, std::span<const Gemm> gemms) {
  constexpr int kWarpsPerMultiprocessor = 20;
  SmallMGemms op{};
  for (size_t i = 0; i < gemms.size(); ++i) {
    op.weights[i] = gemms[i].weights;
    op.out[i] = gemms[i].out;
    op.first_block[i + 1] = op.first_block[i] + ceil_div(gemms[i].weights.rows, kWarpOutputs);
  }
  // As many warps as are resident together, sharing the steps evenly.
  const int blocks = op.first_block[gemms.size()];
  if (blocks == 0) return;
  const int steps = expert_gemv_steps(x.cols, 1);
  const int most = std::clamp(kWarpsPerMultiprocessor * queue.architecture.multiprocessors / blocks, 4,
                              most_warps(queue.architecture.volta()));
  const int warps = ceil_div(steps, ceil_div(steps, most));
  const LaunchShape shape{dim3(blocks), dim3(warps * kWarp), warps * kFewRows * kWarpFragments * sizeof(float4)};
  launch<small_m_kernel>(queue, "project_banded", shape, op, x);
}

}  // namespace volley::cuda
