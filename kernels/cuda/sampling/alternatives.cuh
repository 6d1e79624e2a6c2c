// The likeliest tokens of a row, for top_logprobs. The best n tokens lie in the n pieces with the best maxima, so one
// block ranks the pieces and then reads only those.
#pragma once

#include "kernels/cuda/sampling/pieces.cuh"
#include "kernels/ops/sampling.h"

namespace volley::cuda::sampling {

// Ranks the distinct tokens item(0) to item(kItems - 1). Thread n gets the one in place n, up to kMaxAlternatives;
// other threads, and places that nothing fills, get no_candidate().
template <int kItems, class Item>
__device__ ScoredToken rank_items(const Item& item) {
  constexpr int kOwn = ceil_div(kItems, kChoiceThreads);
  ScoredToken own[kOwn];
  ScoredToken next = no_candidate();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int index = i * kChoiceThreads + threadIdx.x;
    own[i] = index < kItems ? item(index) : no_candidate();
    next = better(next, own[i]);
  }
  ScoredToken placed = no_candidate();
#pragma unroll 1
  for (int place = 0; place < kMaxAlternatives; ++place) {
    const ScoredToken best = block_best(next);
    if (threadIdx.x == place) placed = best;
    if (next.token != best.token) continue;
    next = no_candidate();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) next = beats(best, own[i]) ? better(next, own[i]) : next;
  }
  return placed;
}

// As rank_items. No logit is NaN.
__device__ inline ScoredToken rank_tokens(std::span<const float> logits, std::span<const LogitPiece> pieces) {
  __shared__ int best_pieces[kMaxAlternatives];
  const ScoredToken top = rank_items<kMaxVocabulary / LogitPiece::kTokens>(
      [&](int piece) { return piece < pieces.size() ? pieces[piece].raw_best : no_candidate(); });
  // The piece of no_candidate() lies past every vocabulary.
  if (threadIdx.x < kMaxAlternatives) best_pieces[threadIdx.x] = top.token / LogitPiece::kTokens;
  __syncthreads();
  return rank_items<kMaxAlternatives * LogitPiece::kTokens>([&](int index) {
    const int token = best_pieces[index / LogitPiece::kTokens] * LogitPiece::kTokens + index % LogitPiece::kTokens;
    return token < logits.size() ? ScoredToken{logits[token], token} : no_candidate();
  });
}

}  // namespace volley::cuda::sampling
