#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/scratch/delta_net.h"

// What the two forms of Gated DeltaNet share: one launch for a few rows, and a scan for any step.
namespace volley::cuda {

// `rate` is exp(A_log); `a` includes its bias.
__device__ inline DeltaGates delta_gates(float rate, float a, float b) {
  const float softplus = a > 20.0F ? a : log1pf(expf(a));
  return {.decay = expf(-rate * softplus), .beta = sigmoid(b)};
}

__device__ inline float inverse_length(float squares) { return rsqrtf(squares + 1e-6F); }

__device__ inline float output_gate(GateActivation activation, float z) {
  return sigmoid(z) * (activation == GateActivation::kSilu ? z : 1.0F);
}

__device__ inline float* state_matrix(const DeltaNet& op, int slot, int head) {
  return op.state.matrices + slot * op.shape.state_size() + head * op.shape.key_dim * op.shape.value_dim;
}

void scan_delta_net(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch);

}  // namespace volley::cuda
