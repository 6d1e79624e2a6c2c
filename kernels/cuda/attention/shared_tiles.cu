// Prefill attention in the manner of FlashAttention: many rows share each tile of keys and values. Every token up to a
// thread block's last row is multiplied, and those that a row does not see are masked. sharing_tiles_pays() chooses it
// over the gathering of attention.cu while rows see a fair share of their context.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/kv_chunk.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda {
namespace {

constexpr int kChunk = 8;

// What fits the shared memory of the card that the code is for. A query is one head of one row. A block takes some of
// one KV head, and each warp a square of them.
struct BlockSize {
  int queries;
  int tokens;

  constexpr explicit BlockSize(int code) : queries(code == kT4.code ? 64 : 128), tokens(code <= kT4.code ? 32 : 64) {}
  constexpr int threads() const { return queries / kSquare * kWarp; }
};

#ifdef __CUDA_ARCH__
constexpr BlockSize kBlock(__CUDA_ARCH__ / 10);
#else
constexpr BlockSize kBlock(kH100.code);
#endif
constexpr int kThreads = kBlock.threads();
constexpr int kQueries = kBlock.queries;
constexpr int kTokens = kBlock.tokens;

constexpr int padded_dim(const AttentionShape& shape) { return shape.head_dim <= 128 ? 128 : 256; }
constexpr Runs query_runs(const AttentionShape& shape, int queries = kQueries) {
  return {queries, shape.heads / shape.kv_heads};
}

LaunchShape launch_shape(const Architecture& architecture, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const BlockSize block(architecture.code);
  return {dim3(query_runs(shape, block.queries).indices(step.batch), shape.kv_heads), dim3(block.threads()),
          (block.queries + block.tokens) * (padded_dim(shape) + kSkew) * sizeof(Half)};
}

constexpr int kTokenSquares = kTokens / kSquare;
constexpr int kMaskWords = kTokens / kMaskBits;

struct Query {
  int row;
  int position;
  int head;
};

struct Assignment {
  Run run;
  Segment segment;
  int group;

  // The longest runs go first.
  __device__ explicit Assignment(const AttentionStep& step)
      : run(query_runs(step.op.shape).find(step.batch, gridDim.x - 1 - blockIdx.x)),
        segment(step.batch.segments[run.segment]),
        group(query_runs(step.op.shape).row_units) {}

  // An index past the end of the run gives its last query.
  __device__ Query query(int i) const {
    const int unit = run.first + min(i, run.count - 1);
    const int offset = unit / group;
    return {segment.first_row + offset, segment.first_position + offset, int(blockIdx.y) * group + unit % group};
  }
};

// How the block's threads copy rows of kDim halves.
template <int kDim>
struct Copy {
  static constexpr int kPitch = kDim + kSkew;
  static constexpr int kRowLanes = kDim / kChunk;
  static constexpr int kRoundRows = kThreads / kRowLanes;

  __device__ static int row(int round) { return threadIdx.x / kRowLanes + round * kRoundRows; }
  __device__ static int column() { return threadIdx.x % kRowLanes * kChunk; }
  __device__ static void put(Half* rows, int round, uint4 chunk) {
    *reinterpret_cast<uint4*>(rows + row(round) * kPitch + column()) = chunk;
  }
};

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
__device__ void stage_queries(const AttentionStep& step, const Assignment& work, Half* queries) {
  using C = Copy<kDim>;
  const int dim = step.op.shape.head_dim;
#pragma unroll 8
  for (int round = 0; round < kQueries / C::kRoundRows; ++round) {
    const Query query = work.query(C::row(round));
    const Half* source = step.scratch.queries[query.row] + query.head * dim + C::column();
    C::put(queries, round, C::column() < dim ? *reinterpret_cast<const uint4*>(source) : uint4{});
  }
}

// The online softmax, in base 2, of one of a lane's two queries. `sum` covers the lane's tokens only.
struct Softmax {
  int position;
  int mask_row;        // negative if the query sees every token up to its own
  float max = -1e30F;  // finite, since a tile may be masked altogether
  float sum = 0;

  __device__ Softmax(const AttentionStep& step, Query query)
      : position(query.position),
        mask_row(competing_blocks(step.op.shape.indexer, position + 1) > 0 ? query.row : -1) {}

  __device__ uint32_t mask(const AttentionStep& step, int first_token) const {
    if (first_token > position) return 0;
    if (mask_row >= 0) return step.scratch.visible[mask_row][first_token / kMaskBits];
    return ~0U >> ::max(first_token + kMaskBits - 1 - position, 0);
  }

  // Turns this side's scores into weights, and returns the factor for the sums so far.
  __device__ float advance(SquareSums (&scores)[kTokenSquares], int side, const uint32_t (&masks)[kMaskWords],
                           float scale) {
    const auto for_each_score = [&](auto visit) {
#pragma unroll
      for (int square = 0; square < kTokenSquares; ++square) {
#pragma unroll
        for (int i = 0; i < SquareSums::kValues; ++i) {
          if (SquareSums::side(i) == side) visit(scores[square].values[i], square, i);
        }
      }
    };
    float highest = -INFINITY;
    for_each_score([&](float& score, int square, int i) {
      const uint32_t bits = masks[square * kSquare / kMaskBits] >> SquareSums::column(0);
      const int bit = square * kSquare % kMaskBits + SquareSums::column(i) - SquareSums::column(0);
      if ((bits >> bit & 1) == 0) score = -INFINITY;
      highest = fmaxf(highest, score);
    });
    const float new_max = fmaxf(max, SquareSums::row_max(highest) * scale);
    const float rescale = power_of_two(max - new_max);
    max = new_max;
    sum *= rescale;
    for_each_score([&](float& score, int, int) { sum += score = power_of_two(fmaf(score, scale, -new_max)); });
    return rescale;
  }
};

// A warp's weighted sums of values.
template <int kDim>
struct Outputs {
  static constexpr int kPitch = Copy<kDim>::kPitch;
  SquareSums squares[kDim / kSquare];

  __device__ void rescale(const float (&factors)[2]) {
    if (!__any_sync(kAllLanes, factors[0] != 1.0F || factors[1] != 1.0F)) return;
#pragma unroll
    for (SquareSums& square : squares) {
#pragma unroll
      for (int i = 0; i < SquareSums::kValues; ++i) square.values[i] *= factors[SquareSums::side(i)];
    }
  }

  __device__ void add(const LeftSquare (&weights)[kTokenSquares], const Half* values) {
#pragma unroll
    for (int t = 0; t < kTokenSquares; ++t) {
#pragma unroll
      for (int j = 0; j < kDim / kSquare; ++j) {
        squares[j].add(weights[t], RightSquare<Stored::kKByColumn>(values + (t * kPitch + j) * kSquare, kPitch));
      }
    }
  }

  // Writes the outputs through the shared memory of the warp's queries, half of the columns at a time, so that the
  // stores are coalesced.
  __device__ void write(const Attention& op, const Assignment& work, const float (&factors)[2],
                        Half* own_queries) const {
    constexpr int kColumns = kDim / 2;
    auto* rows = reinterpret_cast<float (*)[kPitch / 2]>(own_queries);
#pragma unroll
    for (int first = 0; first < kDim; first += kColumns) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kColumns; j += kSquare) {
#pragma unroll
        for (int i = 0; i < SquareSums::kValues; ++i) {
          rows[SquareSums::row(i)][j + SquareSums::column(i)] =
              squares[(first + j) / kSquare].values[i] * factors[SquareSums::side(i)];
        }
      }
      __syncwarp();
      write_gated<kColumns>(op, work, first, rows[0]);
    }
  }

  template <int kColumns>
  __device__ static void write_gated(const Attention& op, const Assignment& work, int first, const float* rows) {
    constexpr int kAtOnce = 4;
    const int dim = op.shape.head_dim;
    const int count = min(kSquare, work.run.count - warp_index() * kSquare);
#pragma unroll 1
    for (int top = 0; top < count; top += kAtOnce) {
      float* targets[kAtOnce];
      float logits[kAtOnce][kColumns / kWarp];
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r) {
        const Query query = work.query(warp_index() * kSquare + top + r);
        targets[r] = op.out[query.row] + query.head * dim;
#pragma unroll
        for (int j = 0; j < kColumns / kWarp; ++j) {
          const int i = first + j * kWarp + lane_index();
          logits[r][j] = op.shape.gated && i < dim ? gate_logits(op, query.row, query.head)[i] : 0.0F;
        }
      }
#pragma unroll
      for (int r = 0; r < kAtOnce; ++r) {
#pragma unroll
        for (int j = 0; j < kColumns / kWarp; ++j) {
          const int i = j * kWarp + lane_index();
          const float gate = op.shape.gated ? sigmoid(logits[r][j]) : 1.0F;
          if (top + r < count && first + i < dim) targets[r][first + i] = rows[(top + r) * (kPitch / 2) + i] * gate;
        }
      }
    }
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
  stage_queries<kDim>(step, work, queries);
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
  if (padded_dim(shape) == 128) return launch<attend_shared_tiles<128, kEncoding>>(queue, name, blocks, step);
  launch<attend_shared_tiles<256, kEncoding>>(queue, name, blocks, step);
}

}  // namespace

bool sharing_tiles_pays(const Architecture& architecture, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const Batch& batch = step.batch;
  const Rows<int32_t>& masks = step.scratch.visible;
  const LaunchShape blocks = launch_shape(architecture, step);
  if (blocks.shared_bytes > architecture.shared_bytes) return false;
  if (!masks.empty() && batch.max_length > std::min(masks.cols * kMaskBits, kMaxMaskedTokens)) return false;
  // In units of the time that a multiprocessor takes to gather one token for one tile of heads.
  const double token_cost = architecture.volta() ? 6 : architecture.code == kT4.code ? 1.25 : 2;
  const int waves = ceil_div<int>(blocks.grid.x * blocks.grid.y, architecture.multiprocessors);
  const int64_t gathered = int64_t{batch.size()} * head_tiles(shape) * visible_tokens(shape.indexer, batch.max_length);
  return token_cost * waves * batch.max_length < gathered / architecture.multiprocessors;
}

void attend_sharing_tiles(const Queue& queue, const AttentionStep& step) {
  if (step.op.cache.keys.format.quantized())
    return launch_shared<KvEncoding::kInt8>(queue, "attention_shared_int8", step);
  launch_shared<KvEncoding::kF16>(queue, "attention_shared", step);
}

}  // namespace volley::cuda
