#pragma once

#include <cstddef>

#include "planner/model_spec.h"
#include "planner/stage_memory.h"

namespace volley {

// The memory that a stage's blocks use in turn, so that it is as large as the hungriest needs and not their sum.
struct StageTemporaries {
  size_t mixer = 0;
  size_t workspace = 0;

  friend bool operator==(const StageTemporaries&, const StageTemporaries&) = default;
};

// Both are multiples of the carver's alignment.
StageTemporaries stage_temporaries(const ModelSpec& model, const StageShard& shard);

}  // namespace volley
