// Applies accepted speculative tokens to Gated DeltaNet's state, from the inputs that the histories saved when the
// drafts were verified. One launch takes all the layers of a stage. All that it reads is from earlier steps, so only
// the final stores wait for earlier kernels.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gdn/delta_net.cuh"

namespace volley::cuda {
namespace {

// A lane has one column of the matrix, and a warp every kWarps-th key of it.
constexpr int kThreads = DeltaNetShape::kMaxHeadDim;
constexpr int kWarps = kThreads / kWarp;

// A kernel's parameters may take 4 KiB, so a stage with more layers than these takes several launches.
struct LayerGroup {
  static constexpr size_t kMostLayers = 38;

  DeltaNetShape shape;
  const Segment* segments;
  DeltaNetLayer layers[kMostLayers];
};
static_assert(sizeof(LayerGroup) <= 4096);

__device__ float convolved(const DeltaNetLayer& layer, int taps, int slot, int position, int channel) {
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap) {
    const int earlier = position - (taps - 1 - tap);
    if (earlier >= 0) sum += layer.parameters.conv[channel * taps + tap] * layer.state.conv.at(slot, earlier)[channel];
  }
  return silu(sum);
}

// For up to kKeys keys. Grid: (columns of each value head, layer, segment).
template <int kKeys>
__global__ void __launch_bounds__(kThreads) replay_updates(const __grid_constant__ LayerGroup group) {
  constexpr int kOwnKeys = kKeys / kWarps;
  __shared__ float key[kThreads];
  __shared__ float recalled[kWarps][kWarp];
  release_next_kernel();
  const Segment segment = group.segments[blockIdx.z];
  const DeltaNetShape& shape = group.shape;
  const DeltaNetLayer& layer = group.layers[blockIdx.y];
  const int head_blocks = ceil_div(shape.value_dim, kWarp);
  const int head = blockIdx.x / head_blocks;
  const int thread = threadIdx.x;
  const int column = blockIdx.x % head_blocks * kWarp + lane_index();
  const int keys = column < shape.value_dim ? shape.key_dim : 0;
  const int key_channel = shape.key_width() + head / (shape.value_heads / shape.key_heads) * shape.key_dim + thread;
  const int value_channel = 2 * shape.key_width() + head * shape.value_dim + column;
  float* own_column =
      layer.state.matrices + segment.slot * shape.state_size() + head * shape.key_dim * shape.value_dim + column;

  float state[kOwnKeys];
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) {
    const int row = i * kWarps + warp_index();
    state[i] = row < keys && segment.first_position != 0 ? own_column[row * shape.value_dim] : 0.0F;
  }
  const float rate = expf(layer.parameters.a_log[head]);
  const float bias = layer.parameters.dt_bias[head];
#pragma unroll 1
  for (int position = segment.first_position; position < segment.first_position + segment.rows; ++position) {
    const float own_key =
        thread < shape.key_dim ? convolved(layer, shape.taps, segment.slot, position, key_channel) : 0.0F;
    const float value = keys > 0 ? convolved(layer, shape.taps, segment.slot, position, value_channel) : 0.0F;
    const float* raw_gates = layer.state.gates.at(segment.slot, position);
    const DeltaGates gates = delta_gates(rate, raw_gates[head] + bias, raw_gates[shape.value_heads + head]);
    // block_sum() has barriers, so after it no thread still reads the previous token's key.
    const float scale = inverse_length(block_sum(own_key * own_key));
    key[thread] = own_key * scale;
    __syncthreads();

    float share = 0;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) share += state[i] * key[i * kWarps + warp_index()];
    recalled[warp_index()][lane_index()] = share;
    __syncthreads();

    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += recalled[warp][lane_index()];
    const float delta = gates.beta * (value - gates.decay * sum);
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) state[i] = gates.decay * state[i] + key[i * kWarps + warp_index()] * delta;
  }
  await_earlier_kernels();
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) {
    const int row = i * kWarps + warp_index();
    if (row < keys) own_column[row * shape.value_dim] = state[i];
  }
}

}  // namespace

void replay_delta_net(const Queue& queue, const DeltaNetReplay& op) {
  for (std::span<const DeltaNetLayer> left = op.layers; !left.empty();) {
    const size_t count = std::min(left.size(), LayerGroup::kMostLayers);
    LayerGroup group{op.shape, op.segments.data()};
    std::ranges::copy(left.first(count), group.layers);
    left = left.subspan(count);
    const LaunchShape shape{dim3(ceil_div(op.shape.value_dim, kWarp) * op.shape.value_heads, count, op.segments.size()),
                            kThreads};
    if (op.shape.key_dim <= 128) {
      launch<replay_updates<128>>(queue, "delta_net_replay", shape, group);
    } else {
      launch<replay_updates<DeltaNetShape::kMaxHeadDim>>(queue, "delta_net_replay", shape, group);
    }
  }
}

}  // namespace volley::cuda
