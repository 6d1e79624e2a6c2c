// The shared expert's down matrix as a GEMV, fused into the down kernels of experts_ungrouped.cu and q2_dp4a.cu.
#pragma once

#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/expert_gemv.cuh"

namespace volley::cuda {

// The warps that share the inputs of the shared expert's down matrix.
constexpr int kSharedParts = 4;

// The second half of the shared expert; `down` is empty if there is none to apply.
struct SharedExpert {
  FragmentMatrix down;
  Rows<const float> gate, up, logit;
};

// For a grid of (32 outputs, row). One warp stores its partial sums of those outputs, and returns the shared expert's
// gate.
__device__ __forceinline__ float shared_term(const SharedExpert& shared, int part, GemvWindow<>& window, float* sums) {
  const Matrix& down = shared.down.plain;
  const int row = blockIdx.y;
  const float logit = __ldcg(shared.logit[row]);
  const int output = blockIdx.x * kWarpOutputs + kFragmentOutputs * ExpertGemv::fragment();
  const auto multiply = [&](const auto& weights) {
    expert_gemv(weights, GatedOperandRow{shared.gate[row], shared.up[row], down.cols},
                {part, ceil_div(expert_gemv_steps(down.cols, 1), kSharedParts)}, window, sums, [] {});
  };
  if (down.format.encoding == MatrixEncoding::kInt8) {
    multiply(MatrixFragment<Int8Decoder>(down, output, false));
  } else if (down.format.packed()) {
    multiply(KnownFragment<kQ8ZeroPacking>(shared.down, output));
  } else {
    multiply(MatrixFragment<F16Decoder>(down, output, false));
  }
  return sigmoid(logit);
}

}  // namespace volley::cuda
