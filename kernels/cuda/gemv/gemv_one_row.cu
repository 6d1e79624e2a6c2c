// The GEMV for a single input row.

#include "kernels/cuda/gemv/gemv_kernel.cuh"

namespace volley::cuda {

void launch_one_row_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op) {
  launch<gemv_kernel<1>>(queue, op.gated ? "gemv_swiglu" : "gemv", shape, op);
}

}  // namespace volley::cuda
