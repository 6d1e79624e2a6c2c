#include "runtime/engine/parking/return_costs.h"

#include <algorithm>

namespace volley {
namespace {

// In bytes a second, until a read has been timed: an NVMe drive.
constexpr double kFirstStoreBandwidth = 2e9;
// The time of a smaller read is mostly that of the steps between two looks at it.
constexpr size_t kLeastTimedRead = 128 * kMiB;
// Nobody notices such a wait, and the device works for others meanwhile.
constexpr Seconds kFreeRead{0.01};

}  // namespace

ReturnCosts::ReturnCosts(const Plan& plan)
    : token_(1 / plan.prefill_tokens_per_second()), store_bandwidth_(kFirstStoreBandwidth) {
  for (const RankPlan& rank : plan.ranks) {
    const RankDevice& device = rank.device;
    const double bandwidth = device.spec.gpu() ? device.pcie_bandwidth() : device.host_spec.ram_bandwidth;
    block_ = std::max(block_, Seconds(static_cast<double>(rank.parked.block_bytes) / bandwidth));
  }
  for (const HostPlan& host : plan.hosts) {
    host_block_bytes_ = std::max(host_block_bytes_, host.parked_bytes / plan.parking.blocks);
  }
}

bool ReturnCosts::store_pays(int tokens, int blocks, int unread) {
  const Seconds reading(static_cast<double>(unread * host_block_bytes_) / store_bandwidth_);
  if (reading + blocks * block_ < std::max(prefill(tokens), kFreeRead)) return true;
  if (store_bandwidth_ < kFirstStoreBandwidth) store_bandwidth_ *= 1.1;
  return false;
}

void ReturnCosts::note_read(int blocks, Seconds time) {
  const size_t bytes = blocks * host_block_bytes_;
  if (bytes >= kLeastTimedRead) store_bandwidth_ = (store_bandwidth_ + static_cast<double>(bytes) / time.count()) / 2;
}

}  // namespace volley
