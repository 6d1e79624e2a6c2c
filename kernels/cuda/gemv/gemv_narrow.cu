// The GEMV for up to eight input rows.

#include "kernels/cuda/gemv/gemv_kernel.cuh"

namespace volley::cuda {

void launch_narrow_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op) {
  launch<gemv_kernel<kMmaColumns>>(queue, op.gated ? "gemv_swiglu" : "gemv", shape, op);
}

}  // namespace volley::cuda
