#include "base/error.h"
#include "kernels/backend.h"

namespace volley {
namespace {

constexpr const char* kReason = "this build has no CUDA back end; build with VOLLEY_CUDA=1";

}  // namespace

GpuSurvey survey_gpus() { return {.why_none = kReason}; }

size_t free_gpu_bytes(int device) { throw BadInput("cannot use GPU {}: {}", device, kReason); }

std::unique_ptr<Backend> make_cuda_backend(int device, Seconds /*timeout*/) {
  throw BadInput("cannot use GPU {}: {}", device, kReason);
}

}  // namespace volley
