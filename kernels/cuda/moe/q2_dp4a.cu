// Q2_0 experts for 1 to 8 rows, as integer GEMVs with DP4A on quantized activations. Every (row, route) pair reads its
// own expert. The two kernels overlap as those of experts_ungrouped.cu do, and like them also route and apply the
// shared expert.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/q2_chunks.cuh"
#include "kernels/cuda/moe/routing.cuh"
#include "kernels/cuda/moe/shared_expert.cuh"

namespace volley::cuda {
namespace {

// A tile is 32 outputs of W13, which give one chunk of an intermediate row. It has a thread for each chain of each of
// its row groups.
constexpr int kTileRowGroups = 2 * kChunkWeights / kRowGroupSize;
constexpr int kTileThreads = kTileRowGroups * kChains;
constexpr int kMaxTiles = 4;
constexpr int kMaxDownWarps = MoeShape::kMaxTopK;

// The chunks that a lane loads at once.
constexpr int kGateUpBatch = 5;
constexpr int kDownBatch = 10;

// Register limits. On Hopper they let blocks of both kernels share an SM more often.
#if __CUDA_ARCH__ == 900
constexpr int kGateUpRegisters = 72;
constexpr int kDownRegisters = 112;
#else
constexpr int kGateUpRegisters = 96;
constexpr int kDownRegisters = 128;
#endif

// One matrix of every slot.
struct RowGroups {
  const std::byte* first;
  int64_t stride;
  int chunks;
  RowGroupLayout row_group;
  GroupOfChunk group_of;

  RowGroups(const ExpertPool& pool, const Matrix& matrix)
      : first(matrix.codes),
        stride(static_cast<int64_t>(pool.layout.slot_bytes())),
        chunks(matrix.cols / kChunkWeights),
        row_group(matrix.format.row_group(matrix.cols)),
        group_of(matrix.format.group) {}

  __device__ const std::byte* at(int slot, int index) const { return first + slot * stride + index * row_group.bytes; }
};

__device__ inline int dp4a_signed(uint32_t codes, uint32_t bytes, int sum) {
  return __dp4a(static_cast<int>(codes), static_cast<int>(bytes), sum);
}

// The sum of (code - 1) * level over a chunk.
__device__ __forceinline__ float integer_dot(uint32_t record, const ChunkWords& x) {
  const auto codes = [&](int j) { return record >> 2 * j & 0x03030303U; };
  int high = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) high = dp4a_signed(codes(j), word_of(x.high, j), high);
  uint32_t bits = 256 * high + (__float_as_int(kWholeBase) - x.level_sum);
#pragma unroll
  for (int j = 0; j < 4; ++j) bits = __dp4a(codes(j), word_of(x.low, j), bits);
  return __uint_as_float(bits) - kWholeBase;
}

// kLanes adjacent lanes share the chunks of a row group, and all get its four sums. The whole warp calls it.
// await_x() is called once the first weights are on their way.
template <int kLanes, int kBatch, class Await>
__device__ __forceinline__ float4 multiply_row_group(const RowGroups& matrix, const std::byte* row_group,
                                                     const QuantizedChunk* x, Await await_x) {
  const auto* all_codes = reinterpret_cast<const uint4*>(row_group);
  const auto* all_scales = reinterpret_cast<const uint2*>(row_group + matrix.row_group.scales);
  float sums[kRowGroupSize] = {};
#pragma unroll 1
  for (int start = 0; start < matrix.chunks; start += kBatch * kLanes) {
    const int first = start + threadIdx.x % kLanes;
    uint4 codes[kBatch];
    uint2 scales[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = min(first + i * kLanes, matrix.chunks - 1);
      codes[i] = load_streaming(all_codes + chunk);
      scales[i] = load_weights(all_scales + matrix.group_of(chunk));
    }
    if (start == 0) await_x();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kLanes >= matrix.chunks) continue;
      const ChunkWords input = ChunkWords::load(x + first + i * kLanes);
#pragma unroll
      for (int row = 0; row < kRowGroupSize; ++row) {
        const float whole = integer_dot(word_of(codes[i], row), input);
        sums[row] = add_to_chain(sums[row], scale_of(scales[i], row), input.scale, whole);
      }
    }
  }
  return {warp_sum<kLanes>(sums[0]), warp_sum<kLanes>(sums[1]), warp_sum<kLanes>(sums[2]), warp_sum<kLanes>(sums[3])};
}

struct GateUp {
  RowGroups weights;
  Router router;
  Rows<const float> x;
  Rows<QuantizedChunk> intermediate;
  // What it brings into L2; any of it may be empty.
  Matrix shared_down;
  BankBytes own, down;
};

// One warp routes while the others quantize the row. All get the route's slot.
__device__ __forceinline__ int route_and_stage(const GateUp& op, int warp, QuantizedChunk* staged) {
  __shared__ int found;
  const int row = blockIdx.z;
  if (warp == 0) {
    const int expert = op.router.choose(row, blockIdx.y + 1);
    const int slot = op.router.map().slot(__shfl_sync(kAllLanes, expert, blockIdx.y));
    if (lane_index() == 0) found = slot;
    if (slot >= 0) op.own.prefetch(slot, blockIdx.x, gridDim.x);
    if (blockIdx.x == 0 && blockIdx.y + 1 == gridDim.y) op.router.publish(row, expert);
  } else {
#pragma unroll 1
    for (int chunk = threadIdx.x - kWarp; chunk < op.weights.chunks; chunk += blockDim.x - kWarp) {
      quantize_chunk(op.x[row] + chunk * kChunkWeights).store(staged + chunk);
    }
  }
  __syncthreads();
  return warp_uniform(found);
}

// Grid: (output tiles, route, row).
__global__ void __maxnreg__(kGateUpRegisters) gate_up_kernel(const Link link, GateUp op) {
  extern __shared__ QuantizedChunk staged[];
  __shared__ __align__(16) float channels[kMaxTiles * kChunkWeights];
  const Turn turn(link, Turn::ReleasedLater{});
  const int warp = warp_uniform(warp_index());
  if (warp == 0 && blockIdx.z == 0) {
    const int part = blockIdx.y * gridDim.x + blockIdx.x;
    const int parts = gridDim.y * gridDim.x;
    if (part == 0) prefetch_part(op.router.map().table.data(), op.router.map().table.size_bytes(), 0, 1);
    prefetch_part(op.shared_down.codes, op.shared_down.code_bytes(), part, parts);
    prefetch_part(op.shared_down.scales, op.shared_down.scale_count() * sizeof(float), part, parts);
  }

  const int tiles = blockDim.x / kTileThreads;
  const int first_tile = blockIdx.x * tiles;
  const bool has_tile = first_tile + warp / (kTileThreads / kWarp) < op.intermediate.cols;
  turn.await();
  const int slot = route_and_stage(op, warp, staged);
  turn.release();
  if (slot < 0) return;
  if (has_tile) {
    const int row_group = threadIdx.x / kChains;
    const std::byte* weights = op.weights.at(slot, first_tile * kTileRowGroups + row_group);
    const float4 sums = multiply_row_group<kChains, kGateUpBatch>(op.weights, weights, staged, [] {});
    if (warp == 1) op.down.prefetch(slot, blockIdx.x, gridDim.x);
    const bool odd = threadIdx.x % kChains == 1;
    const float channel = gated_channel(odd ? sums.z : sums.x, odd ? sums.w : sums.y);
    if (threadIdx.x % kChains < 2) channels[2 * row_group + odd] = channel;
  }
  __syncthreads();
  if (threadIdx.x < tiles && first_tile + threadIdx.x < op.intermediate.cols) {
    QuantizedChunk* row = op.intermediate[blockIdx.z * gridDim.y + blockIdx.y];
    quantize_chunk(channels + threadIdx.x * kChunkWeights).store(row + first_tile + threadIdx.x);
  }
}

struct Down {
  RowGroups weights;
  const int32_t* slots;
  const float* route_weights;
  int top_k;
  Rows<const QuantizedChunk> intermediate;
  SharedExpert shared;
  bool accumulate;
  Rows<float> out;

  // A term is what one warp computes: a route, or a part of the shared expert.
  constexpr int terms() const { return top_k + (shared.down.plain.empty() ? 0 : kSharedParts); }
};

// Stores a route's term and returns its router weight. `staged` is the warp's own.
__device__ __forceinline__ float routed_term(const Down& op, int route, QuantizedChunk* staged, float* term,
                                             const Turn& turn) {
  const int pair = blockIdx.y * op.top_k + route;
  const float weight = __ldcg(op.route_weights + pair);
  const int slot = warp_uniform(__ldcg(op.slots + pair));
  const int row_group = lane_index() / kLanesPerFragment;
  const auto stage = [&] {
    turn.await();
    const auto* source = reinterpret_cast<const uint4*>(op.intermediate[pair]);
    const int words = op.weights.chunks * static_cast<int>(sizeof(QuantizedChunk) / sizeof(uint4));
#pragma unroll 1
    for (int first = lane_index(); first < words; first += 4 * kWarp) {
      uint4 values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = __ldcg(source + min(first + i * kWarp, words - 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i * kWarp < words) reinterpret_cast<uint4*>(staged)[first + i * kWarp] = values[i];
      }
    }
    __syncwarp();
  };
  float4 sums{};
  if (slot >= 0) {
    const std::byte* weights = op.weights.at(slot, blockIdx.x * (kWarpOutputs / kRowGroupSize) + row_group);
    sums = multiply_row_group<kLanesPerFragment, kDownBatch>(op.weights, weights, staged, stage);
  } else {
    turn.await();
  }
  if (lane_index() % kLanesPerFragment == 0) reinterpret_cast<float4*>(term)[row_group] = sums;
  return weight;
}

// A block is (32 outputs, row).
__global__ void __maxnreg__(kDownRegisters) down_kernel(const Link link, Down op) {
  constexpr int kMaxTerms = MoeShape::kMaxTopK + kSharedParts;
  extern __shared__ QuantizedChunk staged[];
  __shared__ __align__(16) float terms[kMaxTerms][kWarpOutputs];
  __shared__ float factors[kMaxTerms];
  __shared__ GemvWindow<> windows[kSharedParts];
  const Turn turn(link);
  turn.await_release();

  const int warp = warp_uniform(warp_index());
  // Warps without a route are the first to take a part of the shared expert.
  const int term = warp < op.top_k ? warp + blockDim.x / kWarp : warp;
  if (term < op.terms()) {
    const float factor = shared_term(op.shared, term - op.top_k, windows[term - op.top_k], terms[term]);
    if (lane_index() == 0) factors[term] = factor;
  }
  if (warp < op.top_k) {
    const float factor = routed_term(op, warp, staged + warp * op.weights.chunks, terms[warp], turn);
    if (lane_index() == 0) factors[warp] = factor;
  } else {
    turn.await();
  }
  __syncthreads();
  if (warp != 0) return;
  float* out = op.out[blockIdx.y] + blockIdx.x * kWarpOutputs + threadIdx.x;
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < op.terms(); ++i) sum = fmaf(factors[i], terms[i][threadIdx.x], sum);
  *out = op.accumulate ? __ldcg(out) + sum : sum;
}

}  // namespace

void moe_dp4a(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  const ExpertPool& pool = op.weights.pool;
  const int top_k = op.shape.top_k;
  const Matrix shared_down = op.shape.shared_width > 0 ? op.weights.shared.down : Matrix{};
  const bool applied = !shared_down.empty() && !fuses_shared_down(shared_down.format);
  const SharedExpert shared{applied ? Matrix{} : shared_down, scratch.shared_gate, scratch.shared_up,
                            scratch.shared_logit};
  const Matrix w13 = pool.layout.dense_gate_up(pool.base);
  const Matrix w2 = pool.layout.dense_down(pool.base);
  const size_t budget = prefetch_budget(queue.architecture);
  const auto if_it_can_wait = [&](const Matrix& matrix) {
    const bool fits = op.x.rows * top_k * matrix.code_bytes() <= budget;
    return BankBytes{{matrix.codes, static_cast<int64_t>(pool.layout.slot_bytes()), fits ? matrix.code_bytes() : 0}};
  };

  const GateUp gate_up{{pool, w13},
                       {op, scratch},
                       op.x,
                       scratch.quantized,
                       shared.down.plain.bytes() <= budget / 2 ? shared.down.plain : Matrix{},
                       if_it_can_wait(w13),
                       if_it_can_wait(w2)};
  const Down down{
      {pool, w2}, scratch.slots.data(), scratch.route_weights.data(), top_k, scratch.quantized, shared, applied,
      op.out};
  // Blocks that start early crowd onto the multiprocessors that are free first, so there should be few of them.
  const int share = ceil_div(down.weights.chunks * top_k, queue.architecture.multiprocessors);
  const int tiles = queue.architecture.dependent_launch() ? std::min(share, kMaxTiles) : 1;
  launch<gate_up_kernel>(queue, "q2_dp4a_w13",
                         {dim3(ceil_div(down.weights.chunks, tiles), top_k, op.x.rows), dim3(tiles * kTileThreads),
                          gate_up.weights.chunks * sizeof(QuantizedChunk)},
                         gate_up);
  launch<down_kernel>(queue, "q2_dp4a_w2",
                      {dim3(op.out.cols / kWarpOutputs, op.x.rows), dim3(std::min(down.terms(), kMaxDownWarps) * kWarp),
                       top_k * down.weights.chunks * sizeof(QuantizedChunk)},
                      down);
}

}  // namespace volley::cuda
