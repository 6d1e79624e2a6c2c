#pragma once

#include <algorithm>
#include <string_view>

#include "kernels/backend.h"
#include "kernels/host_experts.h"
#include "planner/hardware/hardware.h"

// Times the two ways of serving a miss.
namespace volley {

// The threads that compute misses. One core is left for the thread that drives the device, and on a large host some
// for the driver's.
constexpr int miss_threads(int threads) { return std::max(threads - 1 - threads / 8, 1); }

// The seconds that `copy` takes. The lane must be idle.
float time_upload(Backend& backend, UploadQueue& queue, int lane, const Upload& copy);

// Each try takes the next experts of a pool, so that they are not in the CPU's cache.
class RouteTimer {
 public:
  explicit RouteTimer(HostExperts& kernels) : kernels_(kernels) {}

  // The seconds of one route, in a step of that many rows.
  float seconds(const ExpertPool& pool, int rows = 1);
  // Keeps fewer threads if they are clearly faster, as where virtual cores share a real one.
  void choose_threads(const ExpertPool& pool);

 private:
  HostExperts& kernels_;
  double place_ = 0;  // of the next expert, as a share of a pool
};

// The rates of PCIe, if the back end is a GPU's, and of every kernel of the CPU's experts. It takes a few seconds.
HostSpec measure_host(Backend& backend, int threads, std::string_view instructions);

}  // namespace volley
