// The tiled GEMM for a prompt's chunk, where the tensor cores set the pace. Hopper has linear_warpgroups.cu instead.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/tile.cuh"
#include "kernels/cuda/gemm/tiled_output.cuh"

namespace volley::cuda {
namespace {

using Shape = LargeTile;

// Neighbouring blocks use the same weights, so that those are read from DRAM once and then from L2.
template <class Fragment>
__global__ void __launch_bounds__(Shape::kThreads)
    large_kernel(TiledInput input, FragmentMatrix weights, TiledOutput out) {
  if (kWarpgroupCode) __trap();
  enter_kernel();
  const int first_row = blockIdx.x * Shape::kRows;
  const int first_output = blockIdx.y * Shape::kOutputs;
  const int rows = min(input.x.rows - first_row, Shape::kRows);
  BlockTile<Shape> tile;
  tile.multiply(
      Fragment(weights, first_output + Shape::fragment_output()), {input.x, rows, weights.plain.cols},
      [&](int row) { return first_row + row; }, [] {});
  tile.for_each([&](int row, int output, float4 sums) {
    if (row < rows) out.store(input.gate_logit, first_row + row, first_output + output, sums);
  });
}

}  // namespace

bool linear_large_tiles(const Queue& queue, const TiledInput& input, const Gemm& gemm) {
  if (queue.architecture.warpgroups) return false;
  // Converting FP32 weights takes registers that the sums do not leave.
  if (gemm.weights.format.encoding == MatrixEncoding::kF32) return false;
  const dim3 grid(ceil_div(input.x.rows, Shape::kRows), ceil_div(gemm.weights.rows, Shape::kOutputs));
  // The tiles run one to an SM, so they pay only if at least 70% of what their waves compute is real output.
  const int64_t covered =
      round_up(int64_t{grid.x} * grid.y, queue.architecture.multiprocessors) * Shape::kRows * Shape::kOutputs;
  if (10 * int64_t{input.x.rows} * gemm.weights.rows < 7 * covered) return false;
  with_fragment(gemm.weights.format, [&]<class Fragment>(std::type_identity<Fragment>) {
    if constexpr (!std::is_same_v<Fragment, MatrixFragment<F32Decoder>>) {
      launch<large_kernel<Fragment>>(queue, "gemm_tiled", Shape::launch_shape(queue.architecture, grid), input,
                                     FragmentMatrix(gemm.weights), TiledOutput(gemm));
    }
  });
  return true;
}

}  // namespace volley::cuda
