#include "planner/cost/step_prices.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/gemv_shape.h"
#include "planner/search/fixed_placement.h"

namespace volley {
namespace {

// A CPU is short of arithmetic, so a further row costs about what a prompt's does: 1.4 to 1.8 times, in three models.
constexpr double kCpuRowFactor = 1.6;

// The rows on both sides of each place where a chunk's tiles, or its kernels, may change. Past the first thousand a
// tile counts for little.
std::set<int> turning_points(int longest) {
  std::set<int> points{std::min(kFewRows, longest), longest};
  for (int rows = 32; rows < longest; rows += rows < kLargeTileRows ? 32 : rows < 1024 ? kLargeTileRows : rows)
    points.insert({rows, rows + 1});
  return points;
}

}  // namespace

StepPrices::StepPrices(const ModelSpec& model, const Settings& settings, const Plan& plan, const RequestShape& requests,
                       Routing routing)
    : costs_(step_costs(model, plan,
                        std::min(requests.prompt_tokens + requests.answer_tokens / 2, plan.limits().context), routing)),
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
  for (int rows = kFewRows; transfers_.points.empty() || transfers_.points.back().first < longest; rows *= 2) {
    const Times times = plan.ranks.size() > 1 ? predict(std::min(rows, longest)).prefill : Times();
    transfers_.points.emplace_back(std::min(rows, longest), times[Part::kCollectives] + times[Part::kHops]);
  }
  for (const int rows : turning_points(longest)) kernels_.points.emplace_back(rows, 0);
  for (size_t first = 0; first < plan.ranks.size(); first += plan.tp) {
    Arena counting;
    const StageMemory memory = lay_out_stage(model, plan.ranks[first].shard, counting);
    for (auto& [rows, seconds] : kernels_.points) {
      const Times times = time_work(prefill_work(memory, rows, rows), plan.ranks[first].device.spec).prefill;
      seconds += times.total() - times[Part::kAttention];
    }
  }
  if (plan.ranks.front().device.spec.gpu()) return;
  const double row = kCpuRowFactor * (kernels_.at(longest) + transfers_.at(longest)) / longest;
  const Times token = predict(requests.prompt_tokens + requests.answer_tokens / 2).decode;
  sequence_ = token[Part::kAttention] + token[Part::kRecurrence];
  costs_.model[Scale::kBatch] += costs_.model[Scale::kRow] - row - token[Part::kAttention];
  costs_.model[Scale::kRow] = row;
  costs_.model[Scale::kSequence] = token[Part::kAttention];
}

double StepPrices::Curve::at(int rows) const {
  const auto above = std::ranges::lower_bound(points, rows, {}, &std::pair<int, double>::first);
  if (above == points.begin()) return above->second;
  const auto [fewer, seconds] = above[-1];
  if (above == points.end()) return seconds * rows / fewer;
  return std::lerp(seconds, above->second, static_cast<double>(rows - fewer) / (above->first - fewer));
}

double StepPrices::seconds(const StepContents& step) const {
  // A few rows of a prompt take the kernels of a window of guesses.
  if (step.prompt_rows == 0 || step.rows <= kFewRows)
    return costs_.seconds({step.sequences, step.rows, step.draft_passes});
  const double busy = kernels_.at(step.rows) + transfers_.at(step.rows) + (step.sequences - step.prompts) * sequence_ +
                      (step.prompts - 1) * costs_.model.seconds[static_cast<size_t>(Scale::kFurtherPrompt)] +
                      step.prompt_rows * attention_of_prompt_row_;
  return busy + costs_.miss_seconds({step.sequences, step.rows, /*prompts=*/true}, busy) +
         costs_.drafting_seconds(step.sequences, step.draft_passes);
}

double prefill_seconds(const ModelSpec& model, const Plan& plan, int prompts, int tokens, Routing routing) {
  const StepPrices prices(model, {}, plan, {.prompt_tokens = tokens, .answer_tokens = 0}, routing);
  double seconds = 0;
  int chunks = 0;
  for (int first = 0; first < prompts * tokens; first += plan.limits().rows, ++chunks) {
    const int rows = std::min(plan.limits().rows, prompts * tokens - first);
    const int own = (first + rows - 1) / tokens - first / tokens + 1;
    const int drafts = (first + rows) / tokens > first / tokens ? plan.drafts() : 0;
    seconds +=
        prices.seconds({.rows = rows, .prompt_rows = rows, .sequences = own, .draft_passes = drafts, .prompts = own});
  }
  // The stages work on successive chunks at once.
  return seconds * (chunks + plan.pp - 1) / (chunks * plan.pp);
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
