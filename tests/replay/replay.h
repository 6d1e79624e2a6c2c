#pragma once

#include <cstdint>
#include <vector>

#include "base/deadline.h"
#include "tests/replay/trace.h"

namespace volley {

enum class Policy : uint8_t {
  kFixed,       // the hottest of the history
  kLru,         // one list over all layers
  kEvenShares,  // CachePolicy alone
  kRebalanced,  // CachePolicy under a Coordinator
  kOptimum,     // knows the future, and keeps what is needed soonest (Belady's rule)
};

enum class Miss : uint8_t {
  kCopied,    // to the device, so that if it is admitted it hits in the next step
  kComputed,  // on the host: an admitted expert is uploaded during the next step, and hits in the one after
};

struct Replay {
  int routes_per_token = 0;
  std::vector<int> hits;  // of each token
  int admissions = 0;
  std::vector<Seconds> deciding;  // what CachePolicy took for each token

  double hit_rate(int first, int count) const;
  double hit_rate() const { return hit_rate(0, static_cast<int>(hits.size())); }
  double admissions_per_token() const { return admissions / static_cast<double>(hits.size()); }
};

// One token a step. Every policy starts with the `slots_per_layer` hottest experts of each layer.
Replay replay(const Workload& workload, Policy policy, int slots_per_layer, Miss miss = Miss::kCopied);

}  // namespace volley
