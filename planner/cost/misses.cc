#include "planner/cost/misses.h"

#include <algorithm>
#include <cmath>

namespace volley {
namespace {

// The kernels that a cached layer adds: they dispatch the misses, fetch experts and join the CPU's results.
constexpr int kMissLaunches = 3;
// The next four were measured on an H200's host. For each layer: the exchange with the host and its bookkeeping, and
// in a long step the host's wait for the router.
constexpr double kExchange = 18e-6;
constexpr double kAskingTheRouter = 100e-6;
// How much longer than alone the copies and the CPU take: at the same time, and expert by expert in a long step.
constexpr double kTogether = 1.25;
constexpr double kOneByOne = 1.07;
// PCIe is idle while both windows are full, and between chunks.
constexpr double kStreamingShare = 0.65;

// A layer's mean wait, if each of its `used` experts is absent by the same chance and has `routes_each`.
double mean_wait(MissCosts costs, double host, int used, double chance, double routes_each) {
  chance = std::clamp(chance, 1e-9, 1 - 1e-9);
  double seconds = 0;
  double log_share = used * std::log1p(-chance);
  for (int absent = 1; absent <= used; ++absent) {
    log_share += std::log((used - absent + 1) * chance / (absent * (1 - chance)));
    const int fetched = fetched_share(costs, absent, static_cast<int>(std::lround(absent * routes_each)));
    const double on_host = fetched < absent ? host * routes_each * (absent - fetched) : 0;
    seconds += std::exp(log_share) * std::max(double{costs.pcie} * fetched, on_host - costs.device);
  }
  return seconds;
}

}  // namespace

double MissModel::seconds(const MoeShape& moe, Routing routing, StepRows step, double busy) const {
  if (step.rows <= kMaxMissRows) {
    const double absent = absent_experts(moe, routing, resident, hit_rate, step);
    const double used = std::max(used_experts(moe, routing, step), absent);
    const double window = static_cast<double>(step.rows) / step.sequences;
    const double routes_each = window * moe.top_k / used_experts(moe, routing, {1, static_cast<int>(window)});
    const int whole = std::max(static_cast<int>(std::lround(used)), 1);
    const double wait =
        mean_wait(costs, step.rows == 1 ? costs.host : host_in_batch, whole, absent / whole, routes_each);
    return layers * (kMissLaunches * launch_seconds + kExchange + kTogether * wait + absent * disk_seconds);
  }
  const double each = kOneByOne * costs.pcie + streamed_disk_seconds;
  if (!streams_ahead(moe, step.rows))
    return layers * (kAskingTheRouter + absent_experts(moe, routing, resident, hit_rate, step) * each);
  const double copies = layers * (1 - resident) * moe.experts * (costs.pcie / kStreamingShare + streamed_disk_seconds);
  return std::max(0.0, copies - busy);
}

}  // namespace volley
