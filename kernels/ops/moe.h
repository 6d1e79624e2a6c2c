#pragma once

#include <cstdint>
#include <span>

#include "base/rows.h"
#include "kernels/formats/expert.h"
#include "kernels/ops/dense.h"

namespace volley {

// In a slot table: a valid expert that is not resident. It counts as a miss, and without a MissPath adds zero.
inline constexpr int32_t kAbsentExpert = -1;

struct Route {
  int32_t expert;
  int32_t slot;  // of the pool, or kAbsentExpert
  float weight;
};

struct MoeShape {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxTopK = 16;

  int hidden = 0;
  int experts = 0;
  int top_k = 0;
  int width = 0;            // of a routed expert
  int shared_width = 0;     // 0 for no shared expert
  bool renormalize = true;  // softmax over the chosen experts, not over all
};

struct MoeWeights {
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

// Steers a benchmark's random routers, so that they have the locality of a trained model's.
struct RouteScript {
  static constexpr float kFavour = 64;  // added to the logits of a row's experts

  Rows<const int16_t> tokens;  // top_k distinct experts for each row of the step; empty for no script

  constexpr const int16_t* experts(int row) const { return tokens[row % tokens.rows]; }
};

struct MissPath;

// Routes each row to its top_k experts, best first and ties to the lower id, and sums them in that order; then adds
// sigmoid(shared_gate * x) times the shared expert. A row of NaNs gives NaNs and disturbs no other row.
struct Moe {
  MoeShape shape;
  MoeWeights weights;
  ExpertCounters counters;
  Rows<const float> x;
  Rows<float> out;
  const MissPath* misses = nullptr;  // in host memory, and read during the call; for up to kMaxMissRows
  RouteScript script;
  // The weights of the next linear layer, if they are known. A back end may prefetch some of them.
  std::span<const Matrix> upcoming;
};

}  // namespace volley
