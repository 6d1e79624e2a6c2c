#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/rows.h"
#include "kernels/ops/moe.h"

// How an MoE layer with a few rows gets the experts that are not on the GPU, without leaving its CUDA graph. The GPU
// copies some over PCIe into transit slots, while the CPU computes the others. docs/cache.md has the protocol.
namespace volley {

inline constexpr int kMaxMissRows = 32;
inline constexpr int kMaxMissRoutes = kMaxMissRows * MoeShape::kMaxTopK;

// A step with this many rows uses nearly every expert, so the copies can start before the router has chosen.
constexpr bool streams_ahead(const MoeShape& shape, int rows) {
  constexpr int kRoutesForEach = 32;
  return rows > kMaxMissRows && rows * shape.top_k >= kRoutesForEach * shape.experts;
}

// What each way of serving a miss costs, in seconds. An infinite cost turns that way off.
struct MissCosts {
  float pcie = 0;    // to copy one expert, however many rows use it
  float host = 0;    // for the CPU to compute one route
  float device = 0;  // for the GPU to compute its experts after the copies, while the CPU works on
};

// How many of `experts` absent experts, with `routes` routes in all, to copy over PCIe so that the slower of the GPU
// and the CPU finishes soonest.
constexpr int fetched_share(MissCosts costs, int experts, int routes) {
  if (experts == 0 || !(costs.pcie + costs.device < costs.host * routes)) return 0;
  const float each = costs.host * routes / experts;
  if (!(each < costs.pcie * experts + costs.device)) return experts;
  const int fewer = static_cast<int>((experts * each - costs.device) / (costs.pcie + each));
  return fewer < experts && (fewer + 1) * costs.pcie + costs.device <= (experts - fewer) * each ? fewer + 1 : fewer;
}

struct ExpertFetch {
  int32_t expert;
  int32_t slot;
};

// Device memory that all layers use in turn.
struct MissWork {
  int32_t awaits_host;
  int32_t fetch_count;
  ExpertFetch fetches[kMaxMissRoutes];
  int32_t slots[MoeShape::kMaxExperts];  // the layer's table with its transit slots, for the experts in use
};

// The host writes it to the device before each step, followed by the pool's transit slots.
struct TransitHeader {
  uint32_t step;  // rises by one
  int32_t next;   // the slots are a ring, which every fetch advances
};

// Mapped host memory through which the GPU and the CPU exchange one layer's misses. Each side writes the step's number
// last, which tells the other that the rest is ready.
struct HostMail {
  alignas(64) uint32_t routed;
  alignas(64) uint32_t answered;
  alignas(64) Route routes[kMaxMissRoutes];  // [rows, top_k]; those that are left with no slot are the host's
};

// All addresses are the device's.
struct MissPath {
  const std::byte* store = nullptr;  // the layer's experts, weight_bytes() apart; null if the GPU cannot read them
  MissCosts costs;
  TransitHeader* header = nullptr;
  std::span<const int32_t> transit;
  MissWork* work = nullptr;
  HostMail* mail = nullptr;
  Rows<float> x;        // in host memory too, and written only when the host has routes
  Rows<float> results;  // the weighted sums of the routes that the CPU computed
  double timeout_seconds = 0;

  constexpr int fetched(int experts, int routes) const {
    const int share = store == nullptr ? 0 : fetched_share(costs, experts, routes);
    return share < static_cast<int>(transit.size()) ? share : static_cast<int>(transit.size());
  }
};

}  // namespace volley
