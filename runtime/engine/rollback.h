#pragma once

#include <vector>

#include "kernels/backend.h"
#include "runtime/engine/step.h"

namespace volley {

// Applies the accepted rows of a speculative window to DeltaNet's matrices, once the slot's next segment shows how many
// were accepted. No other state needs this: it is indexed by position, so a rejected row is simply overwritten.
class Rollback {
 public:
  // `memory` and `backend` must outlive it.
  Rollback(const StageMemory& memory, const StageShard& shard, Backend& backend);

  // Call it after the step's copies, and before its rows.
  void settle(const Step& step);
  // It belongs to the slot's state, so it is parked and restored with it.
  Range& window(int slot) { return windows_[slot]; }

 private:
  const StageMemory& memory_;
  Backend& backend_;
  std::vector<Range> windows_;  // for each slot, the positions that are not yet accepted or rejected
  DeltaNetShape shape_;
  std::vector<DeltaNetLayer> layers_;
};

}  // namespace volley
