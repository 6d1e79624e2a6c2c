#include "planner/cost/step_costs.h"

#include <algorithm>

#include "kernels/gemv_shape.h"
#include "planner/cost/traffic.h"
#include "planner/cost/work.h"

namespace volley {
namespace {

using enum Scale;

// Estimates for a CPU, as shares of a token's time.
constexpr double kCpuRow = 0.35;
constexpr double kCpuDraft = 0.1;

void add_work(const ByCost& work, const DeviceSpec& device, PassCosts& pass) {
  for (const Cost cost : kAllCosts) {
    pass[info(cost).scale] += device.seconds(cost, work[cost]);
  }
}

// The time for which a step of `rows` rows waits for links.
double transfers(const ModelSpec& model, const Plan& plan, int rows) {
  double seconds = 0;
  for (size_t first = 0; first < plan.ranks.size(); first += plan.tp) {
    std::vector<RankDevice> group;
    for (const RankPlan& rank : std::span(plan.ranks).subspan(first, plan.tp)) group.push_back(rank.device);
    if (first > 0) seconds += hop_seconds(model, plan.tp, plan.ranks[first - plan.tp].device, group.front(), rows);
    if (plan.tp == 1) continue;
    const Range layers = plan.ranks[first].shard.layers;
    for (int layer = layers.first; layer < layers.end(); ++layer) {
      seconds += decode_sum_seconds(model, layer, slowest_link(group), plan.tp, rows);
    }
  }
  return seconds;
}

void add_transfers(const ModelSpec& model, const Plan& plan, PassCosts& pass) {
  const auto add_line = [&](Scale fixed, Scale of_row, int low, int high) {
    const double at_low = transfers(model, plan, low);
    const double slope = (transfers(model, plan, high) - at_low) / (high - low);
    pass[fixed] += at_low - low * slope;
    pass[of_row] += slope;
    return slope;
  };
  pass[kOneRow] += transfers(model, plan, 1);
  add_line(kFew, kFewRow, 2, kFewRows);
  pass[kFurtherRow] += add_line(kMany, kManyRow, kFewRows + 1, kLargeTileRows);
}

double pass_seconds(const StepCosts& costs, const PassCosts& pass, int sequences, int rows) {
  double total = 0;
  for (size_t index = 0; index < kScales; ++index)
    total += pass.seconds[index] * costs.units(static_cast<Scale>(index), sequences, rows);
  return total;
}

}  // namespace

double StepCosts::units(Scale scale, int sequences, int rows) const {
  if (rows == 1) return scale == kOneRow ? 1 : 0;
  const bool few = rows <= kFewRows;
  switch (scale) {
    case kOneRow:
    case kPrefill:
    case kFurtherPrompt:
      return 0;
    case kBatch:
      return 1;
    case kRow:
      return rows;
    case kSequence:
      return sequences;
    case kGuess:
      return rows - sequences;
    case kWindow:
      return std::min(rows - sequences, sequences);
    case kFew:
      return few ? 1 : 0;
    case kFewRow:
      return few ? rows : 0;
    case kNinthRow:
      return few && rows > kFewRows / 2 ? 1 : 0;
    case kMany:
      return few ? 0 : 1;
    case kManyRow:
      return few ? 0 : std::min(rows, kLargeTileRows);
    case kFurtherRow:
      return std::max(rows - kLargeTileRows, 0);
    case kExpert:
      return used_experts(moe, routing, {sequences, rows});
  }
  return 0;
}

double StepCosts::seconds(const DecodeStep& step) const {
  const double busy = pass_seconds(*this, model, step.sequences, step.rows);
  return busy + miss_seconds({step.sequences, step.rows}, busy) + drafting_seconds(step.sequences, step.draft_passes);
}

double StepCosts::drafting_seconds(int sequences, int passes) const {
  return passes == 0 ? 0 : passes * pass_seconds(*this, draft, sequences, sequences);
}

double StepCosts::miss_seconds(StepRows step, double busy) const {
  double total = 0;
  for (const MissModel& cache : caches)
    total += cache.seconds(moe, routing, step, busy / static_cast<double>(caches.size()));
  return total;
}

StepCosts step_costs(const ModelSpec& model, const Plan& plan, int context, Routing routing) {
  StepCosts costs{.moe = model.moe, .routing = routing};
  for (size_t first = 0; first < plan.ranks.size(); first += plan.tp) {
    const RankPlan& rank = plan.ranks[first];
    Arena counting;
    const StageMemory memory = lay_out_stage(model, rank.shard, counting);
    add_work(decode_work(memory, {.context = context - 1}), rank.device.spec, costs.model);
    add_work(draft_work(memory, context - 1), rank.device.spec, costs.draft);
    if (rank.misses) costs.caches.push_back(*rank.misses);
  }
  if (!plan.ranks.front().device.spec.gpu()) {
    const double token = costs.model[kOneRow];
    costs.model = costs.draft = {};
    costs.model[kOneRow] = token;
    costs.model[kBatch] = (1 - kCpuRow) * token;
    costs.model[kRow] = kCpuRow * token;
    costs.draft[kOneRow] = costs.draft[kBatch] = kCpuDraft * token;
  }
  add_transfers(model, plan, costs.model);
  return costs;
}

ByCost step_work(const ModelSpec& model, const StageMemory& memory, int context, const DecodeStep& step) {
  const StepCosts unrelated{.moe = model.moe, .routing = Routing::kEven};
  const ByCost of_model = decode_work(memory, {.context = context - 1});
  const ByCost of_draft = draft_work(memory, context - 1);
  ByCost work;
  for (const Cost cost : kAllCosts) {
    const Scale scale = info(cost).scale;
    work[cost] = of_model[cost] * unrelated.units(scale, step.sequences, step.rows) +
                 step.draft_passes * of_draft[cost] * unrelated.units(scale, step.sequences, step.sequences);
  }
  return work;
}

}  // namespace volley
