// The tiled GEMM for a few dozen rows, where reading the weights sets the pace: a batch of decodes or a short prompt.
// It also takes what is too small for the larger tiles. One kernel has the code of every format, so the matrices that
// share an input share a launch.

#include <algorithm>
#include <climits>
#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/tile.cuh"
#include "kernels/cuda/gemm/tiled_output.cuh"

namespace volley::cuda {
namespace {

static_assert(ShortTile::kOutputs == MiddleTile::kOutputs);

struct StreamedGemm {
  FragmentMatrix weights;
  TiledOutput output;
  int first_warp = INT_MAX;
};

struct StreamingGemms {
  TiledInput input;
  StreamedGemm gemms[kMaxGemms];
  int split_steps;
  int64_t split_stride;
};

// The warps of all matrices are numbered in one sequence, so a small matrix takes no block of its own.
template <class Shape>
__device__ __forceinline__ const StreamedGemm& own_gemm(const StreamingGemms& op) {
  const int warp = warp_uniform(blockIdx.y * Shape::kTeamWarps + warp_index() % Shape::kTeamWarps);
  int index = 0;
#pragma unroll
  for (int i = 1; i < kMaxGemms; ++i) index += warp >= op.gemms[i].first_warp ? 1 : 0;
  return op.gemms[index];
}

// Grid: (rows, outputs, split). Neighbouring blocks use the same weights, so that those are read from DRAM once.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) streaming_kernel(const __grid_constant__ StreamingGemms op) {
  release_next_kernel();
  const StreamedGemm& gemm = own_gemm<Shape>(op);
  const Matrix& matrix = gemm.weights.plain;
  const int first_row = Shape::kAlone ? 0 : blockIdx.x * Shape::kRows;
  const auto first_output = [](const StreamedGemm& own) -> int {
    return blockIdx.y * Shape::kOutputs - own.first_warp * kWarpOutputs;
  };
  TileInputs in{op.input.x, min(op.input.x.rows - first_row, Shape::kRows), matrix.cols};
  in.steps.first = blockIdx.z * op.split_steps;
  in.steps.count = min(in.steps.count - in.steps.first, op.split_steps);

  BlockTile<Shape> tile;
  const auto multiply = [&]<class Fragment>(std::type_identity<Fragment>) {
    tile.multiply(
        Fragment(gemm.weights, first_output(gemm) + Shape::fragment_output()), in,
        [&](int row) { return first_row + row; }, [] { await_earlier_kernels(); });
  };
  with_common_fragment(matrix.format, multiply);
  if (!tile.add_teams(in.rows)) return;
  // Finding it again frees registers in the main loop.
  const StreamedGemm& done = own_gemm<Shape>(op);
  tile.for_each([&](int row, int output, float4 sums) {
    if (row >= in.rows) return;
    done.output.store(op.input.gate_logit, first_row + row, first_output(done) + output, sums,
                      blockIdx.z * op.split_stride);
  });
}

bool takes_short_tiles(int rows) { return rows <= ShortTile::kRows; }
int row_tiles(int rows) { return ceil_div(rows, MiddleTile::kRows); }

// Whole turns of the teams.
int split_steps(int rows, int cols, int splits) {
  const int turn = takes_short_tiles(rows) ? ShortTile::kTurnSteps : MiddleTile::kTurnSteps;
  return round_up(ceil_div(ceil_div(cols, kStepInputs), splits), turn);
}

template <class Shape>
void launch_tiles(const Queue& queue, const StreamingGemms& op, dim3 grid) {
  launch<streaming_kernel<Shape>>(queue, "gemm_streaming", Shape::launch_shape(queue.architecture, grid), op);
}

}  // namespace

int streaming_blocks(int rows, std::span<const Gemm> gemms) {
  int warps = 0;
  for (const Gemm& gemm : gemms) warps += ceil_div(gemm.weights.rows, kWarpOutputs);
  return ceil_div(warps, MiddleTile::kTeamWarps) * row_tiles(rows);
}

int streaming_splits(const Architecture& architecture, int rows, std::span<const Gemm> gemms, int most) {
  // A block's start and end take about as long as this many steps, and so does adding the splits.
  constexpr int kOverheadSteps = 6;
  const int cols = gemms.front().weights.cols;
  const int blocks = streaming_blocks(rows, gemms);
  const auto time = [&](int splits) {
    const int waves = ceil_div(blocks * splits, architecture.multiprocessors);
    return waves * (split_steps(rows, cols, splits) + kOverheadSteps) + (splits > 1 ? kOverheadSteps : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(most, architecture.multiprocessors); ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

void linear_streaming(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, int splits,
                      int64_t split_stride) {
  const int rows = input.x.rows;
  StreamingGemms op{.input = input,
                    .split_steps = split_steps(rows, gemms.front().weights.cols, splits),
                    .split_stride = split_stride};
  int warps = 0;
  for (size_t i = 0; i < gemms.size(); ++i) {
    op.gemms[i] = {gemms[i].weights, TiledOutput(gemms[i]), warps};
    warps += ceil_div(gemms[i].weights.rows, kWarpOutputs);
  }
  const dim3 grid(row_tiles(rows), ceil_div(warps, MiddleTile::kTeamWarps), splits);
  takes_short_tiles(rows) ? launch_tiles<ShortTile>(queue, op, grid) : launch_tiles<MiddleTile>(queue, op, grid);
}

}  // namespace volley::cuda
