#pragma once

#include <cstdint>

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

struct SamplingScratch {
  Rows<float> adjusted;  // the logits after penalties
  Rows<LogitPiece> pieces;

  SamplingScratch(Carver& scratch, int vocabulary, int requests)
      : adjusted(scratch.take_rows<float>(requests, vocabulary)),
        pieces(scratch.take_rows<LogitPiece>(requests, ceil_div(vocabulary, LogitPiece::kTokens))) {}
};

}  // namespace volley
