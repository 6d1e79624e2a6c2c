#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/ops/sampling.h"

namespace volley {

// A distribution gives this many tokens a bucket each. All other tokens share one more bucket.
constexpr int bucket_tokens(int vocabulary) { return std::min(vocabulary, 256); }

// What a model expects at one position.
struct Distribution {
  std::vector<int32_t> likeliest;  // bucket_tokens of them, best first, ties to the lower id
  std::vector<float> logprobs;     // of each bucket's token, and last of all other tokens together
};

// The buckets are those given, which must be distinct tokens, or else the likeliest.
Distribution describe_logits(std::span<const float> logits, std::span<const int32_t> buckets);

struct Divergence {
  // KL(reference || other) in nats, over the positions.
  double kl_mean = 0;
  double kl_median = 0;
  double kl_p99 = 0;
  double argmax_same = 0;    // the share of positions
  double top10_overlap = 0;  // the mean share of the reference's ten likeliest tokens that are among the other's
};

// At each position, both have the reference's likeliest tokens as their buckets.
Divergence compare(std::span<const Distribution> reference, std::span<const Distribution> other);

}  // namespace volley
