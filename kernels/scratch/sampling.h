#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/carver.h"

namespace volley {

struct ScoredToken {
  float score;
  int32_t token;
};

// What sampling needs to know of a run of logits, so that it can skip those runs that hold no candidate.
struct LogitPiece {
  static constexpr int kTokens = 256;

  ScoredToken raw_best;
  ScoredToken adjusted_best;
  float raw_sum;  // of exp(logit - raw_best.score); NaN if a logit is NaN or +infinity
};

// A histogram of a request's tokens, the likeliest in bin 0, from which the filters' thresholds are found.
struct LogitBins {
  static constexpr int kBins = 1536;
  using Wide = unsigned long long;  // as CUDA's atomics take it

  Wide mass[kBins];
  Wide best_draw[kBins];  // a token and its score with noise, packed so that the better is larger; 0 if there is none
  uint32_t count[kBins];
  int ticket;  // counts the blocks that have added their tokens
};

struct SamplingScratch {
  // A bin holds under 4,000 of 248,320 normally distributed logits.
  static constexpr int kMostListed = 8192;

  Rows<float> adjusted;  // the logits after penalties
  Rows<LogitPiece> pieces;
  std::span<LogitBins> bins;
  Rows<ScoredToken> listed;  // the tokens of one bin

  SamplingScratch(Carver& scratch, int vocabulary, int requests)
      : adjusted(scratch.take_rows<float>(requests, vocabulary)),
        pieces(scratch.take_rows<LogitPiece>(requests, ceil_div(vocabulary, LogitPiece::kTokens))),
        bins(scratch.take<LogitBins>(requests)),
        listed(scratch.take_rows<ScoredToken>(requests, std::min(vocabulary, kMostListed))) {}
};

}  // namespace volley
