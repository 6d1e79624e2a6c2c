#include "tests/replay/replay.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "runtime/experts/cache_policy.h"
#include "runtime/experts/coordinator.h"

namespace volley {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();

// Which experts a device holds, and the count of hits, which no policy keeps for itself.
class Device {
 public:
  Device(const Trace& trace, Miss miss, std::span<const Admission> warm)
      : trace_(trace),
        delay_(miss == Miss::kCopied ? 1 : 2),
        usable_from_(trace.layers * trace.experts, kNever),
        result_{trace.layers * trace.top_k} {
    for (const Admission& admission : warm) usable_from_[index_of(admission.expert)] = 0;
  }

  int index_of(ExpertId id) const { return id.layer * trace_.experts + id.expert; }
  bool holds(int index) const { return usable_from_[index] != kNever; }

  // The indices of the token's experts.
  std::vector<int> routes_of(int token) const {
    std::vector<int> indices;
    for (int layer = 0; layer < trace_.layers; ++layer) {
      for (const int16_t expert : trace_.of(token, layer)) indices.push_back(index_of({layer, expert}));
    }
    return indices;
  }

  void run(int token) {
    const auto usable = [&](int index) { return usable_from_[index] <= token; };
    result_.hits.push_back(static_cast<int>(std::ranges::count_if(routes_of(token), usable)));
  }
  void admit(int index, int token) {
    usable_from_[index] = token + delay_;
    ++result_.admissions;
  }
  void evict(int index) { usable_from_[index] = kNever; }

  Replay& result() { return result_; }

 private:
  const Trace& trace_;
  int delay_;
  std::vector<int> usable_from_;
  Replay result_;
};

// After each token, keeps the experts of the highest keys among those held and those used. A use sets the key from
// `key_after`, which is [tokens, layers, top_k].
void keep_highest(const Trace& trace, std::vector<int> keys, std::span<const int> key_after, Device& device) {
  std::set<std::pair<int, int>> kept;
  for (int index = 0; index < std::ssize(keys); ++index) {
    if (device.holds(index)) kept.emplace(keys[index], index);
  }
  const size_t slots = kept.size();
  for (int token = 0, route = 0; token < trace.tokens(); ++token) {
    device.run(token);
    const std::vector<int> used = device.routes_of(token);
    for (const int index : used) {
      kept.erase({keys[index], index});
      kept.emplace(keys[index] = key_after[route++], index);
    }
    for (; kept.size() > slots; kept.erase(kept.begin())) device.evict(kept.begin()->second);
    for (const int index : used) {
      if (!device.holds(index) && kept.contains({keys[index], index})) device.admit(index, token);
    }
  }
}

void replay_lru(const Trace& trace, std::span<const uint64_t> heat, Device& device) {
  // The coldest of the warm start leave first.
  std::vector<int> keys(heat.begin(), heat.end());
  std::vector<int> key_after(trace.routes.size());
  const int start = std::ranges::max(keys) + 1;
  for (int route = 0; route < std::ssize(key_after); ++route) {
    key_after[route] = start + route / (trace.layers * trace.top_k);
  }
  keep_highest(trace, std::move(keys), key_after, device);
}

void replay_optimum(const Trace& trace, Device& device) {
  std::vector<int> keys(trace.layers * trace.experts, -kNever);
  std::vector<int> key_after(trace.routes.size());
  for (int route = static_cast<int>(key_after.size()) - 1; route >= 0; --route) {
    const int index = device.index_of({route / trace.top_k % trace.layers, trace.routes[route]});
    key_after[route] = std::exchange(keys[index], -(route / (trace.layers * trace.top_k)));
  }
  keep_highest(trace, std::move(keys), key_after, device);
}

void replay_policy(const Trace& trace, CachePolicy& policy, bool rebalance, Miss miss, Device& device) {
  Coordinator coordinator({policy.shape()}, 1);
  std::vector<ExpertUse> uses;
  for (int token = 0; token < trace.tokens(); ++token) {
    for (const Placement& placement : coordinator.take_placements()) policy.set_shares(placement.slots_of_layer);
    device.run(token);
    const auto start = std::chrono::steady_clock::now();
    for (int layer = 0; layer < trace.layers; ++layer) {
      uses.clear();
      for (const int16_t expert : trace.of(token, layer)) {
        uses.push_back({expert, 1, miss == Miss::kCopied && !device.holds(device.index_of({layer, expert}))});
      }
      policy.observe(layer, uses, 1);
    }
    const std::vector<Admission> admissions = policy.decide(miss == Miss::kCopied ? 0 : kNever);
    device.result().deciding.emplace_back(std::chrono::steady_clock::now() - start);
    for (const Admission& admission : admissions) {
      if (admission.victim) device.evict(device.index_of(*admission.victim));
      device.admit(device.index_of(admission.expert), token);
    }
    if (rebalance && (token + 1) % kStepsPerReport == 0) {
      const uint64_t steps = token + 1;
      const uint64_t hits = std::reduce(device.result().hits.begin(), device.result().hits.end());
      coordinator.receive({.steps = steps,
                           .hits = hits,
                           .misses = steps * trace.layers * trace.top_k - hits,
                           .residents = policy.residents(),
                           .uses = {policy.uses().begin(), policy.uses().end()}});
    }
  }
}

}  // namespace

double Replay::hit_rate(int first, int count) const {
  return std::reduce(hits.begin() + first, hits.begin() + first + count, 0.0) / count / routes_per_token;
}

Replay replay(const Workload& workload, Policy policy, int slots_per_layer, Miss miss) {
  const Trace& trace = workload.trace;
  const std::vector<uint64_t> heat = workload.history.uses();
  CachePolicy ours(
      {trace.experts, trace.top_k, std::vector<int>(trace.layers, 0), std::vector<int>(trace.layers, slots_per_layer)});
  ours.set_heat(heat);
  Device device(trace, miss, ours.warm_start());
  switch (policy) {
    case Policy::kFixed:
      for (int token = 0; token < trace.tokens(); ++token) device.run(token);
      break;
    case Policy::kLru:
      replay_lru(trace, heat, device);
      break;
    case Policy::kEvenShares:
    case Policy::kRebalanced:
      replay_policy(trace, ours, policy == Policy::kRebalanced, miss, device);
      break;
    case Policy::kOptimum:
      replay_optimum(trace, device);
      break;
  }
  return std::move(device.result());
}

}  // namespace volley
