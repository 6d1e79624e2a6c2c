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

// One block of each fills an SM, with as many teams as its registers and shared memory allow. The first three hold all
// rows. Volta's weights pass through shared memory too.
enum class Height : uint8_t { kShort, kMiddle, kTall, kRepeated };

constexpr TileChoices choices_of(Height height, bool volta) {
  if (height == Height::kShort) return {.rows = 32, .teams = 3, .alone = true};
  if (height == Height::kMiddle) return {.rows = 64, .teams = volta ? 2 : 3, .alone = true};
  if (height == Height::kTall) return {.rows = 96, .teams = 2, .alone = true};
  return {.rows = 64, .teams = 2, .steps = 2, .registers = 40};
}
static_assert(choices_of(Height::kTall, false).rows < kFewestWarpgroupRows, "a tile that is alone reads plain rows");

template <Height kHeight, bool kVolta = kVoltaCode>
using Tile = TileShape<choices_of(kHeight, kVolta)>;
constexpr int kTeamWarps = TileChoices{}.team_warps;

Height height_for(int rows) {
  for (const Height height : {Height::kShort, Height::kMiddle, Height::kTall}) {
    if (rows <= choices_of(height, false).rows) return height;
  }
  return Height::kRepeated;
}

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
template <Height kHeight>
__global__ void __launch_bounds__(Tile<kHeight>::kThreads, 1)
    streaming_kernel(const __grid_constant__ StreamingGemms op) {
  using Shape = Tile<kHeight>;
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
  const TiledOutput target = done.output;
  const int first = first_output(done);
  const int64_t offset = blockIdx.z * op.split_stride;
  // This code runs once, so fetching it takes longer than running it. The usual case has a short form.
  if (target.aligned && op.input.gate_logit.empty()) {
    float* const out = target.out[first_row] + offset + first;
    const auto stride = static_cast<uint32_t>(target.out.stride);
    return tile.for_each([&](int row, int output, float4 sums) {
      if (row < in.rows && first + output < target.outputs)
        *reinterpret_cast<float4*>(out + output + row * stride) = sums;
    });
  }
  tile.for_each([&](int row, int output, float4 sums) {
    if (row < in.rows) target.store(op.input.gate_logit, first_row + row, first + output, sums, offset);
  });
}

int row_tiles(int rows) { return ceil_div(rows, choices_of(height_for(rows), false).rows); }

// Whole turns of the teams.
int split_steps(const Architecture& architecture, int rows, int cols, int splits) {
  const TileChoices tile = choices_of(height_for(rows), architecture.volta());
  return round_up(ceil_div(ceil_div(cols, kStepInputs), splits), tile.teams * tile.steps);
}

template <Height kHeight>
void launch_tiles(const Queue& queue, const StreamingGemms& op, dim3 grid) {
  const auto shape_of =
      queue.architecture.volta() ? Tile<kHeight, true>::launch_shape : Tile<kHeight, false>::launch_shape;
  launch<streaming_kernel<kHeight>>(queue, "gemm_streaming", shape_of(queue.architecture, grid), op);
}

}  // namespace

int streaming_blocks(int rows, std::span<const Gemm> gemms) {
  int warps = 0;
  for (const Gemm& gemm : gemms) warps += ceil_div(gemm.weights.rows, kWarpOutputs);
  return ceil_div(warps, kTeamWarps) * row_tiles(rows);
}

int streaming_splits(const Architecture& architecture, int rows, std::span<const Gemm> gemms, int most) {
  // A block's start and end take about as long as this many steps, and so does adding a few splits.
  constexpr int kOverheadSteps = 6;
  constexpr int kSplitsInAStep = 4;
  const int cols = gemms.front().weights.cols;
  const int blocks = streaming_blocks(rows, gemms);
  const auto time = [&](int splits) {
    const int waves = ceil_div(blocks * splits, architecture.multiprocessors);
    return waves * (split_steps(architecture, rows, cols, splits) + kOverheadSteps) +
           (splits > 1 ? kOverheadSteps + splits / kSplitsInAStep : 0);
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
                    .split_steps = split_steps(queue.architecture, rows, gemms.front().weights.cols, splits),
                    .split_stride = split_stride};
  int warps = 0;
  for (size_t i = 0; i < gemms.size(); ++i) {
    op.gemms[i] = {gemms[i].weights, TiledOutput(gemms[i]), warps};
    warps += ceil_div(gemms[i].weights.rows, kWarpOutputs);
  }
  const dim3 grid(row_tiles(rows), ceil_div(warps, kTeamWarps), splits);
  switch (height_for(rows)) {
    case Height::kShort:
      return launch_tiles<Height::kShort>(queue, op, grid);
    case Height::kMiddle:
      return launch_tiles<Height::kMiddle>(queue, op, grid);
    case Height::kTall:
      return launch_tiles<Height::kTall>(queue, op, grid);
    case Height::kRepeated:
      return launch_tiles<Height::kRepeated>(queue, op, grid);
  }
}

}  // namespace volley::cuda
