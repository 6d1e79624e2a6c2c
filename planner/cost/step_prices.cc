#include "planner/cost/step_prices.h"

#include <algorithm>

#include "kernels/gemv_shape.h"
#include "planner/search/fixed_placement.h"

namespace volley {
namespace {

// A CPU is short of arithmetic, so a further row costs about what a prompt's does: 1.4 to 1.8 times, in three models.
constexpr double kCpuRowFactor = 1.6;

}  // namespace

StepPrices::StepPrices(const ModelSpec& model, const Settings& settings, const Plan& plan, const RequestShape& requests)
    : costs_(step_costs(model, plan,
                        std::min(requests.prompt_tokens + requests.answer_tokens / 2, plan.limits().context))),
      sequence_(costs_.model[Scale::kSequence]) {
  FixedPlacement fixed = placement_of(plan, settings);
  fixed.settings.sequences = 1;
  const auto predict = [&](int context) {
    fixed.settings.context = std::min(context, plan.limits().context);
    fixed.settings.chunk = std::min(context, plan.limits().rows);
    return place_stages(model, fixed.settings, fixed.devices, fixed.stages).predicted;
  };
  const auto attention_up_to = [&](int tokens) { return tokens > 0 ? predict(tokens).prefill[Part::kAttention] : 0; };

  attention_of_prompt_row_ = (attention_up_to(requests.prompt_tokens) - attention_up_to(requests.cached_tokens)) /
                             (requests.prompt_tokens - requests.cached_tokens);
  const int longest = std::min(plan.limits().rows, plan.limits().context);
  for (int rows = kFewRows; chunks_.empty() || chunks_.back().rows < longest; rows *= 2) {
    const Times times = predict(std::min(rows, longest)).prefill;
    chunks_.push_back({std::min(rows, longest), times.total() - times[Part::kAttention]});
  }
  if (plan.ranks.front().device.spec.gpu()) return;
  const double row = kCpuRowFactor * chunks_.back().seconds / chunks_.back().rows;
  const Times token = predict(requests.prompt_tokens + requests.answer_tokens / 2).decode;
  sequence_ = token[Part::kAttention] + token[Part::kRecurrence];
  costs_.model[Scale::kBatch] += costs_.model[Scale::kRow] - row - token[Part::kAttention];
  costs_.model[Scale::kRow] = row;
  costs_.model[Scale::kSequence] = token[Part::kAttention];
}

double StepPrices::chunk_seconds(int rows) const {
  const auto above = std::ranges::lower_bound(chunks_, rows, {}, &Chunk::rows);
  if (above == chunks_.begin()) return above->seconds;
  const Chunk& below = above[-1];
  if (above == chunks_.end()) return below.seconds * rows / below.rows;
  return below.seconds + (above->seconds - below.seconds) * (rows - below.rows) / (above->rows - below.rows);
}

double StepPrices::seconds(const StepContents& step) const {
  // A few rows of a prompt take the kernels of a window of guesses.
  if (step.prompt_rows == 0 || step.rows <= kFewRows)
    return costs_.seconds({step.sequences, step.rows, step.draft_passes});
  const double drafts = costs_.seconds({step.sequences, step.sequences, step.draft_passes}) -
                        costs_.seconds({step.sequences, step.sequences});
  return chunk_seconds(step.rows) + step.sequences * sequence_ + drafts + step.prompt_rows * attention_of_prompt_row_;
}

int paced_rows(const ModelSpec& model, const Plan& plan, double seconds) {
  constexpr int kLongPrompt = 32768;
  constexpr double kHopelessFactor = 4;
  // The step also holds the streams' rows and their drafts, and a real text uses the experts unevenly.
  constexpr double kShareOfPause = 0.6;
  const StepLimits& limits = plan.limits();
  const StepPrices prices(model, {}, plan,
                          {.prompt_tokens = std::min(limits.context, kLongPrompt), .answer_tokens = 0});
  const auto time_of = [&](int rows) { return prices.seconds({.rows = rows, .prompt_rows = rows, .sequences = 1}); };
  const double slowest_row = 2 * time_of(limits.rows) / limits.rows;
  int rows = limits.rows;
  while (time_of(rows) > kShareOfPause * seconds) {
    const int fewer = (rows - 1) / kFewRows * kFewRows;
    if (fewer == 0 || time_of(fewer) > slowest_row * fewer) break;
    rows = fewer;
  }
  return time_of(rows) > kHopelessFactor * seconds ? limits.rows : rows;
}

}  // namespace volley
