// Prefill attention in the manner of FlashAttention: many rows share each tile of keys and values. Every token up to a
// thread block's last row is multiplied, and those that a row does not see are masked. sharing_tiles_pays() chooses it
// over the gathering of attention.cu while rows see a fair share of their context.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/kv_chunk.cuh"
#include "kernels/cuda/attention/shared_tiles.cuh"

namespace volley::cuda {
namespace shared_tiles {
namespace {

LaunchShape launch_shape(const Architecture& architecture, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const BlockSize block(architecture.code);
  return {dim3(query_runs(shape, block.queries).indices(step.batch), shape.kv_heads), dim3(block.threads()),
          (block.queries + block.tokens) * (padded_dim(shape) + kSkew) * sizeof(Half)};
}

// A thread's share of a tile, in flight while the block computes. What is absent reads as zero.
template <int kDim, KvEncoding kEncoding>
struct Staged {
  using C = Copy<kDim>;
  static constexpr int kRounds = kTokens / C::kRoundRows;
  KvChunk<kEncoding> chunks[kRounds];

  __device__ void fetch(const KvVectors& cache, int first_vector, int count) {
    int vector = first_vector + C::row(0);
    count = C::column() < cache.format.dim ? count - C::row(0) : 0;
#pragma unroll
    for (int j = 0; j < kRounds; ++j) {
      chunks[j] = {};
      if (j * C::kRoundRows < count) chunks[j].load(cache, vector, C::column());
      vector += C::kRoundRows;
    }
  }

  __device__ void store(Half* tile) const {
#pragma unroll
    for (int j = 0; j < kRounds; ++j) C::put(tile, j, chunks[j].halves());
  }
};

template <int kDim>
__device__ void score_tile(const Half* queries, const Half* keys, SquareSums (&scores)[kTokenSquares]) {
  constexpr int kPitch = Copy<kDim>::kPitch;
#pragma unroll 2
  for (int k = 0; k < kDim; k += kSquare) {
    const LeftSquare left = LeftSquare::load(queries + k, kPitch);
#pragma unroll
    for (int t = 0; t < kTokenSquares; ++t) {
      scores[t].add(left, RightSquare<Stored::kColumnByK>(keys + t * kSquare * kPitch + k, kPitch));
    }
  }
}

// For heads of up to kDim values. Grid: (run of queries, KV head).
template <int kDim, KvEncoding kEncoding>
__global__ void __launch_bounds__(kThreads) attend_shared_tiles(AttentionStep step) {
  extern __shared__ uint4 tile_memory[];
  Half* queries = reinterpret_cast<Half*>(tile_memory);
  Half* tile = queries + kQueries * Copy<kDim>::kPitch;  // keys and values in turn
  Half* own_queries = queries + warp_index() * kSquare * Copy<kDim>::kPitch;
  enter_kernel();
  const Assignment work(step);
  if (work.run.count <= 0) return;
  const AttentionCache& cache = step.op.cache;
  const int length = work.query(kQueries).position + 1;
  const float scale = std::numbers::log2e_v<float> * rsqrtf(step.op.shape.head_dim);
  const auto locate = [&](int token) {
    return step.cache_row(step.cache_slot(work.run.segment, min(token, length - 1)), blockIdx.y);
  };

  int first_vector = locate(0);
  Staged<kDim, kEncoding> staged;
  staged.fetch(cache.keys, first_vector, length);
  stage_queries<kDim>(step, work, [&](int round, uint4 chunk) { Copy<kDim>::put(queries, round, chunk); });
  Softmax sides[2] = {{step, work.query(warp_index() * kSquare + SquareSums::side_row(0))},
                      {step, work.query(warp_index() * kSquare + SquareSums::side_row(1))}};
  Outputs<kDim> outputs;
  for (int first = 0; first < length; first += kTokens) {
    staged.store(tile);
    staged.fetch(cache.values, first_vector, length - first);
    first_vector = locate(first + kTokens);
    uint32_t masks[2][kMaskWords];
#pragma unroll
    for (int i = 0; i < 2 * kMaskWords; ++i) masks[i % 2][i / 2] = sides[i % 2].mask(step, first + i / 2 * kMaskBits);
    __syncthreads();
    SquareSums scores[kTokenSquares];
    score_tile<kDim>(own_queries, tile, scores);
    __syncthreads();

    staged.store(tile);
    staged.fetch(cache.keys, first_vector, length - first - kTokens);
    outputs.rescale({sides[0].advance(scores, 0, masks[0], scale), sides[1].advance(scores, 1, masks[1], scale)});
    LeftSquare weights[kTokenSquares];
#pragma unroll
    for (int t = 0; t < kTokenSquares; ++t) weights[t] = scores[t].rounded</*kInRange=*/true>();
    __syncthreads();
    outputs.add(weights, tile);
    __syncthreads();
  }
  const auto share = [](const Softmax& side) { return __fdividef(1.0F, SquareSums::row_sum(side.sum)); };
  outputs.write(step.op, Assignment(step), {share(sides[0]), share(sides[1])}, own_queries);
}

template <KvEncoding kEncoding>
void launch_shared(const Queue& queue, std::string_view name, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const LaunchShape blocks = launch_shape(queue.architecture, step);
  if (takes_warpgroups(queue.architecture, step)) return attend_in_warpgroups(queue, step, blocks.grid);
  if (padded_dim(shape) == 128) return launch<attend_shared_tiles<128, kEncoding>>(queue, name, blocks, step);
  launch<attend_shared_tiles<256, kEncoding>>(queue, name, blocks, step);
}

}  // namespace
}  // namespace shared_tiles

bool sharing_tiles_pays(const Architecture& architecture, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const Batch& batch = step.batch;
  const Rows<int32_t>& masks = step.scratch.visible;
  const LaunchShape blocks = shared_tiles::launch_shape(architecture, step);
  if (blocks.shared_bytes > architecture.shared_bytes) return false;
  if (!masks.empty() && batch.max_length > std::min(masks.cols * kMaskBits, kMaxMaskedTokens)) return false;
  // In units of the time that a multiprocessor takes to gather one token for one tile of heads.
  double token_cost = architecture.volta() ? 6 : architecture.code == kT4.code ? 1.25 : 2;
  if (shared_tiles::takes_warpgroups(architecture, step)) token_cost = 1;
  const int waves = ceil_div<int>(blocks.grid.x * blocks.grid.y, architecture.multiprocessors);
  const int64_t gathered = int64_t{batch.size()} * head_tiles(shape) * visible_tokens(shape.indexer, batch.max_length);
  return token_cost * waves * batch.max_length < gathered / architecture.multiprocessors;
}

void attend_sharing_tiles(const Queue& queue, const AttentionStep& step) {
  if (step.op.cache.keys.format.quantized())
    return shared_tiles::launch_shared<KvEncoding::kInt8>(queue, "attention_shared_int8", step);
  shared_tiles::launch_shared<KvEncoding::kF16>(queue, "attention_shared", step);
}

}  // namespace volley::cuda
