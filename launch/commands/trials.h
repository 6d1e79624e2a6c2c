#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/cost/step_costs.h"

// The generated settings that a calibration times.
namespace volley {

// The numbers are upper limits: a device or a shape may allow less.
struct Trial {
  const char* experts;
  WeightSettings weights;
  int layers;
  int shard;
  int context;
  int chunk;
  const char* dense = "bf16";
  int sequences = 1;             // with more, a GPU's steps of several rows are timed too
  const char* family = nullptr;  // a built-in shape, in place of the one that was asked for
};

std::span<const Trial> calibration_trials();

struct TrialPlans {
  ModelSpec model;
  Plan plan;
  std::string name;
  std::optional<Plan> crowded;  // for steps of several sequences
};

// With as many of the trial's layers as the device holds.
std::optional<TrialPlans> plan_trial(ModelSpec model, const Trial& trial, const RankDevice& device);

struct Prompts {
  int count;
  int tokens;  // of each
};

// What is timed with one of those plans, besides a whole request.
std::vector<Prompts> prompts_to_time(const Plan& plan);
std::vector<DecodeStep> steps_to_time(const Plan& plan);
// With the first drafts, if the plan makes any.
ByCost prompts_work(const ModelSpec& model, const StageMemory& memory, const Plan& plan, Prompts prompts);

}  // namespace volley
