#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "kernels/gpu_reserve.h"
#include "planner/cost/costs.h"

namespace volley {

// In RAM, for each rank: loading, messages and the tokenizer.
inline constexpr size_t kStagingReserve = 256 * kMiB;

// How long a layer's expert kernels take on the fastest cards, during which the CPU computes its share of the misses
// for free. On a slower card the PCIe copies dominate, so one figure serves for all.
inline constexpr float kDeviceExpertSeconds = 25e-6;

// A kind of device. Rates are per second, from the data sheet. The defaults stand for a desktop's CPU.
struct DeviceSpec {
  std::string name = "cpu";
  std::string reported_as;     // by the driver
  int compute_capability = 0;  // 70 for a V100; 0 for a CPU
  size_t memory_bytes = 0;     // as CUDA counts it
  size_t context_bytes = 0;    // what the driver takes of that for a process
  double bandwidth = 40e9;
  double tensor_flops = 400e9;  // FP16 GEMM with FP32 sums
  double fp32_flops = 400e9;
  int pcie = 3;
  bool nvlink = false;  // whether it comes on boards that link all cards
  ByCost constants = starting_constants();
  bool measured = false;    // whether the constants were fitted on this kind
  int multiprocessors = 0;  // 0 if unknown

  bool gpu() const { return compute_capability > 0; }
  // Seconds for one of an amount, at a constant of 1.
  double unit_time(Unit unit) const;
  // Of that much of a kind of work, at this device's constant.
  double seconds(Cost cost, double amount) const;
  friend bool operator==(const DeviceSpec&, const DeviceSpec&) = default;
};

// The bytes a second at which a host's cores get through experts.
struct ExpertRates {
  double one_row = 0;
  double rows = 0;  // in a step of several, of which each expert has one

  friend bool operator==(const ExpertRates&, const ExpertRates&) = default;
};

struct HostSpec {
  std::optional<size_t> ram_bytes;  // unset: as much as is needed
  double ram_bandwidth = 20e9;      // for experts in a format that was not timed
  int pcie = 5;                     // the cards may be older
  double network_bandwidth = 10e9 / 8;
  std::optional<double> pcie_bandwidth;             // if measured
  std::map<std::string, ExpertRates> expert_rates;  // of some of kTimedExpertFormats

  friend bool operator==(const HostSpec&, const HostSpec&) = default;
};

// Where one rank could run. Ranks that share a GPU, or a host's RAM, each have an entry with their part of it.
struct RankDevice {
  std::string host;
  std::string name;
  size_t free_bytes = 0;
  size_t limit_bytes = std::numeric_limits<size_t>::max();  // --device-memory
  size_t own_reserve = 0;
  size_t link_reserve = 0;    // further, in a job of several ranks
  int index = 0;              // among its host's GPUs
  uint64_t nvlink_peers = 0;  // a bit for each index
  DeviceSpec spec;
  HostSpec host_spec;

  size_t reserve(bool alone) const { return own_reserve + (alone ? 0 : link_reserve); }
  // For the arena.
  size_t capacity(bool alone) const;
  double pcie_bandwidth() const;
};

inline constexpr int kMaxHostGpus = 64;

// A GPU on which nothing runs yet.
RankDevice idle_gpu(const DeviceSpec& spec, const std::string& host, int index);

struct Link {
  double latency = 0;
  double bandwidth = std::numeric_limits<double>::infinity();
  std::string_view name = "none";
  bool peer_sums = false;  // whether short sums can count on peer memory
};

// The slowest link between any two of the devices.
Link slowest_link(std::span<const RankDevice> devices);
// From one stage to the next, given a rank of each.
Link stage_link(const RankDevice& from, const RankDevice& to);

// Of `count` collectives or transfers of `bytes` in all.
double all_reduce_seconds(const Link& link, int ranks, double count, double bytes);
// The sums of a decode step, which may go through peer memory.
double short_sum_seconds(const Link& link, int ranks, double count, double bytes);
double transfer_seconds(const Link& link, double count, double bytes);

}  // namespace volley
