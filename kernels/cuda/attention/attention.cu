// The attention operator, and its paged attention kernel for decode and for sparse rows. Each row gathers its own
// tokens, so the rows of an MMA are the query heads that share a KV head. With few rows the tokens are split over
// thread blocks and a second kernel combines the splits, as in Flash-Decoding; a block then has one tile, so its time
// is the latency of one thread's instructions. shared_tiles.cu takes over where many rows see much the same tokens.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/kv_chunk.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda {
namespace {

constexpr int kWarps = kTileHeads;
constexpr int kThreads = kWarps * kWarp;
constexpr int kChunk = 8;  // halves in a 16-byte load
constexpr int kWarpTokens = kTileTokens / kWarps;
constexpr int kTokenSquares = kTileTokens / kSquare;
constexpr int kScoreParts = kWarps / kTokenSquares;
static_assert(kTileHeads == kSquare && kTileTokens == 2 * kWarp);

template <int kDim>
struct alignas(16) Shared {
  static constexpr int kPitch = kDim + kSkew;
  Half queries[kTileHeads][kPitch];
  Half tokens[kTileTokens][kPitch];                            // keys and values in turn
  float scores[kScoreParts][kTileHeads][kTileTokens + kSkew];  // over a part of the columns each
  Half weights[kTileHeads][kTileTokens + kSkew];
  float rescale[kTileHeads];  // the factor for the sums so far
  float totals[kTileHeads];
};
static_assert(sizeof(Shared<AttentionShape::kMaxHeadDim>) <= kT4.shared_bytes);

// The tokens of each split but the last, in whole tiles.
constexpr int split_tokens(int tokens, int splits) { return round_up(ceil_div(tokens, splits), kTileTokens); }

// The row, heads and range of tokens of one thread block.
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

  // The cache slot of token lane % kWarpTokens among this warp's of a tile. Past the end the last token repeats.
  __device__ int locate(const AttentionStep& step, int tile_first) const {
    const int token = min(tile_first + warp_index() * kWarpTokens + lane_index() % kWarpTokens, end_token - 1);
    return selected ? step.scratch.visible[row][token] : step.cache_slot(segment, token);
  }
};

// A thread's share of the keys or values of a tile. Columns past the head's width repeat others, and are multiplied by
// zeros in the queries or feed unused sums.
template <int kDim, KvEncoding kEncoding>
struct Staged {
  static constexpr int kTokenLanes = kDim / kChunk;
  static constexpr int kLoads = kWarpTokens * kTokenLanes / kWarp;
  KvChunk<kEncoding> chunks[kLoads];

  __device__ static int token(int j) { return lane_index() / kTokenLanes + j * kWarp / kTokenLanes; }
  __device__ static int column() { return lane_index() % kTokenLanes * kChunk; }

  __device__ void fetch(const KvVectors& cache, int lane_cache_row) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      chunks[j].load(cache, __shfl_sync(kAllLanes, lane_cache_row, token(j)), min(column(), cache.format.dim - kChunk));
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
__device__ void score_tile(Shared<kDim>& shared) {
  const int first = warp_index() % kTokenSquares * kSquare;
  const int part = warp_index() / kTokenSquares;
  SquareSums sums;
#pragma unroll
  for (int step = 0; step < kDim / kScoreParts; step += kSquare) {
    const int k = part * (kDim / kScoreParts) + step;
    sums.add(LeftSquare::load(&shared.queries[0][k], shared.kPitch),
             RightSquare<Stored::kColumnByK>(&shared.tokens[first][k], shared.kPitch));
  }
#pragma unroll
  for (int i = 0; i < SquareSums::kValues; i += 2) {
    float* target = &shared.scores[part][SquareSums::row(i)][first + SquareSums::column(i)];
    *reinterpret_cast<float2*>(target) = {sums.values[i], sums.values[i + 1]};
  }
}

// The online softmax of the warp's head, in base 2. `sum` covers this lane's tokens only.
struct Softmax {
  float max = -INFINITY;
  float sum = 0;

  template <int kDim>
  __device__ void advance(Shared<kDim>& shared, int tokens, float scale) {
    const int head = warp_index();
    const int token = 2 * lane_index();
    float2 x = {};
#pragma unroll
    for (const auto& part : shared.scores) {
      const float2 share = *reinterpret_cast<const float2*>(&part[head][token]);
      x = {x.x + share.x, x.y + share.y};
    }
    x = {token < tokens ? x.x * scale : -INFINITY, token + 1 < tokens ? x.y * scale : -INFINITY};
    const float new_max = fmaxf(max, warp_max(fmaxf(x.x, x.y)));
    const float rescale = power_of_two(max - new_max);
    const __half2 weights = __floats2half2_rn(power_of_two(x.x - new_max), power_of_two(x.y - new_max));
    // Summing the weights as rounded keeps the result a true average of the values.
    sum = sum * rescale + (__low2float(weights) + __high2float(weights));
    max = new_max;
    *reinterpret_cast<uint32_t*>(&shared.weights[head][token]) = as_bits(weights);
    if (token == 0) shared.rescale[head] = rescale;
  }
};

// A warp sums one square of columns.
template <int kDim>
__device__ void add_values(const Shared<kDim>& shared, SquareSums& sums) {
  if (warp_index() * kSquare >= kDim) return;
#pragma unroll
  for (int i = 0; i < SquareSums::kValues; ++i) sums.values[i] *= shared.rescale[SquareSums::row(i)];
#pragma unroll
  for (int token = 0; token < kTileTokens; token += kSquare) {
    sums.add(LeftSquare::load(&shared.weights[0][token], kTileTokens + kSkew),
             RightSquare<Stored::kKByColumn>(&shared.tokens[token][warp_index() * kSquare], shared.kPitch));
  }
}

// Calls visit(i, head, column) for each pair of values i, i + 1 of the warp's sums that exists.
template <class Visit>
__device__ void for_each_pair(const AttentionShape& shape, const Assignment& work, Visit visit) {
#pragma unroll
  for (int i = 0; i < SquareSums::kValues; i += 2) {
    const int column = warp_index() * kSquare + SquareSums::column(i);
    if (SquareSums::row(i) < work.heads.count && column < shape.head_dim)
      visit(i, work.heads.first + SquareSums::row(i), column);
  }
}

__device__ void write_part(const AttentionStep& step, const Assignment& work, const SquareSums& sums,
                           SoftmaxPart part) {
  float* target = step.scratch.partial_sums[blockIdx.x];
  for_each_pair(step.op.shape, work, [&](int i, int head, int column) {
    *reinterpret_cast<float2*>(target + head * step.op.shape.head_dim + column) = {sums.values[i], sums.values[i + 1]};
  });
  if (warp_index() < work.heads.count && lane_index() == 0)
    step.scratch.parts[blockIdx.x][work.heads.first + warp_index()] = part;
}

__device__ void write_result(const Attention& op, const Assignment& work, SquareSums sums, const float* totals) {
  if (op.shape.gated) {
    for_each_pair(op.shape, work, [&](int i, int head, int column) {
      sums.values[i] *= sigmoid(gate_logits(op, work.row, head)[column]);
      sums.values[i + 1] *= sigmoid(gate_logits(op, work.row, head)[column + 1]);
    });
  }
  for_each_pair(op.shape, work, [&](int i, int head, int column) {
    float* target = op.out[work.row] + head * op.shape.head_dim + column;
    target[0] = __fdividef(sums.values[i], totals[SquareSums::row(i)]);
    target[1] = __fdividef(sums.values[i + 1], totals[SquareSums::row(i)]);
  });
}

// For heads of up to kDim values. Grid: (row * splits + split, head tile).
template <int kDim, KvEncoding kEncoding>
__global__ void __launch_bounds__(kThreads, kEncoding == KvEncoding::kF16 ? kBlocksSideBySide : 1)
    attend_tiles(const Link link, AttentionStep step, int splits) {
  extern __shared__ uint4 tile_memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(tile_memory);
  const Turn turn(link);
  const Assignment work(step, splits);
  const AttentionCache& cache = step.op.cache;
  const int dim = step.op.shape.head_dim;
  const float scale = std::numbers::log2e_v<float> * rsqrtf(dim);
  const int column = lane_index() * kChunk;
  const Half* query = step.scratch.queries[work.row] + (work.heads.first + warp_index()) * dim + column;
  if (work.first_token >= work.end_token) return leave_idle_block(turn);
  turn.await();

  int slot = work.locate(step, work.first_token);
  const uint4 chunk =
      warp_index() < work.heads.count && column < dim ? *reinterpret_cast<const uint4*>(query) : uint4{};
  if (column < kDim) *reinterpret_cast<uint4*>(&shared.queries[warp_index()][column]) = chunk;

  Softmax softmax;
  SquareSums sums;
#pragma unroll 1
  for (int first = work.first_token;; first += kTileTokens) {
    const bool last = first + kTileTokens >= work.end_token;
    Staged<kDim, kEncoding> keys;
    Staged<kDim, kEncoding> values;
    keys.fetch(cache.keys, step.cache_row(slot, work.kv_head));
    values.fetch(cache.values, step.cache_row(slot, work.kv_head));
    if (!last) slot = work.locate(step, first + kTileTokens);
    keys.store(shared);
    __syncthreads();
    score_tile(shared);
    __syncthreads();
    values.store(shared);
    softmax.advance(shared, work.end_token - first, scale);
    __syncthreads();
    add_values(shared, sums);
    if (last) break;
    __syncthreads();
  }
  const float total = warp_sum(softmax.sum);
  if (splits > 1) return write_part(step, work, sums, {softmax.max, total});
  if (lane_index() == 0) shared.totals[warp_index()] = total;
  __syncthreads();
  write_result(step.op, work, sums, shared.totals);
}

constexpr int kCombineWarps = 8;

// Each warp adds every kCombineWarps-th split of kWarp columns. Grid: (columns, head, row).
__global__ void __launch_bounds__(kCombineWarps* kWarp)
    combine_splits(const Link link, AttentionStep step, int splits) {
  static_assert(kMaxAttentionSplits == 2 * kWarp);
  constexpr int kWarpSplits = kMaxAttentionSplits / kCombineWarps;
  __shared__ float warp_sums[kCombineWarps][kWarp];
  const Turn turn(link);
  const Attention& op = step.op;
  const int row = blockIdx.z;
  const int head = blockIdx.y;
  const int i = blockIdx.x * kWarp + lane_index();
  const int within = min(i, op.shape.head_dim - 1);
  const int tokens = visible_tokens(op.shape.indexer, step.batch.rows[row].position + 1);
  const int used = ceil_div(tokens, split_tokens(tokens, splits));
  // Splits past the last repeat it, with no weight.
  const auto part_row = [&](int split) { return row * splits + min(split, used - 1); };
  const SoftmaxPart* parts[2];
#pragma unroll
  for (int j = 0; j < 2; ++j) parts[j] = step.scratch.parts[part_row(lane_index() + j * kWarp)] + head;
  const float* sources[kWarpSplits];
#pragma unroll
  for (int j = 0; j < kWarpSplits; ++j) {
    sources[j] =
        step.scratch.partial_sums[part_row(warp_index() + j * kCombineWarps)] + head * op.shape.head_dim + within;
  }
  const float* gate = gate_logits(op, row, head) + within;
  float* target = op.out[row] + head * op.shape.head_dim + i;
  // The condition is always true. It forces the compiler to compute the addresses before the wait.
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  uintptr_t addresses = bits(parts[0]) | bits(parts[1]) | bits(gate) | bits(target);
#pragma unroll
  for (const float* source : sources) addresses |= bits(source);
  if (!kOverlappingCode || addresses != ~uintptr_t{0}) turn.await();

  const SoftmaxPart low = *parts[0];
  const SoftmaxPart high = *parts[1];
  const float logit = op.shape.gated ? *gate : INFINITY;
  float partial[kWarpSplits];
#pragma unroll
  for (int j = 0; j < kWarpSplits; ++j) partial[j] = *sources[j];

  const float highest = warp_max(fmaxf(low.max, high.max));
  const float low_weight = lane_index() < used ? power_of_two(low.max - highest) : 0.0F;
  const float high_weight = lane_index() + kWarp < used ? power_of_two(high.max - highest) : 0.0F;
  const float factor = __fdividef(sigmoid(logit), warp_sum(low_weight * low.sum + high_weight * high.sum));
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kWarpSplits; ++j) {
    const float weights = j * kCombineWarps < kWarp ? low_weight : high_weight;
    sum += partial[j] * __shfl_sync(kAllLanes, weights, warp_index() + j * kCombineWarps % kWarp);
  }
  warp_sums[warp_index()][lane_index()] = sum * factor;
  __syncthreads();
  if (warp_index() != 0 || i != within) return;
  sum = 0;
#pragma unroll
  for (const auto& share : warp_sums) sum += share[lane_index()];
  *target = sum;
}

constexpr int kFewSplits = 16;
constexpr int kFewSplitThreads = 128;

// The same for many rows with up to kFewSplits each. A thread adds two columns. Grid: (columns of all heads, row).
__global__ void __launch_bounds__(kFewSplitThreads)
    combine_few_splits(const Link link, AttentionStep step, int splits) {
  const Turn turn(link);
  const Attention& op = step.op;
  const int row = blockIdx.y;
  const int column = 2 * (blockIdx.x * kFewSplitThreads + threadIdx.x);
  const int head = column / op.shape.head_dim;
  const int tokens = visible_tokens(op.shape.indexer, step.batch.rows[row].position + 1);
  const int used = ceil_div(tokens, split_tokens(tokens, splits));
  turn.await();
  if (head >= op.shape.heads) return;

  SoftmaxPart parts[kFewSplits];
  float2 partial[kFewSplits];
  float highest = -INFINITY;
#pragma unroll
  for (int j = 0; j < kFewSplits; ++j) {
    parts[j] = j < used ? step.scratch.parts[row * splits + j][head] : SoftmaxPart{-INFINITY, 0};
    partial[j] =
        j < used ? *reinterpret_cast<const float2*>(step.scratch.partial_sums[row * splits + j] + column) : float2{};
  }
  const float* gate = gate_logits(op, row, head) + column % op.shape.head_dim;
  const float2 logits = op.shape.gated ? float2{gate[0], gate[1]} : float2{INFINITY, INFINITY};
#pragma unroll
  for (const SoftmaxPart part : parts) highest = fmaxf(highest, part.max);
  float total = 0;
  float2 sums{};
#pragma unroll
  for (int j = 0; j < kFewSplits; ++j) {
    const float weight = power_of_two(parts[j].max - highest);
    total += weight * parts[j].sum;
    sums = {sums.x + weight * partial[j].x, sums.y + weight * partial[j].y};
  }
  op.out[row][column] = __fdividef(sigmoid(logits.x), total) * sums.x;
  op.out[row][column + 1] = __fdividef(sigmoid(logits.y), total) * sums.y;
}

// As many splits as give each SM two thread blocks, as far as the scratch allows.
int choose_splits(const Queue& queue, const AttentionStep& step) {
  const int filling = 2 * queue.architecture.multiprocessors / head_tiles(step.op.shape);
  return std::max(std::min(filling, step.scratch.parts.rows) / step.batch.size(), 1);
}

template <KvEncoding kEncoding>
void launch_tiles(const Queue& queue, std::string_view name, const AttentionStep& step, int splits) {
  const AttentionShape& shape = step.op.shape;
  constexpr int kWide = AttentionShape::kMaxHeadDim;
  const dim3 grid(step.batch.size() * splits, head_tiles(shape));
  if (shape.head_dim <= 128)
    return launch<attend_tiles<128, kEncoding>>(queue, name, {grid, kThreads, sizeof(Shared<128>)}, step, splits);
  launch<attend_tiles<kWide, kEncoding>>(queue, name, {grid, kThreads, sizeof(Shared<kWide>)}, step, splits);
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
  if (splits <= kFewSplits) {
    const dim3 grid(ceil_div(shape.out_width(), 2 * kFewSplitThreads), step.batch.size());
    return launch<combine_few_splits>(queue, "attention_combine", {grid, kFewSplitThreads}, step, splits);
  }
  const dim3 grid(ceil_div(shape.head_dim, kWarp), shape.heads, step.batch.size());
  launch<combine_splits>(queue, "attention_combine", {grid, kCombineWarps * kWarp}, step, splits);
}

}  // namespace

void attend(const Queue& queue, const Batch& batch, const Attention& op, Carver scratch) {
  if (batch.size() == 0) return;
  AttentionStep step{batch, op, carve_attention_scratch(op.shape, batch.size(), batch.max_length, scratch)};
  step.shares_tiles = sharing_tiles_pays(queue.architecture, step);
  if (!step.shares_tiles) step.ranked_blocks = most_ranked_blocks(queue.architecture, batch.size());
  prepare_attention(queue, step);
  if (const Rows<float>& scores = step.scratch.scores; !scores.empty()) {
    for (int first = 0; first < batch.size(); first += scores.rows) {
      const Range rows{first, std::min(scores.rows, batch.size() - first)};
      score_blocks(queue, step, rows);
      rank_blocks(queue, step, rows);
      if (scores.cols > step.ranked_blocks) select_tokens(queue, step, rows);
    }
  }
  if (step.shares_tiles) return attend_sharing_tiles(queue, step);
  attend_to_visible(queue, step);
}

}  // namespace volley::cuda
