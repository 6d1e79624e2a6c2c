#pragma once

#include "kernels/ops/expert_misses.h"
#include "planner/cost/routing.h"

namespace volley {

// What a stage that caches its experts waits for the absent ones. docs/cache.md says how it gets them.
struct MissModel {
  int layers = 0;
  double resident = 1;  // the share of the experts
  double hit_rate = 1;  // of a lone request
  MissCosts costs;
  double host_in_batch = 0;  // for a route in a step of several rows
  double launch_seconds = 0;
  double disk_seconds = 0;  // that the disk adds to an average absent expert: of a lone row, and of a long step
  double streamed_disk_seconds = 0;

  // For one step, whose other work takes `busy` seconds.
  double seconds(const MoeShape& moe, Routing routing, StepRows step, double busy) const;
};

}  // namespace volley
