// The one place where kernels are launched: it sets the launch attributes and logs each kernel's name.

#include "kernels/cuda/common/queue.h"

#include <array>

#include "base/error.h"
#include "kernels/cuda/common/chains.h"

namespace volley::cuda {
namespace {

// Drivers before 12.5 refuse a launch that has the attribute. It is only a hint, so they choose the carveout
// themselves.
bool takes_carveout_attribute() {
  static const bool takes = driver_version() >= 12050;
  return takes;
}

}  // namespace

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

void check(cudaError_t status, std::string_view what) {
  if (status != cudaSuccess) throw Failure("CUDA failed in {}: {}", what, cudaGetErrorString(status));
}

std::vector<const void*>& kernel_registry() {
  static std::vector<const void*> kernels;
  return kernels;
}

void Queue::launch(const void* kernel, std::string_view name, const LaunchShape& shape, void** arguments,
                   Link* link) const {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (log->limit) {
    if (log->launches >= *log->limit) return;
    log->order.push_back(name);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (architecture.dependent_launch() && shape.starts_early) {
    attributes.at(count).id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes.at(count++).val.programmaticStreamSerializationAllowed = 1;
  }
  if (architecture.dependent_launch() && takes_carveout_attribute() && shape.shared_percent != kAsNeeded) {
    attributes.at(count).id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes.at(count++).val.sharedMemCarveout = shape.shared_percent;
  }
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, attributes.data(), count};
  const auto start = [&] { check(cudaLaunchKernelExC(&config, kernel, arguments), name); };
  const auto blocks = static_cast<int>(shape.grid.x * shape.grid.y * shape.grid.z);
  if (link != nullptr && chains != nullptr && shape.starts_early && chains->takes(stream, blocks)) {
    chains->add(blocks, *link, start);
  } else {
    start();
  }
  log->kernels.insert(name);
  ++log->launches;
  if (log->after_each) log->after_each();
}

}  // namespace volley::cuda
