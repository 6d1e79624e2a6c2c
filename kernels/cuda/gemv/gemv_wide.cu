// The GEMV for 9 to 16 input rows.

#include "kernels/cuda/gemv/gemv_kernel.cuh"

namespace volley::cuda {

void launch_wide_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op) {
  launch<gemv_kernel<2 * kMmaColumns>>(queue, op.gated ? "gemv_swiglu" : "gemv", shape, op);
}

}  // namespace volley::cuda
