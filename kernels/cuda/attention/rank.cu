// Sparse attention's top-k over the indexer's scores, for up to 16 rows in a short context. Every block is compared
// with every other, and the number of better blocks is its place in the list. That is quadratic, but it spreads over
// the whole GPU in one pass. select.cu takes the other cases.

#include <algorithm>
#include <cmath>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/gemv_shape.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVecSize = 4;  // a warp ranks this many blocks
constexpr int kBlockVecs = kThreads / kWarp;
constexpr int kTokenLanes = 8;
constexpr int kWarpTokens = kWarp / kTokenLanes;
constexpr int kPrefetchBytes = 64;

// Scores are never negative or NaN, so their bits order them; -1 is below all.
__device__ void stage_keys(const float* scores, int blocks, int4* keys) {
  constexpr int kLoads = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first * kVecSize < blocks; first += kLoads * kThreads) {
    int4 loaded[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      loaded[j] = reinterpret_cast<const int4*>(scores)[min(first + j * kThreads, (blocks - 1) / kVecSize)];
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int left = blocks - (first + j * kThreads) * kVecSize;
      const int4 vec = loaded[j];
      if (left > 0)
        keys[first + j * kThreads] = {vec.x, left > 1 ? vec.y : -1, left > 2 ? vec.z : -1, left > 3 ? vec.w : -1};
    }
  }
}

__device__ void rank_vec(const int4* keys, int vecs, int own_vec, int (&ranks)[kVecSize]) {
  const int4 held = keys[own_vec];
  const int own[kVecSize] = {held.x, held.y, held.z, held.w};
  uint32_t better[kVecSize] = {};
#pragma unroll 2
  for (int vec = lane_index(); vec < vecs; vec += kWarp) {
    const int4 others = keys[vec];
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const uint32_t bar = own[i] - (vec < own_vec ? 1 : 0);  // an earlier block wins a tie
      better[i] +=
          ((bar - others.x) >> 31) + ((bar - others.y) >> 31) + ((bar - others.z) >> 31) + ((bar - others.w) >> 31);
    }
  }
  uint32_t pairs[2] = {better[0] | better[1] << 16, better[2] | better[3] << 16};
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
#pragma unroll
    for (uint32_t& pair : pairs) pair += __shfl_xor_sync(kAllLanes, pair, offset);
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    ranks[i] = pairs[i / 2] >> i % 2 * 16 & 0xFFFF;
#pragma unroll
    for (int earlier = 0; earlier < i; ++earlier) ranks[i] += own[earlier] == own[i] ? 1 : 0;
  }
}

// kTokenLanes lanes prefetch a chosen token's keys and values into L2, while the next kernel starts.
__device__ void prefetch_token(const AttentionStep& step, int slot) {
  const AttentionCache& cache = step.op.cache;
  const int bytes = cache.keys.format.element_bytes();
  const int byte = lane_index() % kTokenLanes * kPrefetchBytes;
  if (byte >= bytes) return;
  int64_t offset = int64_t{step.cache_row(slot, 0)} * bytes + byte;
#pragma unroll 1
  for (int head = 0; head < step.op.shape.kv_heads; ++head, offset += kPageTokens * bytes) {
    prefetch_to_l2(cache.keys.elements + offset);
    prefetch_to_l2(cache.values.elements + offset);
  }
}

// Grid: (blocks, row).
__global__ void __launch_bounds__(kThreads) rank_row(const Link link, AttentionStep step, int first_row) {
  extern __shared__ int4 row_keys[];
  const Turn turn(link);
  const IndexerShape& indexer = step.op.shape.indexer;
  const int row = first_row + blockIdx.y;
  const BatchRow at = step.batch.rows[row];
  const int blocks = competing_blocks(indexer, at.position + 1);
  if (blocks > step.ranked_blocks || int(blockIdx.x) * kBlockVecs * kVecSize >= blocks) return leave_idle_block(turn);
  const int wanted = indexer.budget / indexer.ratio;
  const int vec = blockIdx.x * kBlockVecs + warp_index();
  const int first_token = lane_index() / kTokenLanes;
  const auto slot_of = [&](int block, int token) {
    return step.cache_slot(at.segment, min(block * indexer.ratio + token, at.position));
  };
  int first_slots[kVecSize];
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) first_slots[i] = slot_of(vec * kVecSize + i, first_token);
  int32_t* visible = step.scratch.visible[row];
  turn.await();

  stage_keys(step.scratch.scores[blockIdx.y], blocks, row_keys);
  __syncthreads();
  if (vec * kVecSize >= blocks) return;
  int ranks[kVecSize];
  rank_vec(row_keys, ceil_div(blocks, kVecSize), vec, ranks);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (ranks[i] >= wanted) continue;
#pragma unroll 1
    for (int token = first_token; token < indexer.ratio; token += kWarpTokens) {
      const int slot = token == first_token ? first_slots[i] : slot_of(vec * kVecSize + i, token);
      if (lane_index() % kTokenLanes == 0) visible[ranks[i] * indexer.ratio + token] = slot;
      prefetch_token(step, slot);
    }
  }
  if (vec != 0) return;
  for (int token = lane_index(); blocks * indexer.ratio + token <= at.position; token += kWarp) {
    visible[wanted * indexer.ratio + token] = slot_of(blocks, token);
  }
}

}  // namespace

int most_ranked_blocks(const Architecture& architecture, int rows) {
  // The comparisons that an SM makes in the time that select.cu takes for a row.
  constexpr int kComparisons = 1 << 17;
  if (rows > kFewRows) return 0;
  return static_cast<int>(std::sqrt(kComparisons * architecture.multiprocessors / rows));
}

void rank_blocks(const Queue& queue, const AttentionStep& step, Range rows) {
  const int vecs = ceil_div(std::min(step.scratch.scores.cols, step.ranked_blocks), kVecSize);
  const dim3 grid(ceil_div(vecs, kBlockVecs), rows.count);
  launch<rank_row>(queue, "attention_rank", {grid, kThreads, vecs * sizeof(int4)}, step, rows.first);
}

}  // namespace volley::cuda
