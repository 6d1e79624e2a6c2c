#include "kernels/reference/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/reference/reference_backend.h"

namespace volley {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

int32_t likeliest(std::span<const float> logits) {
  return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
}

// The logits after penalties, as a distribution at a temperature.
struct Candidates {
  std::span<const float> logits;
  float best;
  float temperature;

  float log_weight(float logit) const { return (logit - best) / temperature; }
  double total_weight(float threshold) const {
    double total = 0;
    for (const float logit : logits) {
      if (logit >= threshold) total += std::exp(log_weight(logit));
    }
    return total;
  }
};

float top_k_threshold(std::span<const float> logits, int top_k) {
  if (top_k <= 0 || top_k >= std::ssize(logits)) return -kInfinity;
  std::vector<float> largest(top_k);
  std::partial_sort_copy(logits.begin(), logits.end(), largest.begin(), largest.end(), std::greater{});
  return largest.back();
}

// The logit at which the likeliest of the tokens from `threshold` up first have `top_p` of their weight.
float top_p_threshold(const Candidates& candidates, float threshold, float top_p) {
  if (top_p >= 1) return threshold;
  const double total = candidates.total_weight(threshold);
  // The tokens below this weigh less, all together, than what is to be dropped: they need not be sorted.
  const double negligible = std::log((1 - top_p) * total / 2 / static_cast<double>(candidates.logits.size()));
  std::vector<float> sorted;
  for (const float logit : candidates.logits) {
    if (logit >= threshold && candidates.log_weight(logit) >= negligible) sorted.push_back(logit);
  }
  std::sort(sorted.begin(), sorted.end(), std::greater{});
  double kept = 0;
  for (const float logit : sorted) {
    kept += std::exp(candidates.log_weight(logit));
    if (kept >= top_p * total) return logit;
  }
  return threshold;
}

int32_t draw(std::span<const float> logits, const SampleRequest& request) {
  const SamplingSettings& settings = request.settings;
  int32_t chosen = likeliest(logits);
  if (settings.temperature <= 0) return chosen;
  const Candidates candidates{logits, logits[chosen], settings.temperature};
  const float threshold = top_p_threshold(candidates, top_k_threshold(logits, settings.top_k), settings.top_p);
  const float least_log_weight = std::log(settings.min_p);
  float highest = -kInfinity;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < threshold) continue;
    const float log_weight = candidates.log_weight(logits[token]);
    if (log_weight < least_log_weight) continue;
    const float score = log_weight + gumbel_noise(settings.seed, request.position, token);
    if (score > highest) {
      highest = score;
      chosen = token;
    }
  }
  return chosen;
}

int32_t choose(std::span<const float> logits, const SampleRequest& request, const Sampling& op) {
  if (request.forced != kNoToken) return request.forced;
  if (request.seen.count == 0 && request.mask.count == 0) return draw(logits, request);
  std::vector<float> adjusted(logits.begin(), logits.end());
  for (const SeenToken seen : op.seen.subspan(request.seen.first, request.seen.count)) {
    if (seen.token < 0 || seen.token >= std::ssize(logits)) continue;
    adjusted[seen.token] = penalized(logits[seen.token], request.settings, seen);
  }
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (!mask_allows(request, op.masks, token)) adjusted[token] = -kInfinity;
  }
  return std::ranges::max(adjusted) == -kInfinity ? kNoToken : draw(adjusted, request);
}

RankedSample sample_row(std::span<const float> logits, const SampleRequest& request, const Sampling& op) {
  constexpr RankedSample kNoSample{{kNoToken, std::numeric_limits<float>::quiet_NaN(), kNoToken}};
  const int32_t argmax = likeliest(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - logits[argmax]);
  // Exactly if a logit is NaN or +infinity, or all are -infinity.
  if (std::isnan(total)) return kNoSample;
  const int32_t chosen = choose(logits, request, op);
  if (chosen < 0 || chosen >= std::ssize(logits)) return kNoSample;
  const auto logprob = [&](int32_t token) {
    return static_cast<float>(double{logits[token]} - logits[argmax] - std::log(total));
  };
  RankedSample result{{chosen, logprob(chosen), argmax}};
  if (request.ranked) {
    std::ranges::transform(reference::likeliest_tokens(logits, kMaxAlternatives), result.alternatives.begin(),
                           [&](int32_t token) { return TokenLogprob{token, logprob(token)}; });
  }
  return result;
}

}  // namespace

std::vector<int32_t> reference::likeliest_tokens(std::span<const float> logits, int count) {
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto end = tokens.begin() + std::min<ptrdiff_t>(count, std::ssize(logits));
  std::ranges::partial_sort(tokens, end, [&](int32_t left, int32_t right) {
    return logits[left] > logits[right] || (logits[left] == logits[right] && left < right);
  });
  return {tokens.begin(), end};
}

void ReferenceBackend::sample(const Sampling& op) {
  note_kernel("sample");
  for_each(static_cast<int>(op.requests.size()), [&](int row) {
    const RankedSample result = sample_row(op.logits.row(row), op.requests[row], op);
    op.put(row, result.sample);
    if (op.ranks(row)) op.ranked[row].alternatives = result.alternatives;
  });
}

}  // namespace volley
