#pragma once

#include "runtime/engine/engine.h"

namespace volley {

struct BenchmarkOptions {
  static constexpr int kDecodeTokens = 64;

  int runs = 5;
  SamplingSettings sampling;
};

// Speeds are medians over the runs.
struct BenchmarkResult {
  int prompt_tokens = 0;
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
  double floor_tokens_per_second = 0;
  int launches_per_token = 0;     // on the first rank of each stage, summed
  double distinct_experts_4 = 0;  // a layer, over that many decoded tokens
  double distinct_experts_64 = 0;
};

// Each run prefills random tokens, then takes the kDecodeTokens decode steps that fill the context.
// BadInput if the context is too short for that; a Failure if the logits are not finite.
BenchmarkResult benchmark(Engine& engine, const BenchmarkOptions& options);

}  // namespace volley
