// What the sampling kernels share: a warp's view of a piece of the logits, and the search for the best of many tokens.
#pragma once

#include <climits>
#include <span>

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/scratch/sampling.h"

namespace volley::cuda::sampling {

inline constexpr int kMaxVocabulary = 1 << 20;
inline constexpr int kChoiceThreads = 512;
inline constexpr int kChoiceWarps = kChoiceThreads / kWarp;
inline constexpr int kLaneTokens = LogitPiece::kTokens / kWarp;

__device__ inline int token_of(int piece, int i) { return piece * LogitPiece::kTokens + i * kWarp + lane_index(); }

// Tokens past the vocabulary get -infinity.
__device__ inline void load_piece(std::span<const float> row, int piece, float (&logits)[kLaneTokens]) {
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i)
    logits[i] = token_of(piece, i) < row.size() ? row[token_of(piece, i)] : -INFINITY;
}

__device__ inline ScoredToken no_candidate() { return {-INFINITY, INT_MAX}; }

__device__ inline bool beats(ScoredToken a, ScoredToken b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

__device__ inline ScoredToken better(ScoredToken a, ScoredToken b) { return beats(b, a) ? b : a; }

__device__ inline ScoredToken warp_best(ScoredToken own) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    own = better(own, {__shfl_xor_sync(kAllLanes, own.score, offset), __shfl_xor_sync(kAllLanes, own.token, offset)});
  }
  return own;
}

__device__ inline ScoredToken block_best(ScoredToken own) {
  __shared__ ScoredToken partial[kChoiceWarps];
  own = warp_best(own);
  __syncthreads();
  if (lane_index() == 0) partial[warp_index()] = own;
  __syncthreads();
  return warp_best(partial[lane_index() % kChoiceWarps]);
}

// What the pieces say of a whole row.
struct RowSummary {
  ScoredToken raw_best;
  ScoredToken adjusted_best;
  float raw_sum;
  float own_best;  // the best adjusted logit in this thread's pieces

  __device__ float logprob(float logit) const { return logit - raw_best.score - logf(raw_sum); }
};

__device__ inline RowSummary summarize_row(std::span<const LogitPiece> pieces) {
  ScoredToken raw = no_candidate();
  ScoredToken own = no_candidate();
  for (int i = threadIdx.x; i < pieces.size(); i += kChoiceThreads) {
    raw = better(raw, pieces[i].raw_best);
    own = better(own, pieces[i].adjusted_best);
  }
  raw = block_best(raw);
  const ScoredToken adjusted = block_best(own);
  float sum = 0;
  for (int i = threadIdx.x; i < pieces.size(); i += kChoiceThreads) {
    sum += pieces[i].raw_sum * expf(pieces[i].raw_best.score - raw.score);
  }
  return {raw, adjusted, block_sum(sum), own.score};
}

}  // namespace volley::cuda::sampling
