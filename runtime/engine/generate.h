#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/engine/scheduler/answer.h"

namespace volley {

class Batcher;

struct GenerateOptions {
  SamplingSettings sampling;
  int max_tokens = 0;
  std::vector<int32_t> stop_tokens;
};

struct Generation {
  std::vector<int32_t> tokens;  // without the stop token
  Ending ending = Ending::kMaxTokens;
  int cached_tokens = 0;
  DraftCounts drafts;
  Seconds prefill_time{};
  Seconds decode_time{};
};

// Answers one request on the calling thread. BadInput if it can never run; a Failure if it fails.
Generation generate(Batcher& batcher, Request request, const std::function<void(int32_t)>& on_token = {});

struct Scores {
  std::vector<float> logprobs;  // of tokens[i + 1] after tokens[0..i]
  std::vector<int32_t> argmax;  // the likeliest token there
  std::vector<Distribution> distributions;
};

struct ScoreDetail {
  bool distributions = false;
  std::span<const Distribution> reference;  // if there is one for each position, its likeliest tokens are the buckets
};

// BadInput for fewer than two tokens, or more than the context.
Scores score(Engine& engine, std::span<const int32_t> tokens, const ScoreDetail& detail = {});

}  // namespace volley
