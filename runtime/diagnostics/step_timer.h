#pragma once

#include <vector>

#include "planner/cost/step_costs.h"
#include "runtime/engine/engine.h"

namespace volley {

// Times single decode steps on an engine, without a scheduler. Each time is a median, in seconds.
class StepTimer {
 public:
  // The tokens that decode steps may add to a sequence, over all calls.
  static constexpr int kRoom = 128;

  StepTimer(Engine& engine, const SamplingSettings& sampling) : engine_(engine), sampling_(sampling) {}

  // The sequences have nearly a full context behind them, and the guesses are divided evenly among them.
  double time_decode(const DecodeStep& shape);

 private:
  Sequence new_sequence(int slot, int tokens);
  int32_t next_token();
  void fill_sequences();

  Engine& engine_;
  SamplingSettings sampling_;
  std::vector<Sequence> sequences_;
  uint64_t drawn_ = 0;
};

}  // namespace volley
