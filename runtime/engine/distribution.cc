#include "runtime/engine/distribution.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "kernels/reference/sampling.h"

namespace volley {
namespace {

// The terms q - p add up to zero. With them each bucket's share is at least zero, and rounding in the log probabilities
// counts only squared, so that the smallest divergences can still be told apart.
double kl_divergence(const Distribution& reference, const Distribution& other) {
  double sum = 0;
  for (size_t bucket = 0; bucket < reference.logprobs.size(); ++bucket) {
    const double log_p = reference.logprobs[bucket];
    const double log_q = other.logprobs[bucket];
    const double p = std::exp(log_p);
    sum += std::exp(log_q) - p + (p > 0 ? p * (log_p - log_q) : 0);
  }
  return std::max(sum, 0.0);
}

double top10_overlap(const Distribution& reference, const Distribution& other) {
  const size_t count = std::min<size_t>(reference.likeliest.size(), 10);
  double shared = 0;
  for (const int32_t token : std::span(reference.likeliest).first(count)) {
    shared += static_cast<double>(std::ranges::count(std::span(other.likeliest).first(count), token));
  }
  return shared / static_cast<double>(count);
}

// Linear between the two nearest values.
double quantile(std::span<const double> sorted, double share) {
  const double place = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], place - std::floor(place));
}

}  // namespace

Distribution describe_logits(std::span<const float> logits, std::span<const int32_t> buckets) {
  Distribution result{.likeliest = reference::likeliest_tokens(logits, bucket_tokens(static_cast<int>(logits.size())))};
  if (buckets.empty()) buckets = result.likeliest;
  const double best = logits[result.likeliest.front()];
  std::vector<double> weights(logits.size());
  std::ranges::transform(logits, weights.begin(), [&](double logit) { return std::exp(logit - best); });
  const double log_total = std::log(std::accumulate(weights.begin(), weights.end(), 0.0));
  for (const int32_t token : buckets) {
    result.logprobs.push_back(static_cast<float>(logits[token] - best - log_total));
    weights[token] = 0;
  }
  // Summed directly, since subtracting the buckets from one would round a small remainder away.
  const double rest = std::accumulate(weights.begin(), weights.end(), 0.0);
  result.logprobs.push_back(static_cast<float>(std::log(rest) - log_total));
  return result;
}

Divergence compare(std::span<const Distribution> reference, std::span<const Distribution> other) {
  if (reference.empty() || reference.size() != other.size()) {
    throw Failure("cannot compare {} distributions with a reference of {}", other.size(), reference.size());
  }
  std::vector<double> divergences;
  double same = 0;
  double overlap = 0;
  for (size_t i = 0; i < reference.size(); ++i) {
    divergences.push_back(kl_divergence(reference[i], other[i]));
    same += reference[i].likeliest.front() == other[i].likeliest.front() ? 1 : 0;
    overlap += top10_overlap(reference[i], other[i]);
  }
  std::ranges::sort(divergences);
  const auto positions = static_cast<double>(reference.size());
  return {.kl_mean = std::accumulate(divergences.begin(), divergences.end(), 0.0) / positions,
          .kl_median = quantile(divergences, 0.5),
          .kl_p99 = quantile(divergences, 0.99),
          .argmax_same = same / positions,
          .top10_overlap = overlap / positions};
}

}  // namespace volley
