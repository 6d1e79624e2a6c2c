// Sparse attention's indexer scores: for each block of tokens, the sum over the indexer's heads of max(0, query . block
// key). The constant scale is left out, since it changes no choice. Up to 16 rows are scored one by one, and more on
// tensor cores.

#include <mma.h>

#include <algorithm>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/gemv_shape.h"

namespace volley::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;
constexpr int kBlocksPerMultiprocessor = 4;

// One row at a time: a group of lanes scores kGroupKeys block keys at once.
constexpr int kGroupLanes = 8;
constexpr int kGroupKeys = 2;
constexpr int kRoundKeys = kThreads / kGroupLanes * kGroupKeys;

__device__ float4 widen(uint2 halves) {
  const float2 low = __half22float2(as_half2(halves.x));
  const float2 high = __half22float2(as_half2(halves.y));
  return {low.x, low.y, high.x, high.y};
}

// A lane's share of its group's keys, which have up to kDim values.
template <int kDim>
struct KeyShare {
  static constexpr int kVecs = kDim / 4 / kGroupLanes;
  uint2 vecs[kGroupKeys][kVecs] = {};

  __device__ static int block(int round_first, int k) {
    return round_first + threadIdx.x / kGroupLanes * kGroupKeys + k;
  }
  __device__ static int vec(int j) { return threadIdx.x % kGroupLanes + j * kGroupLanes; }

  // Loads only the blocks in `wanted`, and keeps what it holds for the others. It bypasses L1, which may have cached a
  // line before the prepare kernel wrote all of it.
  __device__ void fetch(const AttentionStep& step, int segment, int round_first, Range wanted) {
#pragma unroll
    for (int k = 0; k < kGroupKeys; ++k) {
      if (!wanted.contains(block(round_first, k))) continue;
      const Half* key = step.block_key(segment, block(round_first, k));
#pragma unroll
      for (int j = 0; j < kVecs; ++j) {
        vecs[k][j] =
            4 * vec(j) < step.op.shape.indexer.dim ? __ldcg(reinterpret_cast<const uint2*>(key) + vec(j)) : uint2{};
      }
    }
  }

  __device__ void score(const float4* queries, const IndexerShape& indexer, float (&scores)[kGroupKeys]) const {
#pragma unroll 2
    for (int head = 0; head < indexer.heads; ++head) {
      float sums[kGroupKeys] = {};
#pragma unroll
      for (int j = 0; j < kVecs; ++j) {
        const float4 q = 4 * vec(j) < indexer.dim ? queries[head * (indexer.dim / 4) + vec(j)] : float4{};
#pragma unroll
        for (int k = 0; k < kGroupKeys; ++k) {
          const float4 key = widen(vecs[k][j]);
          sums[k] = fmaf(q.w, key.w, fmaf(q.z, key.z, fmaf(q.y, key.y, fmaf(q.x, key.x, sums[k]))));
        }
      }
#pragma unroll
      for (int k = 0; k < kGroupKeys; ++k) scores[k] += fmaxf(warp_sum<kGroupLanes>(sums[k]), 0.0F);
    }
  }
};

// Grid: (blocks, strided; row).
template <int kDim>
__global__ void __launch_bounds__(kThreads) score_row(const Link link, AttentionStep step, int first_row) {
  extern __shared__ float4 row_queries[];
  using Keys = KeyShare<kDim>;
  const Turn turn(link);
  const IndexerShape& indexer = step.op.shape.indexer;
  const int row = first_row + blockIdx.y;
  const BatchRow at = step.batch.rows[row];
  const int blocks = competing_blocks(indexer, at.position + 1);
  int first = blockIdx.x * kRoundKeys;
  if (first >= blocks) return leave_idle_block(turn);
  const int old_blocks = step.batch.segments[at.segment].first_position / indexer.ratio;
  Keys next;
  next.fetch(step, at.segment, first, {0, old_blocks});
  turn.await();

  next.fetch(step, at.segment, first, {old_blocks, blocks - old_blocks});
  const auto* queries = reinterpret_cast<const float4*>(step.scratch.index_queries[row]);
  for (int i = threadIdx.x; i < indexer.heads * indexer.dim / 4; i += kThreads) row_queries[i] = queries[i];
  __syncthreads();

  const int stride = gridDim.x * kRoundKeys;
  for (; first < blocks; first += stride) {
    const Keys keys = next;
    if (first + stride < blocks) next.fetch(step, at.segment, first + stride, {0, blocks});
    float scores[kGroupKeys] = {};
    keys.score(row_queries, indexer, scores);
#pragma unroll
    for (int k = 0; k < kGroupKeys; ++k) {
      const int block = Keys::block(first, k);
      if (threadIdx.x % kGroupLanes == k && block < blocks) step.scratch.scores[blockIdx.y][block] = scores[k];
    }
  }
}

// Many rows: tensor cores multiply kTile rows with kTile block keys. The queries enter as the sum of two FP16 parts,
// so that they keep about FP32's precision.
constexpr int kTile = 16;

// The shared memory of a thread block: for each head a tile of high and one of low parts, then each warp's keys.
struct TileLayout {
  int heads;
  int depth;  // the indexer's width in whole tiles

  constexpr explicit TileLayout(const IndexerShape& indexer)
      : heads(indexer.heads), depth(round_up(indexer.dim, kTile)) {}
  // The extra 16 bytes avoid bank conflicts.
  constexpr int pitch() const { return depth + 8; }
  constexpr int queries(int head, int part) const { return (2 * head + part) * kTile * pitch(); }
  constexpr int keys(int warp) const { return (2 * heads + warp) * kTile * pitch(); }
  constexpr size_t bytes() const { return keys(kWarps) * sizeof(__half); }
};
using WarpScores = float[kWarps][kTile * kTile];

__device__ void stage_queries(const AttentionStep& step, Range rows, const TileLayout& layout, __half* tiles) {
  const int dim = step.op.shape.indexer.dim;
  const int row = threadIdx.x / (kThreads / kTile);
  for (int head = 0; head < layout.heads; ++head) {
    const float* source = step.scratch.index_queries[rows.first + row] + head * dim;
#pragma unroll 4
    for (int i = threadIdx.x % (kThreads / kTile) * 4; i < layout.depth; i += kThreads / kTile * 4) {
      const float4 q = row < rows.count && i < dim ? *reinterpret_cast<const float4*>(source + i) : float4{};
      const uint2 high = {pack_operands(q.x, q.y), pack_operands(q.z, q.w)};
      const float4 rounded = widen(high);
      __half* target = tiles + row * layout.pitch() + i;
      *reinterpret_cast<uint2*>(target + layout.queries(head, 0)) = high;
      *reinterpret_cast<uint2*>(target + layout.queries(head, 1)) = {pack_operands(q.x - rounded.x, q.y - rounded.y),
                                                                     pack_operands(q.z - rounded.z, q.w - rounded.w)};
    }
  }
}

// Two lanes copy each key.
__device__ void stage_key(const Half* key, int dim, const TileLayout& layout, __half* tile) {
  constexpr int kLoads = 8;
  for (int first = lane_index() % 2 * 8; first < layout.depth; first += kLoads * kTile) {
    uint4 chunks[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int i = first + j * kTile;
      chunks[j] = i < dim ? *reinterpret_cast<const uint4*>(key + i) : uint4{};
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int i = first + j * kTile;
      if (i < layout.depth) *reinterpret_cast<uint4*>(tile + lane_index() / 2 * layout.pitch() + i) = chunks[j];
    }
  }
}

// Leaves [row, block] in `scores`.
__device__ void multiply_tile(const TileLayout& layout, const __half* tiles, float* scores) {
  using Sums = wmma::fragment<wmma::accumulator, kTile, kTile, kTile, float>;
  Sums total;
  wmma::fill_fragment(total, 0.0F);
  for (int head = 0; head < layout.heads; ++head) {
    Sums parts[2];
    wmma::fill_fragment(parts[0], 0.0F);
    wmma::fill_fragment(parts[1], 0.0F);
#pragma unroll 2
    for (int i = 0; i < layout.depth; i += kTile) {
      wmma::fragment<wmma::matrix_b, kTile, kTile, kTile, __half, wmma::col_major> keys;
      wmma::load_matrix_sync(keys, tiles + layout.keys(warp_index()) + i, layout.pitch());
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        wmma::fragment<wmma::matrix_a, kTile, kTile, kTile, __half, wmma::row_major> queries;
        wmma::load_matrix_sync(queries, tiles + layout.queries(head, part) + i, layout.pitch());
        wmma::mma_sync(parts[part], queries, keys, parts[part]);
      }
    }
#pragma unroll
    for (int i = 0; i < Sums::num_elements; ++i) total.x[i] += fmaxf(parts[0].x[i] + parts[1].x[i], 0.0F);
  }
  wmma::store_matrix_sync(scores, total, kTile, wmma::mem_row_major);
}

// Grid: (blocks, strided; kTile rows).
__global__ void __launch_bounds__(kThreads) score_tiles(AttentionStep step, Range rows) {
  extern __shared__ __align__(32) __half tiles[];
  __shared__ __align__(32) WarpScores warp_scores;
  enter_kernel();
  const IndexerShape& indexer = step.op.shape.indexer;
  const TileLayout layout(indexer);
  const int tile_row = rows.first + blockIdx.y * kTile;
  const int tile_end = min(tile_row + kTile, rows.end());
  stage_queries(step, {tile_row, tile_end - tile_row}, layout, tiles);
  __syncthreads();

  float* scores = warp_scores[warp_index()];
  // Each segment among the rows has keys of its own.
  for (int row = tile_row, end = 0; row < tile_end; row = end) {
    const BatchRow at = step.batch.rows[row];
    const Segment segment = step.batch.segments[at.segment];
    end = min(tile_end, segment.first_row + segment.rows);
    const int blocks = competing_blocks(indexer, at.position + end - row);
    for (int first = (blockIdx.x * kWarps + warp_index()) * kTile; first < blocks;
         first += gridDim.x * kWarps * kTile) {
      const Half* key = step.block_key(at.segment, min(first + lane_index() / 2, blocks - 1));
      stage_key(key, indexer.dim, layout, tiles + layout.keys(warp_index()));
      __syncwarp();
      multiply_tile(layout, tiles, scores);
      __syncwarp();
      const int column = lane_index() % kTile;
      for (int r = row + lane_index() / kTile; r < end && first + column < blocks; r += kWarp / kTile) {
        step.scratch.scores[r - rows.first][first + column] = scores[(r - tile_row) * kTile + column];
      }
    }
  }
}

// Enough thread blocks for `rounds` of keys, or else to fill the GPU.
dim3 strided_grid(const Queue& queue, int rounds, int row_blocks) {
  const int filling = ceil_div(kBlocksPerMultiprocessor * queue.architecture.multiprocessors, row_blocks);
  return dim3(std::min(rounds, filling), row_blocks);
}

}  // namespace

void score_blocks(const Queue& queue, const AttentionStep& step, Range rows) {
  const IndexerShape& indexer = step.op.shape.indexer;
  const int blocks = step.scratch.scores.cols;
  const size_t tile_bytes = TileLayout(indexer).bytes();
  if (rows.count > kFewRows && tile_bytes + sizeof(WarpScores) <= queue.architecture.shared_bytes) {
    const dim3 grid = strided_grid(queue, ceil_div(blocks, kWarps * kTile), ceil_div(rows.count, kTile));
    return launch<score_tiles>(queue, "attention_score_tiles", {grid, kThreads, tile_bytes}, step, rows);
  }
  const LaunchShape shape{strided_grid(queue, ceil_div(blocks, kRoundKeys), rows.count), kThreads,
                          indexer.heads * indexer.dim * sizeof(float)};
  if (indexer.dim <= 128) return launch<score_row<128>>(queue, "attention_score", shape, step, rows.first);
  launch<score_row<AttentionShape::kMaxHeadDim>>(queue, "attention_score", shape, step, rows.first);
}

}  // namespace volley::cuda
