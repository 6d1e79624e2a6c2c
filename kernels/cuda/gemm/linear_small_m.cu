// The small-M GEMM, for F16, int8 and Q8_0 weights and up to 16 input rows, as in a batch of decodes or a window of
// drafts. These formats take little decoding, so it is quicker to read the rows through L1 than to wait for them in
// shared memory, as gemv/ does.

#include <algorithm>
#include <array>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

// Volta's sums take four times the registers.
constexpr int most_warps(bool volta) { return volta ? 8 : 16; }

struct SmallMGemms {
  FragmentMatrix weights[kMaxGemms];
  Rows<float> out[kMaxGemms];
  int first_block[kMaxGemms + 1];
};

// A block computes 32 outputs, and its warps split the inputs (split-K).
template <int kMTiles>
__global__ void __launch_bounds__(most_warps(kVoltaCode) * kWarp, 1)
    small_m_kernel(const Link link, const __grid_constant__ SmallMGemms op, Rows<const Half> x) {
  extern __shared__ float4 parts[];  // [warp, row, fragment]
  constexpr int kRows = kMTiles * kMTileRows;
  const Turn turn(link);
  int index = 0;
  while (blockIdx.x >= op.first_block[index + 1]) ++index;
  const int first_output = (blockIdx.x - op.first_block[index]) * kWarpOutputs;
  const int warp = warp_uniform(warp_index());
  const int warps = blockDim.x / kWarp;
  const auto await_x = [&] {
    std::array<const Half*, kMTiles> own;
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      const int row = m_tile * kMTileRows + ExpertGemv::fragment();
      own[m_tile] = row < x.rows ? x[row] : nullptr;
    }
    turn.await();
    return own;
  };
  const auto multiply = [&](const auto& weights) {
    multiply_small_m(weights, await_x, x.cols, warp, warps, [&](int row, int fragment, float4 sums) {
      parts[(warp * kRows + row) * kWarpFragments + fragment] = sums;
    });
  };
  const Matrix& matrix = op.weights[index].plain;
  const int fragment_output = first_output + kFragmentOutputs * ExpertGemv::fragment();
  if (matrix.format.encoding == MatrixEncoding::kF16) {
    multiply(MatrixFragment<F16Decoder>(matrix, fragment_output, false));
  } else if (matrix.format.packed()) {
    multiply(KnownFragment<kQ8ZeroPacking>(op.weights[index].packed, fragment_output));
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
      sum += reinterpret_cast<const float*>(parts)[(part * kRows + row) * kWarpOutputs + lane_index()];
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
  const LaunchShape shape{dim3(blocks), dim3(warps * kWarp),
                          warps * round_up(x.rows, kMTileRows) * kWarpFragments * sizeof(float4)};
  if (x.rows <= kMTileRows) return launch<small_m_kernel<1>>(queue, "gemm_small_m", shape, op, x);
  launch<small_m_kernel<2>>(queue, "gemm_small_m", shape, op, x);
}

}  // namespace volley::cuda
