#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/history.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/scratch/delta_net.h"

// What the forms of Gated DeltaNet share: one launch for a few rows, chunks for many, and a scan for any step.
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

// One channel's weights and its latest inputs, oldest first.
struct Convolution {
  static constexpr int kTaps = 4;  // fewer are padded with zeros
  float weights[kTaps] = {};
  float window[kTaps] = {};

  __device__ void load_weights(const DeltaNet& op, int channel) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back < op.shape.taps)
        weights[kTaps - 1 - back] = op.parameters.conv[(channel + 1) * op.shape.taps - 1 - back];
    }
  }

  // Calls visit(place in the window, address) for each input that precedes the segment.
  template <class Visit>
  __device__ static void visit_history(const DeltaNet& op, const Segment& segment, int channel, Visit visit) {
#pragma unroll
    for (int back = 1; back < kTaps; ++back) {
      const int position = segment.first_position - back;
      if (back < op.shape.taps && position >= 0)
        visit(kTaps - back, op.state.conv.at(segment.slot, position) + channel);
    }
  }

  __device__ float advance(float input) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      window[tap] = tap + 1 < kTaps ? window[tap + 1] : input;
      sum += weights[tap] * window[tap];
    }
    return silu(sum);
  }
};

// The whole operator, for any step.
void delta_net_in_stages(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch);

// The convolution and the delta rule on tensor cores. It leaves the history as it is and op.out before its norm.
bool fits_chunks(const DeltaNetShape& shape);
void apply_delta_rule_in_chunks(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch);

}  // namespace volley::cuda
