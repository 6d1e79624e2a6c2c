#include "kernels/cuda/queue.h"

#include "base/error.h"

namespace volley::cuda {

void check(cudaError_t status, std::string_view what) {
  if (status != cudaSuccess) throw Failure("CUDA failed in {}: {}", what, cudaGetErrorString(status));
}

std::vector<const void*>& kernel_registry() {
  static std::vector<const void*> kernels;
  return kernels;
}

void Queue::launch(const void* kernel, std::string_view name, const LaunchShape& shape, void** arguments) const {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = shape.starts_early && architecture.dependent_launch() ? 1 : 0;
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, &overlap, attributes};
  check(cudaLaunchKernelExC(&config, kernel, arguments), name);
  log->kernels.insert(name);
  ++log->launches;
}

}  // namespace volley::cuda
