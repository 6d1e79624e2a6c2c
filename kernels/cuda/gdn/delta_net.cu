// Gated DeltaNet for decode: the convolution, the recurrent delta rule and the gated norm, fused into one launch. A
// thread block holds the state of one value head in registers. It takes any number of sequences with up to 16 rows
// each, and heads of up to 128, and passes other steps on to scan.cu.

#include "kernels/cuda/common/history.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gdn/delta_net.cuh"
#include "kernels/gemv_shape.h"
#include "kernels/scratch/workspace.h"

namespace volley::cuda {
namespace {

// Smaller heads are padded with zeros.
constexpr int kDim = 128;

// Each group of kDim threads prepares one of these inputs. The gate's group also computes the output.
enum Part { kQuery, kKey, kValue, kGate, kParts };
constexpr int kThreads = kParts * kDim;
// A warp holds a slice of the state's keys, and a lane four of its columns.
constexpr int kSlices = kThreads / kWarp;
constexpr int kSliceKeys = kDim / kSlices;

struct alignas(16) Token {
  float inputs[kParts][kDim];  // convolved, not normalised; the gate includes the norm's weight
  DeltaGates gates;
};

struct Shared {
  alignas(16) float recalled[2][kSlices][kDim];  // each slice's share of S'q and S'k
  alignas(16) float deltas[kDim];
  alignas(16) float squares[kDim / kWarp];
  Token tokens[kFewRows];  // memory is there only for the longest segment
};

__device__ float4& own_columns(float* row) { return reinterpret_cast<float4*>(row)[lane_index()]; }

struct StateSlice {
  float4 rows[kSliceKeys];

  // Calls visit(i, its place in memory) for the rows that exist.
  template <class Visit>
  __device__ static void visit_rows(const DeltaNet& op, const Segment& segment, Visit visit) {
    const int dim = op.shape.value_dim;
    const int keys = 4 * lane_index() < dim ? op.shape.key_dim - warp_index() * kSliceKeys : 0;
    float* row = state_matrix(op, segment.slot, blockIdx.x) + warp_index() * kSliceKeys * dim;
#pragma unroll
    for (int i = 0; i < kSliceKeys; ++i, row += dim) {
      if (i < keys) visit(i, own_columns(row));
    }
  }

  __device__ StateSlice(const DeltaNet& op, const Segment& segment) : rows{} {
    if (segment.first_position != 0) visit_rows(op, segment, [&](int i, const float4& kept) { rows[i] = kept; });
  }

  __device__ void store(const DeltaNet& op, const Segment& segment) const {
    visit_rows(op, segment, [&](int i, float4& kept) { kept = rows[i]; });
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

__device__ Scales find_scales(const Token& token, int key_dim) {
  const float4 q = reinterpret_cast<const float4*>(token.inputs[kQuery])[lane_index()];
  const float4 k = reinterpret_cast<const float4*>(token.inputs[kKey])[lane_index()];
  const auto dot = [](float4 a, float4 b) { return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); };
  const float query = inverse_length(dot(q, q)) * rsqrtf(key_dim);
  const float key = inverse_length(dot(k, k));
  return {query, key, dot(q, k) * query * key};
}

// Leaves the token's update in `shared` and returns the column's output. Reading the query from the state before its
// update, and adding the update's share, saves a round through shared memory.
__device__ float find_delta(Shared& shared, const Token& token, Scales scales) {
  const DeltaGates gates = token.gates;
  const int column = threadIdx.x % kDim;
  float by_query = 0;
  float by_key = 0;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    by_query += shared.recalled[kQuery][slice][column];
    by_key += shared.recalled[kKey][slice][column];
  }
  const float delta = gates.beta * (token.inputs[kValue][column] - gates.decay * scales.key * by_key);
  shared.deltas[column] = delta * scales.key;
  return gates.decay * scales.query * by_query + scales.overlap * delta;
}

// Whether this block writes the convolution history of its key head, which the blocks of all its value heads read. If
// the new entries overwrite some that they read, the last block to arrive writes; otherwise the first.
__device__ bool writes_key_history(const DeltaNet& op, const Segment& segment, int* tickets, int group, bool first) {
  if (segment.rows + op.shape.taps - 1 <= op.state.conv.length) return first;
  return arrives_last(tickets + blockIdx.y * op.shape.key_heads + blockIdx.x / group, group);
}

// Waits for earlier kernels, fills shared.tokens and brings the history up to date.
__device__ void prepare_tokens(const DeltaNet& op, const Segment& segment, int* tickets, Shared& shared,
                               const Turn& turn) {
  const DeltaNetShape& shape = op.shape;
  const History& history = op.state.conv;
  const int head = blockIdx.x;
  const int group = shape.value_heads / shape.key_heads;
  const int part = threadIdx.x / kDim;
  const int column = threadIdx.x % kDim;
  const int out_column = head * shape.value_dim + column;
  const int channel = part * shape.key_width() + (part < kValue ? head / group * shape.key_dim + column : out_column);
  const bool has_input = column < (part < kValue ? shape.key_dim : shape.value_dim);
  const bool convolves = has_input && part != kGate;
  const bool first_of_group = head % group == 0;
  const int gated_row = threadIdx.x - kGate * kDim;
  const bool makes_gates = gated_row >= 0 && gated_row < segment.rows;

  Convolution convolution;
  if (convolves) convolution.start(op, segment, 0, channel);
  const float norm = part == kGate && has_input ? op.parameters.norm[column] : 0.0F;
  const float rate = expf(op.parameters.a_log[head]);
  const float bias = op.parameters.dt_bias[head];
  int entry = segment.first_position % history.length;
  const Rows<const float> source = part == kGate ? op.z : op.qkv;
  const float* inputs = source[segment.first_row] + (part == kGate ? out_column : channel);
  turn.await();

  float next = has_input ? *inputs : 0.0F;
  if (makes_gates) {
    const int row = segment.first_row + gated_row;
    const float a = op.a[row][head];
    const float b = op.b[row][head];
    shared.tokens[gated_row].gates = delta_gates(rate, a + bias, b);
    keep_gates(op, segment, gated_row, head, a, b);
  }
  const bool keeps_keys = writes_key_history(op, segment, tickets, group, first_of_group);
  const bool keeps = convolves && (part == kValue || keeps_keys);
#pragma unroll 1
  for (int offset = 0; offset < segment.rows; ++offset) {
    const float input = next;
    inputs += source.stride;
    if (has_input && offset + 1 < segment.rows) next = *inputs;
    shared.tokens[offset].inputs[part][column] =
        part == kGate ? norm * output_gate(shape.gate, input) : convolution.advance(input);
    if (keeps) history.data[(int64_t{segment.slot} * history.length + entry) * history.width + channel] = input;
    entry = entry + 1 == history.length ? 0 : entry + 1;
  }
  __syncthreads();
}

// With half of an SM's registers, a block can load its state beside a block of the kernel before it. Volta's and
// Blackwell's code would spill within that half.
#if __CUDA_ARCH__ >= 750 && __CUDA_ARCH__ <= 900
constexpr int kBlocksEach = 2;
#else
constexpr int kBlocksEach = 1;
#endif

// Grid: (value head, segment). The state is loaded into registers before the wait.
__global__ void __launch_bounds__(kThreads, kBlocksEach)
    step_delta_net(const Link link, Batch batch, DeltaNet op, int* tickets) {
  extern __shared__ uint4 step_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(step_memory);
  const Turn turn(link);
  const Segment segment = batch.segments[blockIdx.y];
  if (segment.rows == 0) return turn.await();
  StateSlice state(op, segment);
  prepare_tokens(op, segment, tickets, shared, turn);

  const DeltaNetShape& shape = op.shape;
  const int column = threadIdx.x - kGate * kDim;
  const bool outputs = column >= 0;
#pragma unroll 1
  for (int offset = 0; offset < segment.rows; ++offset) {
    const Token& token = shared.tokens[offset];
    own_columns(shared.recalled[kQuery][warp_index()]) = state.dot(token.inputs[kQuery]);
    own_columns(shared.recalled[kKey][warp_index()]) = state.dot(token.inputs[kKey]);
    const Scales scales = outputs ? find_scales(token, shape.key_dim) : Scales{};
    __syncthreads();

    float output = 0;
    if (outputs) {
      output = find_delta(shared, token, scales);
      const float squares = warp_sum(output * output);
      if (lane_index() == 0) shared.squares[column / kWarp] = squares;
    }
    __syncthreads();

    state.update(token.gates.decay, token.inputs[kKey], own_columns(shared.deltas));
    if (outputs && column < shape.value_dim) {
      const float total = (shared.squares[0] + shared.squares[1]) + (shared.squares[2] + shared.squares[3]);
      const float scale = rsqrtf(__fdividef(total, shape.value_dim) + shape.epsilon);
      op.out[segment.first_row + offset][blockIdx.x * shape.value_dim + column] =
          output * scale * token.inputs[kGate][column];
    }
  }
  if (segment.tentative == 0) state.store(op, segment);
}

bool fits_one_launch(const Batch& batch, const DeltaNetShape& shape) {
  return batch.longest_segment() <= kFewRows && shape.key_dim <= kDim && shape.value_dim <= kDim &&
         shape.value_dim % 4 == 0 && shape.taps <= Convolution::kTaps &&
         batch.segments.size() * shape.key_heads <= kTickets;
}

}  // namespace

void delta_net(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch) {
  if (!fits_one_launch(batch, op.shape)) return delta_net_in_stages(queue, batch, op, scratch);
  const dim3 grid(op.shape.value_heads, batch.segments.size());
  const size_t shared_bytes = offsetof(Shared, tokens) + batch.longest_segment() * sizeof(Token);
  const LaunchShape shape{.grid = grid,
                          .block = kThreads,
                          .shared_bytes = shared_bytes,
                          .shared_percent = batch.size() == 1 ? kBesideStreams : kAsNeeded};
  launch<step_delta_net>(queue, "delta_net_step", shape, batch, op, queue.tickets);
}

}  // namespace volley::cuda
