// Hopper's wgmma GEMM for linear layers, chosen from 97 input rows up if the output is large enough to fill the card.
// GEMMs of one format share a launch, which fills its waves better. warpgroup_tile.cuh has the main loop.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/gemm/linear_tiled.h"
#include "kernels/cuda/gemm/warpgroup_tile.cuh"

namespace volley::cuda {
namespace {

using Tile = WarpgroupTile;

__device__ const bool kRunsWarpgroupCode = kWarpgroupCode;

// A panel is the 128 outputs of one warpgroup. The panels of all GEMMs are numbered in one sequence, and a tile takes
// two consecutive ones. Neighbouring tiles use the same weights, so that those are read from DRAM once.
struct Panels {
  Rows<const Half> x;
  int inputs;
  int tile_rows;
  int row_tiles;
  int splits;
  int split_steps;
  int64_t split_stride;
  FragmentMatrix first_matrix;
  Gemm gemms[kMaxGemms];
  int first_panel[kMaxGemms + 1];
  Rows<const float> gate_logit;

  constexpr int output_tiles() const { return ceil_div(first_panel[kMaxGemms], Tile::kPanels); }
};

template <class Fragment>
struct DenseWork {
  static constexpr bool kColdWeights = false;

  struct Place {
    int rows;
    int first_row;
    int first_panel;
    int split;
    int first_step;
  };

  struct Panel {
    const Panels& all;
    const Gemm& gemm;
    int rows;
    int first_row;
    int first_output;
    int split;

    __device__ static void begin() {}
    __device__ bool empty() const { return first_output >= gemm.weights.rows; }
    // Starts from the first matrix, so that what all GEMMs have in common stays in constant memory.
    __device__ Fragment fragment(int output) const {
      FragmentMatrix matrix = all.first_matrix;
      matrix.packed.rows = matrix.plain.rows = gemm.weights.rows;
      matrix.packed.row_groups = matrix.plain.codes = gemm.weights.codes;
      matrix.plain.scales = gemm.weights.scales;
      return {matrix, first_output + output};
    }
    __device__ __forceinline__ void store(const PanelSums& sums, const uint32_t* factors, int output) const {
      output += first_output;
      if (output >= gemm.weights.rows) return;
      const TileRows<float> out(gemm.out, first_row, output + split * all.split_stride);
      sums.for_each(rows, [&](int row, float4 four) {
        const float factor = __uint_as_float(factors[row]);
        *reinterpret_cast<float4*>(out[row]) = {factor * four.x, factor * four.y, factor * four.z, factor * four.w};
      });
    }
  };

  const Panels& all;
  const Rows<const Half>& x = all.x;
  int inputs = all.inputs;
  int steps = all.split_steps;

  __device__ static int dealt(int output) { return output; }
  __device__ Place tile(int index) const {
    const int split = index % all.splits;
    index /= all.splits;
    const int output_tile = index / all.row_tiles;
    const int first_row = index % all.row_tiles * all.tile_rows;
    return {output_tile < all.output_tiles() ? min(x.rows - first_row, all.tile_rows) : 0, first_row,
            output_tile * Tile::kPanels, split, split * steps};
  }
  __device__ int source(Place tile, int row) const { return tile.first_row + row; }
  __device__ uint32_t note(Place tile, int row) const {
    return __float_as_uint(all.gate_logit.empty() ? 1.0F : sigmoid(all.gate_logit[tile.first_row + row][0]));
  }
  __device__ Panel panel(Place tile, int half) const {
    const int number = tile.first_panel + half;
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxGemms; ++i) {
      if (number >= all.first_panel[i] && !all.gemms[i].weights.empty()) index = i;
    }
    return {
        all,       all.gemms[index], tile.rows, tile.first_row, (number - all.first_panel[index]) * Tile::kPanelOutputs,
        tile.split};
  }
};

template <class Fragment>
__global__ void __launch_bounds__(Tile::kThreads, 1) warpgroups_kernel(const __grid_constant__ Panels panels) {
  enter_kernel();
  multiply_warpgroup_tiles(DenseWork<Fragment>{panels});
}

}  // namespace

bool runs_warpgroup_code() {
  bool result = false;
  check(cudaMemcpyFromSymbol(&result, kRunsWarpgroupCode, sizeof(result)), "loading a kernel");
  return result;
}

int warpgroup_tiles(int rows, int outputs) { return ceil_div(rows, Tile::kRows) * ceil_div(outputs, Tile::kOutputs); }

bool linear_warpgroups(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, int splits,
                       int64_t split_stride) {
  const Matrix& first = gemms.front().weights;
  // Converting FP32 weights takes registers that the sums do not leave.
  if (first.format.encoding == MatrixEncoding::kF32) return false;
  Panels panels{.x = input.x,
                .inputs = first.cols,
                .splits = splits,
                .split_steps = ceil_div(first.cols, kStepInputs) / splits,
                .split_stride = split_stride,
                .first_matrix = first,
                .gate_logit = input.gate_logit};
  std::ranges::copy(gemms, panels.gemms);
  for (int i = 0; i < kMaxGemms; ++i) {
    panels.first_panel[i + 1] = panels.first_panel[i] + ceil_div(panels.gemms[i].weights.rows, Tile::kPanelOutputs);
  }
  const int multiprocessors = queue.architecture.multiprocessors;
  const int rows = input.x.rows;
  // With fewer tiles it pays to split the inputs too, as linear_tiled.cu does.
  if (int64_t{ceil_div(rows, 32)} * splits * panels.output_tiles() < multiprocessors / 2) return false;
  panels.tile_rows = Tile::choose_rows(queue.architecture, rows, splits * panels.output_tiles());
  panels.row_tiles = ceil_div(rows, panels.tile_rows);

  const auto launch_with = [&]<class Fragment>(std::type_identity<Fragment>) {
    if constexpr (!std::is_same_v<Fragment, MatrixFragment<F32Decoder>>) {
      launch<warpgroups_kernel<Fragment>>(queue, "gemm_warpgroups", Tile::shape(queue.architecture), panels);
    }
  };
  if (first.format.encoding == MatrixEncoding::kInt8 && first.format.group % kStepInputs == 0) {
    launch_with(std::type_identity<Int8StepFragment>{});
  } else {
    with_common_fragment(first.format, launch_with);
  }
  return true;
}

}  // namespace volley::cuda
