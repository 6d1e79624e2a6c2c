#include "planner/hardware/hardware.h"

#include <algorithm>
#include <cmath>

#include "kernels/architecture.h"

namespace volley {
namespace {

// The latencies are those of NCCL's own cost model, with PCIe's raised to what four V100s behind a switch measure.
constexpr double kNcclCall = 6.6e-6;
constexpr Link kNvlink{0.6e-6, 100e9, "NVLink", true};
// Published for a one-shot sum of 5 KiB over four V100s. Many cards have no direct access over PCIe, so only NVLink
// counts on it.
constexpr double kPeerSum = 2.8e-6;
constexpr double kPcieLatency = 1.6e-6;
constexpr double kPcie3Bandwidth = 13.1e9;
constexpr double kPcie3LineRate = 15.75e9;
// Fast networks have RDMA, and the others go through the kernel's sockets.
constexpr double kRdmaBandwidth = 40e9 / 8;
constexpr double kRdmaLatency = 5e-6;
constexpr double kSocketLatency = 40e-6;

}  // namespace

double DeviceSpec::unit_time(Unit unit) const {
  if (unit == Unit::kEvents) return 1e-6;
  return 1 / (unit == Unit::kBytes ? bandwidth : unit == Unit::kTensorFlops ? tensor_flops : fp32_flops);
}

double DeviceSpec::seconds(Cost cost, double amount) const {
  return occurs_on(cost, gpu()) ? amount * constants[cost] * unit_time(info(cost).unit) : 0;
}

size_t RankDevice::capacity(bool alone) const {
  return std::min(free_bytes - std::min(free_bytes, reserve(alone)), limit_bytes);
}

double RankDevice::pcie_bandwidth() const {
  // A rate that was measured with a newer card is beyond this one.
  const std::optional<double> measured = host_spec.pcie_bandwidth;
  if (measured && *measured <= std::ldexp(kPcie3LineRate, spec.pcie - 3)) return *measured;
  return std::ldexp(kPcie3Bandwidth, std::min(spec.pcie, host_spec.pcie) - 3);
}

RankDevice idle_gpu(const DeviceSpec& spec, const std::string& host, int index) {
  return {.host = host,
          .name = spec.name,
          .free_bytes = spec.memory_bytes,
          .own_reserve = spec.context_bytes + kGraphReserve,
          .link_reserve = kNcclReserve,
          .index = index,
          .spec = spec};
}

Link stage_link(const RankDevice& from, const RankDevice& to) {
  const double pcie = std::min(from.pcie_bandwidth(), to.pcie_bandwidth());
  if (from.host == to.host) return {kPcieLatency, pcie, "PCIe"};
  const double network = std::min(from.host_spec.network_bandwidth, to.host_spec.network_bandwidth);
  return {network >= kRdmaBandwidth ? kRdmaLatency : kSocketLatency, std::min(network, pcie), "network"};
}

Link slowest_link(std::span<const RankDevice> devices) {
  Link slowest;
  for (size_t first = 0; first < devices.size(); ++first) {
    for (const RankDevice& other : devices.subspan(first + 1)) {
      const bool direct = other.host == devices[first].host && (other.nvlink_peers >> devices[first].index & 1) != 0;
      const Link link = direct ? kNvlink : stage_link(devices[first], other);
      const double narrowest = std::min(slowest.bandwidth, link.bandwidth);
      if (link.latency > slowest.latency) slowest = link;
      slowest.bandwidth = narrowest;
    }
  }
  return slowest;
}

double all_reduce_seconds(const Link& link, int ranks, double count, double bytes) {
  if (ranks == 1) return 0;
  const double ring_steps = 2 * (ranks - 1);
  return count * (kNcclCall + ring_steps * link.latency) + ring_steps / ranks * bytes / link.bandwidth;
}

double short_sum_seconds(const Link& link, int ranks, double count, double bytes) {
  if (ranks == 1 || ranks > kMostPeers || !link.peer_sums) return all_reduce_seconds(link, ranks, count, bytes);
  return count * kPeerSum + (ranks - 1) * bytes / link.bandwidth;
}

double transfer_seconds(const Link& link, double count, double bytes) {
  return count * (kNcclCall + link.latency) + bytes / link.bandwidth;
}

}  // namespace volley
