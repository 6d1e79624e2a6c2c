#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "planner/ledger.h"
#include "planner/model_spec.h"
#include "planner/settings.h"
#include "planner/stage_memory.h"

namespace volley {

// Where one rank could run. Ranks that share a GPU, or a host's RAM, each have an entry with their part of it.
struct RankDevice {
  std::string host;
  std::string name;
  size_t capacity_bytes = 0;  // for the arena: what is free, less the reserve, and within --device-memory
};

struct RankPlan {
  RankDevice device;
  int stage = 0;
  StageShard shard;
  Ledger ledger;
  int expert_slots = 0;
};

struct Plan {
  int tp = 1;
  int pp = 1;
  std::vector<RankPlan> ranks;  // rank = stage * tp + tp_rank

  const StepLimits& limits() const { return ranks.front().shard.limits; }
};

// The TP degrees that the model's shapes and formats allow, rising.
std::vector<int> valid_tp_degrees(const ModelSpec& model, const WeightSettings& weights);

// Checks the settings that need no hardware. BadInput says why one cannot be honoured and what would be valid.
void check_settings(const ModelSpec& model, const Settings& settings);

// Uses every device, in order, and cuts the layers so that the fullest device is as empty as possible.
// BadInput as check_settings, or if tp x pp is not the number of devices. DoesNotFit names the device, the need, the
// capacity and the largest items.
Plan make_plan(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices);

// How many of `devices`, from the first, a job should use when the user did not say: the fewest that hold the model.
// Refuses as make_plan does on all of them.
int choose_rank_count(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices);

}  // namespace volley
