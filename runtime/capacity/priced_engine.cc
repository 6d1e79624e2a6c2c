#include "runtime/capacity/priced_engine.h"

#include <algorithm>

#include "base/random.h"

namespace volley {
namespace {

StepContents contents_of(const Step& step) {
  StepContents contents{.rows = static_cast<int>(step.rows.size()),
                        .sequences = static_cast<int>(step.segments.size())};
  for (const Segment& segment : step.segments) {
    if (segment.tentative != 0 || segment.rows == 1) continue;
    contents.prompt_rows += segment.rows;
    ++contents.prompts;
  }
  for (const DraftRequest& asked : step.drafts) contents.draft_passes = std::max(contents.draft_passes, asked.count);
  return contents;
}

}  // namespace

PricedEngine::PricedEngine(const ModelSpec& model, Plan plan, const StepPrices& prices, double acceptance)
    : model_(model), plan_(std::move(plan)), prices_(prices), acceptance_(acceptance), stage_free_at_(plan_.pp) {
  // Random tokens never repeat, so searching them would only take time.
  for (RankPlan& rank : plan_.ranks) rank.shard.lookup = 0;
}

int32_t PricedEngine::token_after(const SampleRequest& request, int further) const {
  return static_cast<int32_t>(random_bits(request.settings.seed, request.position + further) % model_.vocabulary);
}

std::vector<int32_t> PricedEngine::drafts_for(const Step& step, const DraftRequest& asked) const {
  const Segment& segment = step.segments[asked.segment];
  int output = asked.first_output;
  for (int row = step.output_rows[output] + 1;
       row < segment.first_row + segment.rows && step.rows[row].token == token_after(step.requests[output], 0); ++row) {
    ++output;
  }
  const SampleRequest& last = step.requests[output];
  std::vector<int32_t> drafts;
  for (int further = 1; further <= asked.count; ++further) {
    const uint64_t luck = random_bits(random_bits(~last.settings.seed, last.position), further);
    const bool right = static_cast<double>(luck >> 11) * 0x1p-53 < acceptance_;
    drafts.push_back((token_after(last, further) + (right ? 0 : 1)) % model_.vocabulary);
  }
  return drafts;
}

void PricedEngine::submit(const Step& step) {
  const double seconds = prices_.seconds(contents_of(step));
  double time = now_;
  for (int stage = 0; stage < plan_.pp; ++stage) {
    const double share =
        plan_.ranks[static_cast<size_t>(stage) * plan_.tp].decode_seconds / plan_.predicted.decode.total();
    time = stage_free_at_[stage] = std::max(time, stage_free_at_[stage]) + share * seconds;
  }
  StepResult& result = in_flight_.emplace_back(time, StepResult()).second;
  for (const SampleRequest& request : step.requests) result.samples.push_back({.token = token_after(request, 0)});
  for (const DraftRequest& asked : step.drafts) result.drafts.push_back(drafts_for(step, asked));
}

StepResult PricedEngine::collect() {
  auto [time, result] = std::move(in_flight_.front());
  in_flight_.pop_front();
  now_ = time;
  return std::move(result);
}

}  // namespace volley
