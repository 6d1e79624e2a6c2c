#pragma once

#include <cstdint>
#include <span>

#include "base/rows.h"
#include "kernels/formats/expert.h"
#include "kernels/ops/dense.h"

namespace volley {

// In a slot table: a valid expert that is not resident. It adds zero to the output and counts as a miss.
inline constexpr int32_t kAbsentExpert = -1;

struct MixtureShape {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxTopK = 16;

  int hidden = 0;
  int experts = 0;
  int top_k = 0;
  int width = 0;            // of a routed expert
  int shared_width = 0;     // 0 for no shared expert
  bool renormalize = true;  // softmax over the chosen experts, not over all
};

struct MixtureWeights {
  Matrix router;  // [experts, hidden]
  FeedForwardWeights shared;
  Matrix shared_gate;  // [1, hidden]
  ExpertPool pool;
  std::span<int32_t> slots;  // expert -> slot of the pool
};

// Running totals that the operator adds to.
struct ExpertCounters {
  std::span<uint64_t> uses;  // [experts], resident or not
  uint64_t* misses = nullptr;
};

// Routes each row to its top_k experts, best first and ties to the lower id, and sums them in that order; then adds
// sigmoid(shared_gate * x) times the shared expert. A row of NaNs gives NaNs and disturbs no other row.
struct Mixture {
  MixtureShape shape;
  MixtureWeights weights;
  ExpertCounters counters;
  Rows<const float> x;
  Rows<float> out;
};

}  // namespace volley
