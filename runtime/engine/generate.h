#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/engine/engine.h"

namespace volley {

// BadInput names a setting that is out of range.
void check_sampling(const SamplingSettings& settings);

struct GenerateOptions {
  SamplingSettings sampling;
  int max_tokens = 0;
  std::vector<int32_t> stop_tokens;
};

enum class FinishReason : uint8_t { kStopToken, kMaxTokens, kContextFull, kCancelled };

struct Generation {
  std::vector<int32_t> tokens;  // without the stop token
  FinishReason reason = FinishReason::kMaxTokens;
  Seconds prefill_time{};
  Seconds decode_time{};
};

// Continues sequence.tokens, of which at least one is unprocessed, and appends the answer to them, stop token included.
// `on_token` returns false to cancel. BadInput if the prompt fills the context; a Failure if the logits are not finite.
Generation generate(Engine& engine, Sequence& sequence, const GenerateOptions& options,
                    const std::function<bool(int32_t)>& on_token);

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
