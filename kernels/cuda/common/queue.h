// The stream that kernels are launched on, and the description of a launch. Host code can include it without nvcc.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "kernels/architecture.h"

namespace volley::cuda {

// Throws a Failure that names `what` unless the status is success.
void check(cudaError_t status, std::string_view what);

// The newest CUDA that the driver supports, as 12090 for 12.9; 0 without a driver.
int driver_version();

// The shared memory carveout: the percentage of an SM's on-chip memory that is shared memory and not L1. With PDL,
// blocks of two kernels share an SM only if their carveouts agree. The last two are those of the GEMVs.
inline constexpr int kAsNeeded = -1;
inline constexpr int kBesideGemv = 50;
inline constexpr int kBesideStreams = 100;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;  // dynamic; with the static, up to Architecture::shared_bytes
  bool starts_early = true;
  int shared_percent = kAsNeeded;
};

// Counts a kernel's blocks.
struct Progress {
  uint32_t released;
  uint32_t finished;
};

// The first parameter of a kernel that can be chained (chains.h). Turn, in launch.cuh, uses it.
struct Link {
  Progress* own = nullptr;            // null outside a chain
  const Progress* awaited = nullptr;  // null where the launch itself waits for all earlier work
  uint32_t awaited_blocks = 0;
  uint32_t patience_seconds = 0;
};

class Chains;

struct LaunchLog {
  std::set<std::string_view> kernels;
  int launches = 0;
  // For a profile: the launches are listed in `order`, and those after the first `limit` are left out.
  std::optional<int> limit;
  std::vector<std::string_view> order;
  std::function<void()> after_each;
};

// Every kernel that the program can launch, so that all are loaded before a rank is ready.
std::vector<const void*>& kernel_registry();

// Where kernels are launched. A kernel may start while earlier ones still run; see launch.cuh.
struct Queue {
  cudaStream_t stream = nullptr;
  Architecture architecture;
  int* tickets = nullptr;  // kTickets zeros on the device, which every kernel leaves zero
  LaunchLog* log = nullptr;
  Chains* chains = nullptr;  // while a graph is captured, on a card before Hopper

  // `name` is a literal. Use cuda::launch, which checks the arguments' types. `link` is the first of them, if the
  // kernel has one.
  void launch(const void* kernel, std::string_view name, const LaunchShape& shape, void** arguments,
              Link* link = nullptr) const;
};

}  // namespace volley::cuda
