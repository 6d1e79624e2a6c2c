// The `up` matrix of a hyper-connection read of many rows, and the mix of the streams, in one kernel. A warp takes
// eight columns of all four streams, so that the logits, which are four times the result, never leave its registers.

#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/tile.cuh"
#include "kernels/cuda/gemm/warpgroup_tile.cuh"
#include "kernels/cuda/hyper/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kStreams = 4;
// Several blocks of these share an SM, so that one multiplies while another reads the residual.
using FewRowsTile = TileShape<TileChoices{.rows = 16, .teams = 2}>;  // too short for Volta's MMAs
using SomeRowsTile = TileShape<TileChoices{.rows = 32, .teams = 2}>;
using ManyRowsTile = TileShape<TileChoices{.rows = 64}>;

struct Mix {
  ResidualRead op;
  FragmentMatrix up;
  Operands activated;
  Rows<const float> inverse_rms;
};

// What the fragment at `output` of a tile is for. Two bits of its number give the stream. After Volta they are 1 and 2,
// so that the lanes which load together share sectors; on Volta, 0 and 2.
struct StreamColumns {
  static constexpr int kLowLanes = kVoltaCode ? 1 : 8;  // between the streams that differ in bit 0
  static constexpr int kHighLanes = 16;

  int stream, col;

  __device__ StreamColumns(int first_col, int output) {
    const int fragment = output / kFragmentOutputs;
    stream = fragment / (kVoltaCode ? 1 : 2) % 2 + (fragment / 2 & 2);
    col = first_col + kFragmentOutputs * (fragment / 8 * 2 + fragment / (kVoltaCode ? 2 : 1) % 2);
  }
  __device__ int place(const ResidualShape& shape) const { return stream * shape.hidden + col; }

  __device__ static float4 weigh(float4 logits, float4 n) {
    return {sigmoid(logits.x) * n.x, sigmoid(logits.y) * n.y, sigmoid(logits.z) * n.z, sigmoid(logits.w) * n.w};
  }
  // Each exchange halves the columns that a lane is left with, so it ends with the sum of column col + stream.
  __device__ float add_streams(float4 terms) const {
    const auto add = [](bool second, float low, float high, int lanes) {
      return (second ? high : low) + __shfl_xor_sync(kAllLanes, second ? low : high, lanes);
    };
    const bool odd = stream % 2 != 0;
    return add(stream >= 2, add(odd, terms.x, terms.y, kLowLanes), add(odd, terms.z, terms.w, kLowLanes), kHighLanes);
  }
};

// Grid: (columns, rows). It normalises the residual again in FP32: with the FP16 operands, a row could choose other
// experts here than in a step of a few rows.
template <class Chosen, class Fragment>
__global__ void __launch_bounds__(Chosen::kThreads, 1) mix_kernel(const __grid_constant__ Mix mix) {
  using Shape = std::conditional_t<kVoltaCode && std::is_same_v<Chosen, FewRowsTile>, SomeRowsTile, Chosen>;
  release_next_kernel();
  const ResidualRead& op = mix.op;
  const int first_row = blockIdx.y * Shape::kRows;
  const int rows = min(op.out.rows - first_row, Shape::kRows);
  const auto columns_of = [](int output) { return StreamColumns(blockIdx.x * (Shape::kOutputs / kStreams), output); };
  const auto place_of = [&](int output) { return columns_of(output).place(op.shape); };
  BlockTile<Shape> tile;
  tile.multiply(
      Fragment(mix.up, place_of(Shape::fragment_output())), {mix.activated, rows, op.shape.low_rank},
      [&](int row) { return first_row + row; },
      [&] {
        await_earlier_kernels();
        // One 128-byte line for each row and stream.
        for (int line = threadIdx.x; line < rows * kStreams; line += Shape::kThreads) {
          prefetch_to_l2(op.residual[first_row + line / kStreams] + line % kStreams * op.shape.hidden +
                         blockIdx.x * (Shape::kOutputs / kStreams));
        }
      });
  if (!tile.add_teams(rows)) return;

  // All loads come before the stores, so that they are in flight together.
  tile.for_each([&](int row, int output, float4& sums) {
    const int own = first_row + min(row, rows - 1);
    const float4 n = normalized(four_at(op.residual[own] + place_of(output)),
                                mix.inverse_rms[own][columns_of(output).stream] / kStreams,
                                four_at(op.weights.norm.data() + place_of(output)));
    sums = StreamColumns::weigh(sums, n);
  });
  tile.for_each([&](int row, int output, float4 sums) {
    const StreamColumns own = columns_of(output);
    const float mean = own.add_streams(sums);
    if (row < rows) op.out[first_row + row][own.col + own.stream] = mean;
  });
}

// The same for Hopper's wgmma GEMM. Neighbouring tiles have the same rows.
template <class Fragment>
struct MixWork {
  static constexpr bool kColdWeights = false;
  static constexpr int kTileCols = WarpgroupTile::kOutputs / kStreams;
  static constexpr int kPanelCols = WarpgroupTile::kPanelOutputs / kStreams;

  struct Place {
    static constexpr int first_step = 0;
    int rows;
    int first_row;
    int first_col;
  };

  struct Panel {
    const Mix& mix;
    Place tile;

    __device__ static bool empty() { return false; }
    // A thread brings one row of the residual into L2. The producer is too far ahead for that.
    __device__ void begin() const {
      const int row = min(static_cast<int>(threadIdx.x % kWarpgroup), tile.rows - 1);
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream)
        prefetch_bulk(mix.op.residual[tile.first_row + row] + stream * mix.op.shape.hidden + tile.first_col,
                      kPanelCols * sizeof(float));
    }
    __device__ Fragment fragment(int output) const {
      return {mix.up, StreamColumns(tile.first_col, output).place(mix.op.shape)};
    }
    __device__ __forceinline__ void store(const PanelSums& sums, const uint32_t* /*notes*/, int output) const {
      constexpr int kTogether = 8;
      const ResidualRead& op = mix.op;
      const StreamColumns own(tile.first_col, output);
      const float4 norm = (1.0F / kStreams) * four_at(op.weights.norm.data() + own.place(op.shape));
      const TileRows<float> residual(op.residual, tile.first_row, own.place(op.shape));
      const TileRows<float> out(op.out, tile.first_row, own.col + own.stream);
      const float* scales = mix.inverse_rms[tile.first_row] + own.stream;
#pragma unroll
      for (int first = 0; first < PanelSums::kOwnRows; first += kTogether) {
        if (first * kLanesPerFragment >= tile.rows) break;
        float4 values[kTogether];
        float scale[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const int row = min(PanelSums::own_row(first + i), tile.rows - 1);
          values[i] = four_at(residual[row]);
          scale[i] = scales[row * static_cast<int>(mix.inverse_rms.stride)];
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const float mean =
              own.add_streams(StreamColumns::weigh(sums.at(first + i), normalized(values[i], scale[i], norm)));
          if (const int row = PanelSums::own_row(first + i); row < tile.rows) *out[row] = mean;
        }
      }
    }
  };

  const Mix& mix;
  int tile_rows;
  const Rows<Half>& x = mix.activated;
  int inputs = mix.op.shape.low_rank;
  int steps = ceil_div(inputs, kStepInputs);

  __device__ static int dealt(int output) { return output; }
  __device__ Place tile(int index) const {
    const int col_tiles = mix.op.shape.hidden / kTileCols;
    const int first_row = index / col_tiles * tile_rows;
    return {max(min(x.rows - first_row, tile_rows), 0), first_row, index % col_tiles * kTileCols};
  }
  __device__ int source(Place tile, int row) const { return tile.first_row + row; }
  __device__ static uint32_t note(Place /*tile*/, int /*row*/) { return 0; }
  __device__ Panel panel(Place tile, int half) const {
    tile.first_col += half * kPanelCols;
    return {mix, tile};
  }
};

template <class Fragment>
__global__ void __launch_bounds__(WarpgroupTile::kThreads, 1)
    warpgroups_kernel(const __grid_constant__ Mix mix, int tile_rows) {
  enter_kernel();
  multiply_warpgroup_tiles(MixWork<Fragment>{mix, tile_rows});
}

template <class Shape, class Fragment>
void launch_tiles(const Queue& queue, const Mix& mix) {
  const dim3 grid(mix.op.shape.hidden / (Shape::kOutputs / kStreams), ceil_div(mix.op.out.rows, Shape::kRows));
  launch<mix_kernel<Shape, Fragment>>(queue, "hyper_up_mix", Shape::launch_shape(queue.architecture, grid), mix);
}

template <class Fragment>
bool launch_mix(const Queue& queue, const Mix& mix) {
  constexpr int kTileCols = MixWork<Fragment>::kTileCols;
  if (const int hidden = mix.op.shape.hidden;
      mix.activated.interleaved && hidden % kTileCols == 0 && mix.op.out.rows >= WarpgroupTile::kRows) {
    launch<warpgroups_kernel<Fragment>>(
        queue, "hyper_up_mix", WarpgroupTile::shape(queue.architecture), mix,
        WarpgroupTile::choose_rows(queue.architecture, mix.op.out.rows, hidden / kTileCols));
  } else if (mix.op.out.rows <= 48 && !queue.architecture.volta()) {
    launch_tiles<FewRowsTile, Fragment>(queue, mix);
  } else if (mix.op.out.rows <= 128) {
    launch_tiles<SomeRowsTile, Fragment>(queue, mix);
  } else {
    launch_tiles<ManyRowsTile, Fragment>(queue, mix);
  }
  return true;
}

}  // namespace

bool multiply_and_mix(const Queue& queue, const ResidualRead& op, const Operands& activated,
                      Rows<const float> inverse_rms) {
  if (op.shape.streams != kStreams || op.shape.hidden % (ManyRowsTile::kOutputs / kStreams) != 0) return false;
  const Mix mix{op, op.weights.up, activated, inverse_rms};
  const MatrixFormat format = op.weights.up.format;
  if (format.encoding == MatrixEncoding::kF16) return launch_mix<MatrixFragment<F16Decoder>>(queue, mix);
  if (format.encoding == MatrixEncoding::kInt8) return launch_mix<MatrixFragment<Int8Decoder>>(queue, mix);
  return format.packed() && format.packing == kQ8ZeroPacking && launch_mix<KnownFragment<kQ8ZeroPacking>>(queue, mix);
}

}  // namespace volley::cuda
