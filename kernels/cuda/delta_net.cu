// Gated DeltaNet for a few rows, in one launch: a thread block holds the state of one value head in registers.
#include "kernels/cuda/delta_net.cuh"
#include "kernels/cuda/history.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/scratch/workspace.h"

namespace volley::cuda {
namespace {

constexpr int kMaxRows = 8;
// Smaller heads are padded with zeros.
constexpr int kDim = 128;

// Each kDim threads prepare one of these inputs, and hold one slice of the keys of every column of the state.
enum Part { kQuery, kKey, kValue, kGate, kParts };
constexpr int kThreads = kParts * kDim;
constexpr int kSliceKeys = kDim / kParts;
constexpr int kLineFloats = 32;

struct Shared {
  alignas(16) float inputs[kGate][kDim];  // convolved, not normalised
  float2 recalled[kParts][kDim];          // each slice's share of S'q and S'k
  float squares[kDim / kWarp];
  DeltaGates gates;
};

// A thread's kSliceKeys keys of one column of the state.
struct StateSlice {
  float values[kSliceKeys];

  __device__ void load(const float* first, int keys, int stride) {
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i) values[i] = i < keys ? first[i * stride] : 0.0F;
  }

  __device__ void store(float* first, int keys, int stride) const {
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i) {
      if (i < keys) first[i * stride] = values[i];
    }
  }

  __device__ float dot(const float* vector) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kSliceKeys; i += 4) {
      const float4 x = *reinterpret_cast<const float4*>(vector + i);
      sum = {sum.x + values[i] * x.x, sum.y + values[i + 1] * x.y, sum.z + values[i + 2] * x.z,
             sum.w + values[i + 3] * x.w};
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  }

  __device__ void update(float decay, const float* key, float delta) {
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i) values[i] = decay * values[i] + key[i] * delta;
  }
};

// The factors that normalise the query and the key, and the product of the two once normalised.
struct Scales {
  float query;
  float key;
  float overlap;
};

__device__ Scales find_scales(const Shared& shared, int key_dim) {
  const float4 q = reinterpret_cast<const float4*>(shared.inputs[kQuery])[lane_index()];
  const float4 k = reinterpret_cast<const float4*>(shared.inputs[kKey])[lane_index()];
  const auto dot = [](float4 a, float4 b) { return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); };
  const float query = inverse_length(dot(q, q)) * rsqrtf(key_dim);
  const float key = inverse_length(dot(k, k));
  return {query, key, dot(q, k) * query * key};
}

// Applies the token in `shared` and returns this column's output. Reading the query from the state before its update,
// and adding the update's share, saves a round through shared memory.
__device__ float apply_delta_rule(Shared& shared, StateSlice& state, int key_dim) {
  const int part = threadIdx.x / kDim;
  const int column = threadIdx.x % kDim;
  const float* key = shared.inputs[kKey] + part * kSliceKeys;
  shared.recalled[part][column] = {state.dot(shared.inputs[kQuery] + part * kSliceKeys), state.dot(key)};
  const Scales scales = find_scales(shared, key_dim);
  __syncthreads();

  float by_query = 0;
  float by_key = 0;
#pragma unroll
  for (const auto& slice : shared.recalled) {
    by_query += slice[column].x;
    by_key += slice[column].y;
  }
  const DeltaGates gates = shared.gates;
  const float delta = gates.beta * (shared.inputs[kValue][column] - gates.decay * scales.key * by_key);
  state.update(gates.decay, key, delta * scales.key);
  return gates.decay * scales.query * by_query + scales.overlap * delta;
}

// The value heads of a key head all read its history. Where the new entries replace some that they read, the last
// block to finish writes them.
__device__ bool writes_key_history(const DeltaNet& op, const Segment& segment, int* tickets) {
  const int group = op.shape.value_heads / op.shape.key_heads;
  if (segment.rows + op.shape.taps - 1 <= op.state.conv.length) return blockIdx.x % group == 0;
  return arrives_last(tickets + blockIdx.y * op.shape.key_heads + blockIdx.x / group, group);
}

// Grid: (value head, segment).
__global__ void __launch_bounds__(kThreads) step_delta_net(Batch batch, DeltaNet op, int* tickets) {
  __shared__ Shared shared;
  release_next_kernel();
  const Segment segment = batch.segments[blockIdx.y];
  if (segment.rows == 0) return await_earlier_kernels();

  const DeltaNetShape& shape = op.shape;
  const int head = blockIdx.x;
  const int part = threadIdx.x / kDim;
  const int column = threadIdx.x % kDim;
  const int out_column = head * shape.value_dim + column;
  const int key_column = head / (shape.value_heads / shape.key_heads) * shape.key_dim + column;
  const int channel = part * shape.key_width() + (part < kValue ? key_column : out_column);
  const bool has_input = column < (part < kValue ? shape.key_dim : shape.value_dim);
  const bool convolves = has_input && part != kGate;

  float* matrix = state_matrix(op, segment.slot, head);
  if (threadIdx.x * kLineFloats < shape.key_dim * shape.value_dim) prefetch_to_l2(matrix + threadIdx.x * kLineFloats);
  Convolution convolution;
  if (convolves) {
    convolution.load_weights(op, channel);
    Convolution::visit_history(op, segment, channel, [](int, const float* input) { prefetch_to_l2(input); });
  }
  const float norm = column < shape.value_dim ? op.parameters.norm[column] : 0.0F;
  const float rate = expf(op.parameters.a_log[head]);
  const float bias = op.parameters.dt_bias[head];
  await_earlier_kernels();

  // This thread's input, and the head's a and b.
  const auto fetch = [&](int row) -> float3 {
    const float* input = part == kGate ? op.z[row] + out_column : op.qkv[row] + channel;
    return {has_input ? *input : 0.0F, op.a[row][head], op.b[row][head]};
  };
  float3 next = fetch(segment.first_row);
  if (convolves) {
    Convolution::visit_history(op, segment, channel,
                               [&](int i, const float* input) { convolution.window[i] = *input; });
  }
  float* slice = matrix + part * kSliceKeys * shape.value_dim + column;
  const int keys = column < shape.value_dim ? shape.key_dim - part * kSliceKeys : 0;
  StateSlice state;
  state.load(slice, segment.first_position == 0 ? 0 : keys, shape.value_dim);

  const int end = segment.first_row + segment.rows;
#pragma unroll 1
  for (int row = segment.first_row; row < end; ++row) {
    const float3 now = next;
    if (row + 1 < end) next = fetch(row + 1);
    if (part != kGate) shared.inputs[part][column] = convolution.advance(now.x);
    if (threadIdx.x == kGate * kDim) shared.gates = delta_gates(rate, now.y + bias, now.z);
    __syncthreads();

    const float output = apply_delta_rule(shared, state, shape.key_dim);
    const float squares = warp_sum(output * output);
    if (part == kGate && lane_index() == 0) shared.squares[column / kWarp] = squares;
    __syncthreads();

    if (part == kGate && has_input) {
      const float total = (shared.squares[0] + shared.squares[1]) + (shared.squares[2] + shared.squares[3]);
      const float scale = rsqrtf(__fdividef(total, shape.value_dim) + shape.epsilon);
      op.out[row][out_column] = output * scale * norm * output_gate(shape.gate, now.x);
    }
  }

  state.store(slice, keys, shape.value_dim);
  const bool keeps_keys = writes_key_history(op, segment, tickets);
  if (convolves && (part == kValue || keeps_keys)) keep_column(op.state.conv, segment, op.qkv, channel);
}

bool fits_one_launch(const Batch& batch, const DeltaNetShape& shape) {
  return batch.size() <= kMaxRows && shape.key_dim <= kDim && shape.value_dim <= kDim &&
         shape.taps <= Convolution::kTaps && batch.segments.size() * shape.key_heads <= kTickets;
}

}  // namespace

void delta_net(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch) {
  if (!fits_one_launch(batch, op.shape)) return delta_net_in_stages(queue, batch, op, scratch);
  const dim3 grid(op.shape.value_heads, batch.segments.size());
  launch<step_delta_net>(queue, "delta_net_step", {grid, kThreads}, batch, op, queue.tickets);
}

}  // namespace volley::cuda
