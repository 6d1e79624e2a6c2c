// Chooses among the tiled GEMMs. Large ones take Hopper's wgmma or large tiles, and the rest share one launch of
// linear_streaming.cu, whose blocks split the inputs until they fill the card. The kernels that round the inputs and
// add the splits are here too.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/tiled_output.cuh"

namespace volley::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void round_kernel(const Link link, Rows<const float> x, Operands operands) {
  const Turn turn(link);
  turn.await();
  const int k = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (k >= operands.cols) return;
  const OperandRow<float> row{x[blockIdx.x], x.cols};
  store_operands(operands, blockIdx.x, k, row.pack(row.fetch(k)));
}

struct SumTargets {
  TiledOutput outputs[kMaxGemms];
  Rows<const float> gate_logit;
};

// Grid: (row, columns of the sums).
__global__ void __launch_bounds__(kThreads) sum_kernel(SplitSums sums, const __grid_constant__ SumTargets targets) {
  enter_kernel();
  const int col = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (col >= sums.first.cols) return;
  int index = 0;
  int output = col;
  while (output >= targets.outputs[index].outputs) output -= round_up(targets.outputs[index++].outputs, 4);
  targets.outputs[index].store(targets.gate_logit, blockIdx.x, output, add_splits(sums, blockIdx.x, col));
}

int padded_outputs(std::span<const Gemm> gemms) {
  int outputs = 0;
  for (const Gemm& gemm : gemms) outputs += round_up(gemm.weights.rows, 4);
  return outputs;
}

int choose_splits(const Architecture& architecture, int rows, std::span<const Gemm> gemms, std::span<float> room) {
  return streaming_splits(architecture, rows, gemms, static_cast<int>(room.size() / rows / padded_outputs(gemms)));
}

// Points the outputs of `gemms` into `room`.
SplitSums place_sums(int rows, std::span<Gemm> gemms, int splits, std::span<float> room) {
  const int outputs = padded_outputs(gemms);
  const Rows<float> first{room.data(), rows, outputs, outputs};
  int col = 0;
  for (Gemm& gemm : gemms) {
    gemm.out = first.columns(col, gemm.weights.rows);
    col += round_up(gemm.weights.rows, 4);
  }
  return {first, splits};
}

void multiply_splits(const Queue& queue, const Operands& x, std::span<const Gemm> placed, const SplitSums& sums) {
  linear_streaming(queue, {x}, placed, sums.splits, sums.first.rows * sums.first.stride);
}

// For so many rows that two splits of the first matrix fill the card with Hopper's tiles.
std::optional<SplitSums> split_among_warpgroups(const Queue& queue, const Operands& x, std::span<Gemm> gemms,
                                                std::span<float> room) {
  constexpr int kSplits = 2;
  const Matrix& first = gemms.front().weights;
  const bool fits = x.interleaved && x.cols % (kSplits * kStepInputs) == 0 && first.rows % 4 == 0 &&
                    room.size() / x.rows / padded_outputs(gemms) >= kSplits;
  if (!fits || 3 * kSplits * warpgroup_tiles(x.rows, first.rows) < 2 * queue.architecture.multiprocessors)
    return std::nullopt;
  const SplitSums sums = place_sums(x.rows, gemms, kSplits, room);
  const auto others = std::ranges::find_if(
      gemms, [&](const Gemm& gemm) { return gemm.weights.format != first.format || !stores_float4(gemm); });
  if (!linear_warpgroups(queue, {x}, {gemms.begin(), others}, kSplits, sums.first.rows * sums.first.stride))
    return std::nullopt;
  if (others != gemms.end()) multiply_splits(queue, x, {others, gemms.end()}, sums);
  return sums;
}

// Launches the GEMMs that are large enough for a kernel of their own, and returns the others.
std::vector<Gemm> launch_large(const Queue& queue, const TiledInput& input, std::vector<Gemm> left) {
  if (streaming_blocks(input.x.rows, left) <= queue.architecture.multiprocessors) return left;
  std::vector<Gemm> small;
  while (!left.empty()) {
    const Gemm first = left.front();
    const auto others = std::ranges::stable_partition(left, [&](const Gemm& gemm) {
      return gemm.weights.format == first.weights.format && stores_float4(gemm) == stores_float4(first);
    });
    const std::span<const Gemm> alike(left.begin(), others.begin());
    if (!input.x.interleaved || !stores_float4(first) || !linear_warpgroups(queue, input, alike)) {
      for (const Gemm& gemm : alike) {
        if (!linear_large_tiles(queue, input, gemm)) small.push_back(gemm);
      }
    }
    left.erase(left.begin(), others.begin());
  }
  return small;
}

}  // namespace

void round_operands(const Queue& queue, Rows<const float> x, const Operands& operands) {
  const dim3 grid(x.rows, ceil_div(operands.cols, 4 * kThreads));
  launch<round_kernel>(queue, "gemm_round", {grid, dim3(kThreads)}, x, operands);
}

bool stores_float4(const Gemm& gemm) {
  return holds_fours(gemm.out.data) && gemm.out.stride % 4 == 0 && gemm.weights.rows % 4 == 0;
}

void linear_tiled(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, std::span<float> room) {
  std::vector<Gemm> left(gemms.begin(), gemms.end());
  std::erase_if(left, [](const Gemm& gemm) { return gemm.weights.empty(); });
  left = launch_large(queue, input, std::move(left));
  if (left.empty()) return;
  const int rows = input.x.rows;
  const int splits = choose_splits(queue.architecture, rows, left, room);
  if (splits == 1) return linear_streaming(queue, input, left);

  SumTargets targets{.gate_logit = input.gate_logit};
  std::ranges::transform(left, targets.outputs, [](const Gemm& gemm) { return TiledOutput(gemm); });
  const SplitSums sums = place_sums(rows, left, splits, room);
  multiply_splits(queue, input.x, left, sums);
  launch<sum_kernel>(queue, "gemm_sum", {dim3(rows, ceil_div(sums.first.cols, 4 * kThreads)), dim3(kThreads)}, sums,
                     targets);
}

SplitSums linear_split(const Queue& queue, const Operands& x, std::span<const Matrix> matrices, std::span<float> room) {
  std::vector<Gemm> gemms;
  for (const Matrix& matrix : matrices) {
    if (!matrix.empty()) gemms.push_back({matrix});
  }
  if (const std::optional<SplitSums> sums = split_among_warpgroups(queue, x, gemms, room)) return *sums;
  const SplitSums sums = place_sums(x.rows, gemms, choose_splits(queue.architecture, x.rows, gemms, room), room);
  multiply_splits(queue, x, gemms, sums);
  return sums;
}

}  // namespace volley::cuda
