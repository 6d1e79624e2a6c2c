#include "runtime/engine/scheduler/seen_tokens.h"

#include <algorithm>

namespace volley {

SeenTokens::SeenTokens(const SamplingSettings& settings, std::span<const int32_t> prompt)
    : needed_(settings.penalizes()) {
  if (settings.repetition_penalty == 1) return;
  std::vector<int32_t> sorted(prompt.begin(), prompt.end());
  std::ranges::sort(sorted);
  for (const int32_t token : sorted) {
    if (tokens_.empty() || tokens_.back().token != token) tokens_.push_back({token, 0});
  }
}

void SeenTokens::add_generated(int32_t token) {
  if (!needed_) return;
  auto place = std::ranges::lower_bound(tokens_, token, {}, &SeenToken::token);
  if (place == tokens_.end() || place->token != token) place = tokens_.insert(place, {token, 0});
  ++place->times_generated;
}

}  // namespace volley
