#pragma once

#include <array>
#include <vector>

#include "planner/cost/work.h"
#include "planner/plan.h"

namespace volley {

// A step without prompts.
struct DecodeStep {
  int sequences = 1;
  int rows = 1;  // with the guesses that they verify
  int draft_passes = 0;
};

// The seconds that one pass, through the model or through its MTP head, takes for each unit of every scale.
struct PassCosts {
  std::array<double, kScales> seconds{};

  constexpr double& operator[](Scale scale) { return seconds[static_cast<size_t>(scale)]; }
};

// The predicted time of any decode step of a plan, summed over its stages.
struct StepCosts {
  PassCosts model;
  PassCosts draft;
  MoeShape moe;
  Routing routing = Routing::kUsual;
  std::vector<MissModel> caches;  // of the stages that have one

  // How many units of `scale` a pass through the model has.
  double units(Scale scale, int sequences, int rows) const;
  double seconds(const DecodeStep& step) const;
  double drafting_seconds(int sequences, int passes) const;
  // What the caches add to a step whose other work takes `busy` seconds.
  double miss_seconds(StepRows step, double busy) const;
};

// With `context` tokens behind each sequence.
StepCosts step_costs(const ModelSpec& model, const Plan& plan, int context, Routing routing = Routing::kUsual);

// What a rank does in `step`, if its rows are unrelated.
ByCost step_work(const ModelSpec& model, const StageMemory& memory, int context, const DecodeStep& step);

}  // namespace volley
