#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "base/anywhere.h"
#include "base/random.h"
#include "base/rows.h"

namespace volley {

// Applied in this order: the mask, biases, penalties, temperature, top-k, top-p (on what top-k kept), min-p. Each
// filter is a threshold on the logit, so tokens that tie with the last one kept stay too.
struct SamplingSettings {
  float temperature = 0;  // 0 takes the likeliest token, ties to the lower id
  int32_t top_k = 0;      // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;

  constexpr bool penalizes() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// A distinct token of a sequence so far, or one with a bias. Repetition counts the prompt too; presence and frequency
// only the answer.
struct SeenToken {
  static constexpr int32_t kOnlyBiased = -1;

  int32_t token;
  int32_t times_generated;  // kOnlyBiased if no penalty applies to it
  float bias = 0;           // added to its logit
};

inline constexpr int kMaxBiases = 1024;

// The longest list of SeenToken that one sequence can have.
constexpr int most_seen_tokens(int context, int vocabulary) {
  return std::min(context, vocabulary - kMaxBiases) + kMaxBiases;
}

inline constexpr int32_t kNoToken = -1;

struct SampleRequest {
  SamplingSettings settings;
  int32_t position = 0;       // of the row that gave the logits
  int32_t forced = kNoToken;  // taken in place of a draw, to score a given text
  Range seen;                 // within Sampling::seen, in rising token order
  Range mask;                 // within Sampling::masks; if empty, any token may come
  bool ranked = false;        // asks for RankedSample::alternatives
};

struct Sample {
  int32_t token;   // kNoToken if a logit is NaN or +infinity, or all that the mask allows are -infinity
  float logprob;   // of `token` in the model's own distribution, before any setting
  int32_t argmax;  // of that distribution
};

inline constexpr int kMaxAlternatives = 20;

// In the model's own distribution, before any setting or mask.
struct TokenLogprob {
  int32_t token = kNoToken;
  float logprob = 0;
};

// The sample is repeated here so that one download brings all of a step's results.
struct RankedSample {
  Sample sample;
  // The likeliest tokens, best first, ties to the lower id. They are kNoToken past a smaller vocabulary, and if the
  // sample failed. Left as they are unless the request is `ranked`.
  std::array<TokenLogprob, kMaxAlternatives> alternatives;
};

struct Sampling {
  Rows<float> logits;  // [requests, vocabulary]; left as they are
  std::span<const SampleRequest> requests;
  std::span<const SeenToken> seen;
  std::span<Sample> out;
  std::span<const uint32_t> masks;
  std::span<RankedSample> ranked;  // one for each request, or none if no request can be `ranked`

  constexpr bool ranks(int row) const { return !ranked.empty() && requests[row].ranked; }
  constexpr void put(int row, Sample sample) const {
    out[row] = sample;
    if (!ranked.empty()) ranked[row].sample = sample;
  }
};

constexpr int mask_words(int vocabulary) { return (vocabulary + 31) / 32; }

// Token t has bit t % 32 of word t / 32. Tokens past the mask's end may not come.
constexpr bool mask_allows(const SampleRequest& request, std::span<const uint32_t> masks, int32_t token) {
  if (request.mask.count == 0) return true;
  return token / 32 < request.mask.count && (masks.data()[request.mask.first + token / 32] >> (token % 32) & 1U) != 0;
}

constexpr float penalized(float logit, const SamplingSettings& settings, SeenToken seen) {
  logit += seen.bias;
  if (seen.times_generated == SeenToken::kOnlyBiased) return logit;
  logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  if (seen.times_generated == 0) return logit;
  return logit - settings.presence_penalty - settings.frequency_penalty * static_cast<float>(seen.times_generated);
}

// Small uniforms give large noise, and they keep 40 bits, so that even very unlikely tokens get their share.
constexpr float noise_uniform(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t bits = random_bits(random_bits(mix_bits(seed), position), token);
  return (static_cast<float>(bits >> 24) + 0.5F) * 0x1.fffffep-41F;
}

// The draw is the kept token with the largest (logit - best logit) / temperature + noise. Keyed by token, the noise
// makes a draw independent of any order of summation, and stable under small changes of the logits.
VOLLEY_ANYWHERE inline float gumbel_noise(uint64_t seed, int32_t position, int32_t token) {
  return -logf(-log1pf(-noise_uniform(seed, position, token)));
}

}  // namespace volley
