// Q2_0 experts for 9 to 256 rows on Volta, with --qpn8: a grouped GEMM on mma.m8n8k4 that takes eight of an expert's
// rows at a time. The four quadpairs of a warp get the same rows and a quarter of a tile's columns each. They
// dequantize those from a second copy of the weights, which is in the MMA's lane order and which repack_kernel makes.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/expert_gemv.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/q2_chunks.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kTile = Qpn8Matrix::kTile;
constexpr int kRows = 8;
constexpr int kBatchPairs = 64;
// Warp w has chains w, w + kWarps and so on, and each of its quadpairs prepares the levels for one of them.
constexpr int kWarps = 4;
constexpr int kWarpChains = kChains / kWarps;
constexpr int kThreads = kWarps * kWarp;
static_assert(kWarpChains * kRows == kWarp && kRows * kTile == 2 * kThreads);

// One matrix of every slot.
struct Copies {
  std::byte* pool;
  int64_t stride;
  Qpn8Matrix matrix;
  GroupOfChunk group_of;

  Copies(const ExpertPool& experts, bool down)
      : pool(experts.base),
        stride(static_cast<int64_t>(experts.layout.slot_bytes())),
        matrix(experts.layout, down),
        group_of((down ? experts.layout.format.down : experts.layout.format.gate_up).group) {}

  __device__ uint32_t* codes(int slot) const {
    return reinterpret_cast<uint32_t*>(pool + slot * stride + matrix.offset);
  }
  __device__ Half* scales(int slot) const {
    return reinterpret_cast<Half*>(pool + slot * stride + matrix.scales_offset());
  }
};

// Takes a record from two_bit_field's order to Qpn8Matrix::field's, and back.
__device__ inline uint32_t swap_middle_bytes(uint32_t record) { return __byte_perm(record, 0, 0x3120); }

// A warp copies one chunk of a tile. `row_groups` is the matrix of slot 0. If `fetched` is given, the slots that it
// lists are repacked in place of `slots`.
__global__ void repack_kernel(Copies target, const std::byte* row_groups, RowGroupLayout row_group, Range slots,
                              const MissWork* fetched) {
  enter_kernel();
  if (fetched != nullptr) slots = {0, fetched->fetch_count};
  const Qpn8Matrix& matrix = target.matrix;
  const int chunk = blockIdx.y * kWarps + warp_index();
  if (chunk >= matrix.chunks) return;
  const int n = blockIdx.x * kTile + lane_index();
  const int group = target.group_of(chunk);
  const bool starts_group = chunk == 0 || target.group_of(chunk - 1) != group;
  for (int index = slots.first + blockIdx.z; index < slots.end(); index += gridDim.z) {
    const int slot = fetched == nullptr ? index : fetched->fetches[index].slot;
    const std::byte* source = row_groups + slot * target.stride + n / kRowGroupSize * row_group.bytes;
    const uint32_t record = reinterpret_cast<const uint32_t*>(source)[kRowGroupSize * chunk + n % kRowGroupSize];
    target.codes(slot)[matrix.record(chunk, n)] = swap_middle_bytes(record);
    if (!starts_group) continue;
    target.scales(slot)[matrix.scale(group, n)] =
        reinterpret_cast<const Half*>(source + row_group.scales)[kRowGroupSize * group + n % kRowGroupSize];
  }
}

// A thread quantizes one chunk.
__global__ void quantize_kernel(Rows<const float> x, Rows<QuantizedChunk> quantized) {
  enter_kernel();
  const int chunk = blockIdx.y * blockDim.x + threadIdx.x;
  if (chunk >= quantized.cols) return;
  quantize_chunk(x[blockIdx.x] + chunk * kChunkWeights).store(quantized[blockIdx.x] + chunk);
}

// Levels 0 to 7 of a chunk, or 8 to 15, in FP16.
__device__ __forceinline__ uint4 half_levels(const ChunkWords& x, int half) {
  constexpr uint32_t k1024 = 0x64006400U, k1156 = 0x64846484U, k256 = 0x5C005C00U;
  const auto pair = [&](int j) {
    const auto plus_1024 = [&](uint32_t bytes) { return as_half2(__byte_perm(bytes, k1024, 0x5250 + 0x0101 * half)); };
    const __half2 high_less_4 = __hsub2(plus_1024(word_of(x.high, j) ^ 0x80808080U), as_half2(k1156));
    return as_bits(__hfma2(high_less_4, as_half2(k256), plus_1024(word_of(x.low, j))));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// What the quadpairs of a warp hand each other in a step.
struct StagedRows {
  uint4 levels[kWarpChains][2][kRows];
  float scales[kWarpChains][kRows];
};

__device__ __forceinline__ void add_chunk(const StagedRows& operands, int chain, uint32_t record, uint2 scales,
                                          float (&sums)[8]) {
  const int lane = lane_index();
  Chunk weights;
  levels::from_fields<2, 0>({swap_middle_bytes(record), 0}, 0, kQ2ZeroPacking.zero, weights);
  float wholes[8] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 x = operands.levels[chain][half][Quadpair::position(lane)];
    mma_m8n8k4(wholes, x.x, x.y, weights.pairs[4 * half], weights.pairs[4 * half + 1]);
    mma_m8n8k4(wholes, x.z, x.w, weights.pairs[4 * half + 2], weights.pairs[4 * half + 3]);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sums[i] = add_to_chain(sums[i], scale_of(scales, i % 2 + i / 4 * 2),
                           operands.scales[chain][Quadpair::sum_row(lane, i)], wholes[i]);
  }
}

// The block multiplies eight rows by its tile; `x` is the row at the lane's position. Thread t gets columns 2 * (t %
// 16) and the next, of row t / 16.
__device__ __forceinline__ float2 multiply_rows(const Copies& weights, const uint32_t* codes, const uint2* scales,
                                                const QuantizedChunk* x) {
  __shared__ StagedRows all_operands[kWarps];
  __shared__ float2 parts[kWarps][kRows * kTile / 2];
  const int lane = lane_index();
  const int warp = warp_uniform(warp_index());
  const int quadpair = Quadpair::index(lane);
  const int chunks = weights.matrix.chunks;
  StagedRows& operands = all_operands[warp];

  float sums[kWarpChains][8] = {};
#pragma unroll 1
  for (int first = warp; first < chunks; first += kChains) {
    const auto chunk_of = [&](int chain) { return min(first + kWarps * chain, chunks - 1); };
    const ChunkWords own = ChunkWords::load(x + chunk_of(quadpair));
    uint32_t records[kWarpChains];
    uint2 own_scales[kWarpChains];
#pragma unroll
    for (int chain = 0; chain < kWarpChains; ++chain) {
      records[chain] = __ldg(codes + chunk_of(chain) * kTile + lane);
      own_scales[chain] = __ldg(scales + weights.group_of(chunk_of(chain)) * (kTile / 4) + 2 * quadpair + lane / 2 % 2);
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      operands.levels[quadpair][half][Quadpair::position(lane)] = half_levels(own, half);
    operands.scales[quadpair][Quadpair::position(lane)] = own.scale;
    __syncwarp();
#pragma unroll
    for (int chain = 0; chain < kWarpChains; ++chain) {
      if (first + kWarps * chain < chunks) add_chunk(operands, chain, records[chain], own_scales[chain], sums[chain]);
    }
  }

  const auto fold = [](float a, float b, float c, float d) { return (a + c) + (b + d); };
  const auto own_fold = [&](int i) { return fold(sums[0][i], sums[1][i], sums[2][i], sums[3][i]); };
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const int place = Quadpair::sum_row(lane, i) * kTile + 8 * quadpair + Quadpair::sum_column(lane, i);
    parts[warp][place / 2] = {own_fold(i), own_fold(i + 1)};
  }
  __syncthreads();
  const int t = threadIdx.x;
  return {fold(parts[0][t].x, parts[1][t].x, parts[2][t].x, parts[3][t].x),
          fold(parts[0][t].y, parts[1][t].y, parts[2][t].y, parts[3][t].y)};
}

// A block is (tile, batch), and x[pair / pairs_per_row] is a pair's input. All threads call emit(pair, sums) with their
// results; the pair is -1 past the batch.
template <class Emit>
__device__ __forceinline__ void multiply_batch(const Copies& weights, const MoeScratch& scratch,
                                               Rows<const QuantizedChunk> x, int pairs_per_row, Emit emit) {
  enter_kernel();
  const ExpertBatch batch = scratch.batches.data()[blockIdx.y];
  if (!kVoltaCode || batch.count == 0) return;
  const Qpn8Matrix& matrix = weights.matrix;
  const uint32_t* codes = weights.codes(batch.slot) + matrix.record(0, blockIdx.x * kTile);
  const Half* scales = weights.scales(batch.slot) + matrix.scale(0, blockIdx.x * kTile);
  prefetch_part(scales, matrix.groups * kTile * sizeof(Half), warp_index(), kWarps);
  prefetch_part(codes, matrix.chunks * kTile * sizeof(uint32_t), warp_index(), kWarps);

  const int32_t* pairs = scratch.order.data() + batch.first;
#pragma unroll 1
  for (int first = 0; first < batch.count; first += kRows) {
    const int input = pairs[min(first + Quadpair::position(lane_index()), batch.count - 1)] / pairs_per_row;
    const float2 sums = multiply_rows(weights, codes, reinterpret_cast<const uint2*>(scales), x[input]);
    const int row = first + threadIdx.x / (kTile / 2);
    emit(row < batch.count ? pairs[row] : -1, sums);
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    gate_up_kernel(Copies weights, MoeScratch scratch, Qpn8Scratch buffers, int top_k) {
  __shared__ __align__(16) float channels[kThreads];
  multiply_batch(weights, scratch, buffers.inputs, top_k, [&](int pair, float2 sums) {
    channels[threadIdx.x] = gated_channel(sums.x, sums.y);
    __syncwarp();
    if (pair < 0 || threadIdx.x % kChunkWeights != 0) return;
    quantize_chunk(channels + threadIdx.x).store(buffers.intermediate[pair] + blockIdx.x);
  });
}

__global__ void __launch_bounds__(kThreads, 4) down_kernel(Copies weights, MoeScratch scratch, Qpn8Scratch buffers) {
  multiply_batch(weights, scratch, buffers.intermediate, 1, [&](int pair, float2 sums) {
    if (pair < 0) return;
    reinterpret_cast<float2*>(buffers.results[pair] + blockIdx.x * kTile)[threadIdx.x % (kTile / 2)] = sums;
  });
}

// A thread sums one output of one row, in router order.
__global__ void sum_kernel(MoeScratch scratch, Rows<const float> results, int top_k, bool holds_shared,
                           Rows<float> out) {
  enter_kernel();
  const int row = blockIdx.x;
  const int output = blockIdx.y * blockDim.x + threadIdx.x;
  if (output >= out.cols) return;
  float sum = 0;
#pragma unroll 4
  for (int pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
    sum = fmaf(scratch.route_weights.data()[pair], scratch.slots.data()[pair] < 0 ? 0.0F : results[pair][output], sum);
  }
  out[row][output] = sum + (holds_shared ? out[row][output] : 0.0F);
}

// No later kernel can read the copy too early: only Volta code reads it, and Volta has no PDL.
void repack(const Queue& queue, const ExpertPool& pool, Range slots, const MissWork* fetched) {
  for (const bool down : {false, true}) {
    const Matrix source = down ? pool.layout.dense_down(pool.base) : pool.layout.dense_gate_up(pool.base);
    const Copies target(pool, down);
    const dim3 grid(source.rows / kTile, ceil_div(target.matrix.chunks, kWarps), std::min(slots.count, 64));
    launch<repack_kernel>(queue, "q2_repack", {grid, kThreads}, target, source.codes,
                          source.format.row_group(source.cols), slots, fetched);
  }
}

}  // namespace

void admit_experts(const Queue& queue, const ExpertPool& pool, Range slots) {
  if (has_qpn8_copy(pool.layout)) repack(queue, pool, slots, nullptr);
}

void moe_qpn8(const Queue& queue, const Moe& op, const MoeScratch& ungrouped, Carver free) {
  const MoeShape& shape = op.shape;
  const Qpn8Scratch buffers = carve_qpn8(shape, op.x.rows, free);
  if (op.misses != nullptr) repack(queue, op.weights.pool, {0, 4}, op.misses->work);
  const MoeScratch scratch = group_pairs(queue, op, ungrouped, kBatchPairs);
  launch<quantize_kernel>(queue, "q2_quantize", {dim3(op.x.rows, ceil_div(buffers.inputs.cols, kThreads)), kThreads},
                          op.x, buffers.inputs);
  const auto tiles = [&](int outputs) { return LaunchShape{dim3(outputs / kTile, scratch.batches.size()), kThreads}; };
  launch<gate_up_kernel>(queue, "q2_qpn8_w13", tiles(2 * shape.width), Copies(op.weights.pool, false), scratch, buffers,
                         shape.top_k);
  launch<down_kernel>(queue, "q2_qpn8_w2", tiles(shape.hidden), Copies(op.weights.pool, true), scratch, buffers);
  launch<sum_kernel>(queue, "q2_sum", {dim3(op.x.rows, ceil_div(shape.hidden, kThreads)), kThreads}, scratch,
                     buffers.results, shape.top_k, shape.shared_width > 0, op.out);
}

}  // namespace volley::cuda
