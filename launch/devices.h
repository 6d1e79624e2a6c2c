#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "launch/options.h"
#include "parallel/world.h"
#include "planner/plan.h"

namespace volley {

// The user's choice, or a GPU if there is one. It explains a choice of the CPU, and refuses cuda without a GPU.
DeviceKind choose_device(const Options& options);

// The ranks that a job on this host should have. It refuses what cannot fit, as far as that shows before they start.
int choose_local_ranks(const ModelSpec& model, const Options& options);

// BadInput if the flags ask for another number of ranks.
void check_rank_count(const Options& options, int ranks);

struct OwnDevice {
  std::unique_ptr<Backend> backend;
  int threads = 1;
  std::vector<RankDevice> of_all_ranks;
};

// On all ranks together.
OwnDevice open_device(World& world, const Options& options);

}  // namespace volley
