// Softmax attention on tensor cores. Every row may see other tokens, so the rows of a product are the heads that share
// a KV head. Fragments pass through shared memory, which makes the code independent of each architecture's layouts.
#include <mma.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_chunk.cuh"
#include "kernels/cuda/launch.cuh"

namespace volley::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kSide = 16;  // of a tensor-core product
constexpr int kChunk = 8;  // halves in a 16-byte load
constexpr int kWarpTokens = kTileTokens / kWarps;
constexpr int kHeadLanes = kThreads / kTileHeads;
static_assert(kTileHeads == kSide && kHeadLanes == kSide && kTileTokens == 4 * kHeadLanes);

using Sums = wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float>;
using Left = wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, __half, wmma::row_major>;
template <class Layout>
using Right = wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, __half, Layout>;

// One head's scores for a tile, which the softmax replaces in place so that two blocks fit Volta's shared memory.
union ScoreRow {
  float scores[kTileTokens + 4];
  struct {
    __half weights[kTileTokens];
    float rescale[kSide];  // the factor for the sums so far, repeated to make a matrix
  } softmax;
};

// Rows are padded by 16 bytes, which spreads them over the banks.
template <int kDim>
struct alignas(32) Shared {
  static constexpr int kPitch = kDim + kChunk;
  __half queries[kTileHeads][kPitch];
  union {
    __half tokens[kTileTokens][kPitch];  // keys and values in turn
    float outputs[kTileHeads][kDim + 4];
  };
  ScoreRow rows[kTileHeads];
};

// The tokens of each split but the last, in whole tiles.
constexpr int split_tokens(int tokens, int splits) { return round_up(ceil_div(tokens, splits), kTileTokens); }

// What a thread block attends with, and to.
struct Assignment {
  int row;
  int segment;
  bool selected;  // the tokens are those of scratch.visible
  int kv_head;
  Range heads;
  int first_token;
  int end_token;

  __device__ Assignment(const AttentionStep& step, int splits) : row(blockIdx.x / splits) {
    const AttentionShape& shape = step.op.shape;
    const BatchRow at = step.batch.rows[row];
    segment = at.segment;
    selected = competing_blocks(shape.indexer, at.position + 1) > 0;
    const int group = shape.heads / shape.kv_heads;
    const int group_tiles = ceil_div(group, kTileHeads);
    const int skipped = blockIdx.y % group_tiles * kTileHeads;
    kv_head = blockIdx.y / group_tiles;
    heads = {kv_head * group + skipped, min(group - skipped, kTileHeads)};
    const int tokens = visible_tokens(shape.indexer, at.position + 1);
    first_token = blockIdx.x % splits * split_tokens(tokens, splits);
    end_token = min(tokens, first_token + split_tokens(tokens, splits));
  }

  // The cache slot of token lane % kWarpTokens among this warp's of a tile; negative past the end.
  __device__ int locate(const AttentionStep& step, int tile_first) const {
    const int token = tile_first + warp_index() * kWarpTokens + lane_index() % kWarpTokens;
    if (token >= end_token) return -1;
    return selected ? step.scratch.visible[row][token] : step.cache_slot(segment, token);
  }
};

// A thread's share of the keys or values of a tile, in flight while the block computes. What is absent reads as zero.
template <int kDim, KvEncoding kEncoding>
struct Staged {
  static constexpr int kTokenLanes = kDim / kChunk;
  static constexpr int kLoads = kWarpTokens * kTokenLanes / kWarp;
  KvChunk<kEncoding> chunks[kLoads];

  __device__ static int token(int j) { return (lane_index() + j * kWarp) / kTokenLanes; }
  __device__ static int column() { return lane_index() % kTokenLanes * kChunk; }

  __device__ void fetch(const KvVectors& cache, int lane_cache_row) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int cache_row = __shfl_sync(kAllLanes, lane_cache_row, token(j));
      chunks[j] = {};
      if (cache_row >= 0 && column() < cache.format.dim) chunks[j].load(cache, cache_row, column());
    }
  }

  __device__ void store(Shared<kDim>& shared) const {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      *reinterpret_cast<uint4*>(&shared.tokens[warp_index() * kWarpTokens + token(j)][column()]) = chunks[j].halves();
    }
  }
};

template <int kDim>
__device__ void stage_queries(const AttentionStep& step, const Assignment& work, Shared<kDim>& shared) {
  const int head_dim = step.op.shape.head_dim;
  const int head = threadIdx.x / kHeadLanes;
  const Half* query = step.scratch.queries[work.row] + (work.heads.first + head) * head_dim;
#pragma unroll
  for (int first = 0; first < kDim; first += kHeadLanes * kChunk) {
    const int i = first + threadIdx.x % kHeadLanes * kChunk;
    const uint4 chunk = head < work.heads.count && i < head_dim ? *reinterpret_cast<const uint4*>(query + i) : uint4{};
    if (i < kDim) *reinterpret_cast<uint4*>(&shared.queries[head][i]) = chunk;
  }
}

template <int kDim>
__device__ void score_tile(Shared<kDim>& shared) {
  const int first = warp_index() * kSide;
  if (first >= kTileTokens) return;
  Sums scores;
  wmma::fill_fragment(scores, 0.0F);
#pragma unroll 4
  for (int i = 0; i < kDim; i += kSide) {
    Left queries;
    Right<wmma::col_major> keys;
    wmma::load_matrix_sync(queries, &shared.queries[0][i], shared.kPitch);
    wmma::load_matrix_sync(keys, &shared.tokens[first][i], shared.kPitch);
    wmma::mma_sync(scores, queries, keys, scores);
  }
  wmma::store_matrix_sync(shared.rows[0].scores + first, scores, sizeof(ScoreRow) / sizeof(float), wmma::mem_row_major);
}

// The running softmax of head threadIdx.x / kHeadLanes, in base 2. `sum` covers this thread's tokens only.
struct Softmax {
  float max = -INFINITY;
  float sum = 0;

  __device__ void advance(ScoreRow& row, int tokens, float scale) {
    const int lane = threadIdx.x % kHeadLanes;
    const float4 raw = reinterpret_cast<const float4*>(row.scores)[lane];
    const auto logit = [&](int i, float score) { return 4 * lane + i < tokens ? score * scale : -INFINITY; };
    const float4 x = {logit(0, raw.x), logit(1, raw.y), logit(2, raw.z), logit(3, raw.w)};
    const float new_max = fmaxf(max, warp_max<kHeadLanes>(fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w))));
    const float rescale = exp2f(max - new_max);
    const __half2 low = __floats2half2_rn(exp2f(x.x - new_max), exp2f(x.y - new_max));
    const __half2 high = __floats2half2_rn(exp2f(x.z - new_max), exp2f(x.w - new_max));
    // Summing the weights as rounded keeps the result a true average of the values.
    sum = sum * rescale + (__low2float(low) + __high2float(low)) + (__low2float(high) + __high2float(high));
    max = new_max;
    __syncwarp();
    reinterpret_cast<uint2*>(row.softmax.weights)[lane] = {as_bits(low), as_bits(high)};
    row.softmax.rescale[lane] = rescale;
  }
};

// A warp's columns of the weighted sums of values.
template <int kDim>
struct WeightedSums {
  static constexpr int kFragments = ceil_div(kDim, kSide* kWarps);
  Sums sums[kFragments];

  __device__ static int column(int j) { return (warp_index() * kFragments + j) * kSide; }

  __device__ WeightedSums() {
#pragma unroll
    for (Sums& fragment : sums) wmma::fill_fragment(fragment, 0.0F);
  }

  __device__ void add_tile(const Shared<kDim>& shared) {
    Sums rescale;
    wmma::load_matrix_sync(rescale, shared.rows[0].softmax.rescale, sizeof(ScoreRow) / sizeof(float),
                           wmma::mem_row_major);
#pragma unroll
    for (Sums& fragment : sums) {
#pragma unroll
      for (int i = 0; i < Sums::num_elements; ++i) fragment.x[i] *= rescale.x[i];
    }
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kSide) {
      Left weights;
      wmma::load_matrix_sync(weights, shared.rows[0].softmax.weights + token, sizeof(ScoreRow) / sizeof(__half));
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        Right<wmma::row_major> values;
        wmma::load_matrix_sync(values, &shared.tokens[token][column(j)], shared.kPitch);
        wmma::mma_sync(sums[j], weights, values, sums[j]);
      }
    }
  }

  __device__ void store(Shared<kDim>& shared) const {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      wmma::store_matrix_sync(&shared.outputs[0][column(j)], sums[j], kDim + 4, wmma::mem_row_major);
    }
  }
};

// Writes the result if the block has seen all of the row's tokens, and otherwise its part.
template <int kDim>
__device__ void write_heads(const AttentionStep& step, const Assignment& work, const Shared<kDim>& shared,
                            SoftmaxPart part, bool whole) {
  const Attention& op = step.op;
  const int lane = threadIdx.x % kHeadLanes;
  const int tile_head = threadIdx.x / kHeadLanes;
  if (tile_head >= work.heads.count) return;
  const int head = work.heads.first + tile_head;
  const int dim = op.shape.head_dim;
  const bool gated = whole && op.shape.gated;
  float logits[kDim / kHeadLanes];
#pragma unroll
  for (int j = 0; j < kDim / kHeadLanes; ++j) {
    const int i = lane + j * kHeadLanes;
    logits[j] = gated && i < dim ? gate_logits(op, work.row, head)[i] : 0.0F;
  }
  float* target = (whole ? op.out[work.row] : step.scratch.partial_sums[blockIdx.x]) + head * dim;
  const float scale = whole ? __fdividef(1.0F, part.sum) : 1.0F;
#pragma unroll
  for (int j = 0; j < kDim / kHeadLanes; ++j) {
    const int i = lane + j * kHeadLanes;
    if (i < dim) target[i] = shared.outputs[tile_head][i] * scale * (gated ? sigmoid(logits[j]) : 1.0F);
  }
  if (!whole && lane == 0) step.scratch.parts[blockIdx.x][head] = part;
}

// For heads of up to kDim values. Grid: (row * splits + split, head tile).
template <int kDim, KvEncoding kEncoding>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) attend_tiles(AttentionStep step, int splits) {
  __shared__ Shared<kDim> shared;
  release_next_kernel();
  const Assignment work(step, splits);
  const AttentionCache& cache = step.op.cache;
  const int dim = step.op.shape.head_dim;
  const float scale = std::numbers::log2e_v<float> * rsqrtf(dim);
  const auto cache_row_of = [&](int slot) { return slot < 0 ? -1 : step.cache_row(slot, work.kv_head); };
  await_earlier_kernels();
  if (work.first_token >= work.end_token) return;

  int cache_row = cache_row_of(work.locate(step, work.first_token));
  Staged<kDim, kEncoding> staged;
  staged.fetch(cache.keys, cache_row);
  // A decode has one tile, whose values should not wait for its keys.
  if (const int line_start = lane_index() / kWarpTokens * 128;
      cache_row >= 0 && line_start < cache.values.format.element_bytes()) {
    prefetch_to_l2(cache.values.elements_of(cache_row) + line_start);
  }
  stage_queries(step, work, shared);

  Softmax softmax;
  WeightedSums<kDim> sums;
  for (int first = work.first_token; first < work.end_token; first += kTileTokens) {
    const int next_slot = work.locate(step, first + kTileTokens);
    staged.store(shared);
    staged.fetch(cache.values, cache_row);
    __syncthreads();
    score_tile(shared);
    __syncthreads();
    staged.store(shared);
    cache_row = cache_row_of(next_slot);
    staged.fetch(cache.keys, cache_row);
    softmax.advance(shared.rows[threadIdx.x / kHeadLanes], work.end_token - first, scale);
    __syncthreads();
    sums.add_tile(shared);
    __syncthreads();
  }
  sums.store(shared);
  __syncthreads();
  write_heads(step, work, shared, {softmax.max, warp_sum<kHeadLanes>(softmax.sum)}, splits == 1);
}

// Each warp adds every kWarps-th split of kWarp columns. Grid: (columns, head, row).
__global__ void __launch_bounds__(kThreads) combine_splits(AttentionStep step, int splits) {
  static_assert(kMaxAttentionSplits == 2 * kWarp);
  constexpr int kWarpSplits = kMaxAttentionSplits / kWarps;
  __shared__ float warp_sums[kWarps][kWarp];
  release_next_kernel();
  const Attention& op = step.op;
  const int row = blockIdx.z;
  const int head = blockIdx.y;
  const int i = blockIdx.x * kWarp + lane_index();
  const bool exists = i < op.shape.head_dim;
  const int column = head * op.shape.head_dim + i;
  const int tokens = visible_tokens(op.shape.indexer, step.batch.rows[row].position + 1);
  const int used = ceil_div(tokens, split_tokens(tokens, splits));
  await_earlier_kernels();

  const auto part = [&](int split) {
    return split < used ? step.scratch.parts[row * splits + split][head] : SoftmaxPart{-INFINITY, 0};
  };
  const SoftmaxPart low = part(lane_index());
  const SoftmaxPart high = part(lane_index() + kWarp);
  const float logit = exists && op.shape.gated ? gate_logits(op, row, head)[i] : 0.0F;
  float partial[kWarpSplits];
#pragma unroll
  for (int j = 0; j < kWarpSplits; ++j) {
    const int split = warp_index() + j * kWarps;
    partial[j] = exists && split < used ? step.scratch.partial_sums[row * splits + split][column] : 0.0F;
  }

  const float highest = warp_max(fmaxf(low.max, high.max));
  const float low_weight = exp2f(low.max - highest);
  const float high_weight = exp2f(high.max - highest);
  const float total = warp_sum(low_weight * low.sum + high_weight * high.sum);
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kWarpSplits; ++j) {
    const float weights = j * kWarps < kWarp ? low_weight : high_weight;
    sum += partial[j] * __shfl_sync(kAllLanes, weights, warp_index() + j * kWarps % kWarp);
  }
  warp_sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() != 0 || !exists) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp][lane_index()];
  op.out[row][column] = __fdividef(sum, total) * (op.shape.gated ? sigmoid(logit) : 1.0F);
}

// As many as fill the GPU.
int choose_splits(const Queue& queue, const AttentionStep& step) {
  const int filling = kBlocksPerMultiprocessor * queue.architecture.multiprocessors / head_tiles(step.op.shape);
  return std::max(std::min(filling, step.scratch.parts.rows) / step.batch.size(), 1);
}

template <KvEncoding kEncoding>
void launch_tiles(const Queue& queue, std::string_view name, const AttentionStep& step, int splits) {
  const AttentionShape& shape = step.op.shape;
  const LaunchShape tiles{dim3(step.batch.size() * splits, head_tiles(shape)), kThreads};
  if (shape.head_dim <= 128) return launch<attend_tiles<128, kEncoding>>(queue, name, tiles, step, splits);
  launch<attend_tiles<AttentionShape::kMaxHeadDim, kEncoding>>(queue, name, tiles, step, splits);
}

void attend_to_visible(const Queue& queue, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const int splits = choose_splits(queue, step);
  if (step.op.cache.keys.format.quantized()) {
    launch_tiles<KvEncoding::kInt8>(queue, "attention_int8", step, splits);
  } else {
    launch_tiles<KvEncoding::kF16>(queue, "attention", step, splits);
  }
  if (splits == 1) return;
  const dim3 grid(ceil_div(shape.head_dim, kWarp), shape.heads, step.batch.size());
  launch<combine_splits>(queue, "attention_combine", {grid, kThreads}, step, splits);
}

}  // namespace

void attend(const Queue& queue, const Batch& batch, const Attention& op, Carver scratch) {
  if (batch.size() == 0) return;
  AttentionStep step{batch, op, carve_attention_scratch(op.shape, batch.size(), batch.max_length, scratch)};
  step.shares_tiles = sharing_tiles_pays(queue.architecture, step);
  prepare_attention(queue, step);
  if (const Rows<float>& scores = step.scratch.scores; !scores.empty()) {
    for (int first = 0; first < batch.size(); first += scores.rows) {
      const Range rows{first, std::min(scores.rows, batch.size() - first)};
      score_blocks(queue, step, rows);
      select_tokens(queue, step, rows);
    }
  }
  if (step.shares_tiles) return attend_sharing_tiles(queue, step);
  attend_to_visible(queue, step);
}

}  // namespace volley::cuda
