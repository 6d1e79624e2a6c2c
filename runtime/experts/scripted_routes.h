#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "model/memory/stage_memory.h"
#include "runtime/experts/generated_routes.h"

namespace volley {

// Generated routes, through which each of a benchmark's sequences advances. Those of one step are on the device, where
// they take up to 20 MiB of the reserve.
class ScriptedRoutes {
 public:
  // Gives each MoE layer of the stage its script, so it must be made before the CUDA graphs.
  ScriptedRoutes(StageMemory& memory, const StageShard& shard, Locality locality, Backend& backend);

  Locality locality() const { return locality_; }
  void begin_step(std::span<const Segment> segments);

 private:
  Backend& backend_;
  Locality locality_;
  std::vector<int16_t> routes_;  // [tokens, layers * top_k]
  std::vector<int> next_token_;  // of each state slot
  DeviceMemory memory_;
  Rows<int16_t> of_step_;
};

}  // namespace volley
