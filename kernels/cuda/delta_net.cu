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

// Each kDim threads prepare one of these inputs; those of the gate also make the output.
enum Part { kQuery, kKey, kValue, kGate, kParts };
constexpr int kThreads = kParts * kDim;
// A warp holds a slice of the state's keys, and a lane four of its columns.
constexpr int kSlices = kThreads / kWarp;
constexpr int kSliceKeys = kDim / kSlices;

struct Shared {
  alignas(16) float inputs[kGate][kDim];         // convolved, not normalised
  alignas(16) float recalled[2][kSlices][kDim];  // each slice's share of S'q and S'k
  alignas(16) float deltas[kDim];
  alignas(16) float squares[kDim / kWarp];
  float decay;
};

__device__ float4& own_columns(float* row) { return reinterpret_cast<float4*>(row)[lane_index()]; }

struct StateSlice {
  float4 rows[kSliceKeys];
  float4* first;
  int stride;
  int keys;

  __device__ StateSlice(const DeltaNet& op, const Segment& segment, int head)
      : first(&own_columns(state_matrix(op, segment.slot, head) + warp_index() * kSliceKeys * op.shape.value_dim)),
        stride(op.shape.value_dim / 4),
        keys(lane_index() < stride ? op.shape.key_dim - warp_index() * kSliceKeys : 0) {
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i)
      rows[i] = i < keys && segment.first_position != 0 ? first[i * stride] : float4{};
  }

  __device__ void store() const {
    float4* target = first;
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i, target += stride) {
      if (i < keys) *target = rows[i];
    }
  }

  __device__ float4 dot(const float* vector) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i) {
      const float x = vector[warp_index() * kSliceKeys + i];
      sum = {sum.x + rows[i].x * x, sum.y + rows[i].y * x, sum.z + rows[i].z * x, sum.w + rows[i].w * x};
    }
    return sum;
  }

  __device__ void update(float decay, const float* key, float4 delta) {
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i) {
      const float x = key[warp_index() * kSliceKeys + i];
      rows[i] = {decay * rows[i].x + x * delta.x, decay * rows[i].y + x * delta.y, decay * rows[i].z + x * delta.z,
                 decay * rows[i].w + x * delta.w};
    }
  }
};

// The factors that normalise the query and the key, and the product of the two once normalised.
struct Scales {
  float query;
  float key;
  float overlap;
};

__device__ Scales find_scales(const Shared& shared, float query_length) {
  const float4 q = reinterpret_cast<const float4*>(shared.inputs[kQuery])[lane_index()];
  const float4 k = reinterpret_cast<const float4*>(shared.inputs[kKey])[lane_index()];
  const auto dot = [](float4 a, float4 b) { return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); };
  const float query = inverse_length(dot(q, q)) * query_length;
  const float key = inverse_length(dot(k, k));
  return {query, key, dot(q, k) * query * key};
}

// Leaves the token's update in `shared` and returns the column's output. Reading the query from the state before its
// update, and adding the update's share, saves a round through shared memory.
__device__ float find_delta(Shared& shared, DeltaGates gates, Scales scales) {
  const int column = threadIdx.x % kDim;
  float by_query = 0;
  float by_key = 0;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    by_query += shared.recalled[kQuery][slice][column];
    by_key += shared.recalled[kKey][slice][column];
  }
  const float delta = gates.beta * (shared.inputs[kValue][column] - gates.decay * scales.key * by_key);
  shared.deltas[column] = delta * scales.key;
  if (column == 0) shared.decay = gates.decay;
  return gates.decay * scales.query * by_query + scales.overlap * delta;
}

// Grid: (value head, segment). All that earlier steps left is in registers before the wait.
__global__ void __launch_bounds__(kThreads) step_delta_net(Batch batch, DeltaNet op, int* tickets) {
  __shared__ Shared shared;
  release_next_kernel();
  const Segment segment = batch.segments[blockIdx.y];
  if (segment.rows == 0) return await_earlier_kernels();

  const DeltaNetShape& shape = op.shape;
  const int head = blockIdx.x;
  const int group = shape.value_heads / shape.key_heads;
  const int part = threadIdx.x / kDim;
  const int column = threadIdx.x % kDim;
  const int out_column = head * shape.value_dim + column;
  const int channel = part * shape.key_width() + (part < kValue ? head / group * shape.key_dim + column : out_column);
  const bool has_input = column < (part < kValue ? shape.key_dim : shape.value_dim);
  const bool convolves = has_input && part != kGate;

  StateSlice state(op, segment, head);
  Convolution convolution;
  if (convolves) convolution.start(op, segment, 0, channel);
  const float norm = column < shape.value_dim ? op.parameters.norm[column] : 0.0F;
  const float rate = expf(op.parameters.a_log[head]);
  const float bias = op.parameters.dt_bias[head];
  const float query_length = rsqrtf(shape.key_dim);
  const float share = __fdividef(1.0F, shape.value_dim);
  // The value heads of a key head all read its history. Where new entries would replace some that they read, the last
  // block to finish writes them.
  const History& history = op.state.conv;
  const bool overwrites = segment.rows + shape.taps - 1 > history.length;
  const bool keeps_at_once = !overwrites && convolves && (part == kValue || head % group == 0);
  float* entry = history.at(segment.slot, segment.first_position) + channel;
  const float* input = part == kGate ? op.z[segment.first_row] + out_column : op.qkv[segment.first_row] + channel;
  const int64_t input_stride = part == kGate ? op.z.stride : op.qkv.stride;
  await_earlier_kernels();

  // This thread's input, and the head's a and b.
  const auto fetch = [&](int row) -> float3 { return {has_input ? *input : 0.0F, op.a[row][head], op.b[row][head]}; };
  float3 next = fetch(segment.first_row);
#pragma unroll 1
  for (int offset = 0;; ++offset) {
    const int row = segment.first_row + offset;
    const bool last = offset + 1 == segment.rows;
    const float3 now = next;
    input += input_stride;
    if (!last) next = fetch(row + 1);
    if (part != kGate) shared.inputs[part][column] = convolution.advance(now.x);
    if (keeps_at_once) *entry = now.x;
    DeltaGates gates{};
    if (part == kGate) gates = delta_gates(rate, now.y + bias, now.z);
    __syncthreads();

    own_columns(shared.recalled[kQuery][warp_index()]) = state.dot(shared.inputs[kQuery]);
    own_columns(shared.recalled[kKey][warp_index()]) = state.dot(shared.inputs[kKey]);
    Scales scales{};
    if (part == kGate) scales = find_scales(shared, query_length);
    __syncthreads();

    float output = 0;
    if (part == kGate) output = find_delta(shared, gates, scales);
    __syncthreads();

    state.update(shared.decay, shared.inputs[kKey], own_columns(shared.deltas));
    if (last) state.store();
    if (part == kGate) {
      const float squares = warp_sum(output * output);
      if (lane_index() == 0) shared.squares[column / kWarp] = squares;
    }
    __syncthreads();

    if (part == kGate && has_input) {
      const float total = (shared.squares[0] + shared.squares[1]) + (shared.squares[2] + shared.squares[3]);
      op.out[row][out_column] = output * rsqrtf(total * share + shape.epsilon) * norm * output_gate(shape.gate, now.x);
    }
    if (last) break;
    entry = history.at(segment.slot, segment.first_position + offset + 1) + channel;
  }

  if (!overwrites) return;
  const bool keeps_keys = arrives_last(tickets + blockIdx.y * shape.key_heads + head / group, group);
  if (convolves && (part == kValue || keeps_keys)) keep_column(history, segment, op.qkv, channel);
}

bool fits_one_launch(const Batch& batch, const DeltaNetShape& shape) {
  return batch.size() <= kMaxRows && shape.key_dim <= kDim && shape.value_dim <= kDim && shape.value_dim % 4 == 0 &&
         shape.taps <= Convolution::kTaps && batch.segments.size() * shape.key_heads <= kTickets;
}

}  // namespace

void delta_net(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch) {
  if (!fits_one_launch(batch, op.shape)) return delta_net_in_stages(queue, batch, op, scratch);
  const dim3 grid(op.shape.value_heads, batch.segments.size());
  launch<step_delta_net>(queue, "delta_net_step", {grid, kThreads}, batch, op, queue.tickets);
}

}  // namespace volley::cuda
