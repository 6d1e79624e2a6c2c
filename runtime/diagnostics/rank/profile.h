#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "planner/cost/costs.h"

namespace volley {

struct KernelProfile {
  std::string name;
  int launches = 0;
  double seconds = 0;
};

// One class of kernels in a decode step.
struct ClassProfile {
  std::string_view name;
  int launches = 0;
  double seconds = 0;
  double bytes = 0;                    // of weights, state and KV
  std::vector<KernelProfile> kernels;  // in the order of their first launches
};

// Sorts a whole step's launches into the planner's parts, and "other". GEMMs from launch `first_of_head` on are the LM
// head's. `work` is what decode_work gives.
std::vector<ClassProfile> profile_by_class(std::span<const LaunchTime> launches, int first_of_head, const ByCost& work);

}  // namespace volley
