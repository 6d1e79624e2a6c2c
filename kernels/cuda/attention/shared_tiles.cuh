// What the kernels of prefill attention share: a thread block's queries, their softmax and their outputs.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda::shared_tiles {

inline constexpr int kChunk = 8;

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

// Calls put(round, chunk) with the calling thread's chunks of the queries.
template <int kDim, class Put>
__device__ __forceinline__ void stage_queries(const AttentionStep& step, const Assignment& work, Put put) {
  using C = Copy<kDim>;
  const int dim = step.op.shape.head_dim;
#pragma unroll 8
  for (int round = 0; round < kQueries / C::kRoundRows; ++round) {
    const Query query = work.query(C::row(round));
    const Half* source = step.scratch.queries[query.row] + query.head * dim + C::column();
    put(round, C::column() < dim ? *reinterpret_cast<const uint4*>(source) : uint4{});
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
    // The weights stay relative to an earlier maximum while none is far above it, which saves most rescaling.
    constexpr float kMostExcess = 8;
    const float top = SquareSums::row_max(highest) * scale;
    const float new_max = top > max + kMostExcess ? top : max;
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

// Hopper's kernel, for an FP16 cache and heads of 128 or 256.
bool takes_warpgroups(const Architecture& architecture, const AttentionStep& step);
void attend_in_warpgroups(const Queue& queue, const AttentionStep& step, dim3 grid);

}  // namespace volley::cuda::shared_tiles
