// Building blocks of the kernels for a single row (gemm/linear_streamed.cu, hyper/residual_one_row.cu). With PDL their
// weights are on the chip before the wait, so only the instructions after it cost time. A thread keeps one chunk of the
// input row, and multiplies it by the same chunk of one matrix row after another. Four neighbouring lanes together
// produce a *share*: a partial sum over 64 columns.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/chunk.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/gemm/stream_plan.h"

namespace volley::cuda {

inline constexpr int kShareLanes = kShareWeights / kChunkWeights;

// Whether this is the one lane of its four in which multiply_chunks() leaves their shares.
__device__ inline bool gets_shares() { return lane_index() % kShareLanes == lane_index() / (2 * kShareLanes); }

// On Volta each lane supplies a row of A and a column of B, and their product comes back to it.
__device__ __forceinline__ float share_on_volta(const Chunk& weights, const Chunk& x) {
  float sums[8] = {};
#pragma unroll
  for (int i = 0; i < kChunkPairs; i += 2) {
    mma_m8n8k4(sums, weights.pairs[i], weights.pairs[i + 1], x.pairs[i], x.pairs[i + 1]);
  }
  // An index that is not a constant would move the sums to local memory.
  const auto pick = [](int bit, float clear, float set) {
    return Quadpair::position(lane_index()) & bit ? set : clear;
  };
  const float own = pick(4, pick(2, pick(1, sums[0], sums[1]), pick(1, sums[2], sums[3])),
                         pick(2, pick(1, sums[4], sums[5]), pick(1, sums[6], sums[7])));
  return warp_sum<kShareLanes>(own);
}

// Returns the shares of two matrix rows. Each four lanes supply their weights as a row of A and their inputs as a
// column of B, so the shares are the diagonal of the result.
__device__ __forceinline__ float2 multiply_chunks(const Chunk& first, const Chunk& second, const Chunk& x) {
  if constexpr (kVoltaCode) return {share_on_volta(first, x), share_on_volta(second, x)};
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kChunkPairs; i += 2) {
    mma_m16n8k16(sums, first.pairs[i], second.pairs[i], first.pairs[i + 1], second.pairs[i + 1], x.pairs[i],
                 x.pairs[i + 1]);
  }
  return threadIdx.x & kShareLanes ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
}

__device__ inline Chunk chunk_at(const void* operands, int index) {
  const uint4* halves = static_cast<const uint4*>(operands) + 2 * index;
  const uint4 low = halves[0];
  const uint4 high = halves[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline float sum_of_four(float4 four) { return (four.x + four.y) + (four.z + four.w); }

// Makes the compiler compute the address here, before the wait, and not where it is used.
template <class T>
__device__ __forceinline__ T* made_early(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Adds up the shares of `rows` rows and calls emit(row, sum) for each. A row has `vecs` vectors of four shares, and
// sum_of(i) returns the sum of vector i, counted over all rows. The first `threads` threads of a block call it.
template <class SumOf, class Emit>
__device__ __forceinline__ void sum_shares(int threads, int rows, int vecs, SumOf sum_of, Emit emit) {
  constexpr int kRowLanes = 8;
  const int lane = threadIdx.x % kRowLanes;
#pragma unroll 1
  for (int row = threadIdx.x / kRowLanes; row - lane_index() / kRowLanes < rows; row += threads / kRowLanes) {
    float sum = 0;
#pragma unroll 1
    for (int vec = row < rows ? lane : vecs; vec < vecs; vec += kRowLanes) sum += sum_of(row * vecs + vec);
    sum = warp_sum<kRowLanes>(sum);
    if (lane == 0 && row < rows) emit(row, sum);
  }
}

}  // namespace volley::cuda
