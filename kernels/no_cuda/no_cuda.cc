#include "base/error.h"
#include "kernels/backend.h"
#include "kernels/gpu_facts.h"

namespace volley {
namespace {

constexpr const char* kReason = "this build has no CUDA back end; build with VOLLEY_CUDA=1";

}  // namespace

GpuSurvey survey_gpus() { return {.why_none = kReason}; }

GpuFacts gpu_facts(int device) { throw BadInput("cannot use GPU {}: {}", device, kReason); }

size_t free_gpu_bytes(int device) { throw BadInput("cannot use GPU {}: {}", device, kReason); }

std::unique_ptr<Backend> make_cuda_backend(int device, Seconds /*timeout*/) {
  throw BadInput("cannot use GPU {}: {}", device, kReason);
}

}  // namespace volley
