// The `up` matrix of a hyper-connection read of many rows, and the mix of the streams, in one kernel. A warp takes
// eight columns of all four streams, so that the logits, which are four times the result, never leave its registers.

#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/tile.cuh"
#include "kernels/cuda/hyper/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kStreams = 4;
// Several blocks of these share an SM, so that one multiplies while another reads the residual.
using SomeRowsTile = TileShape<TileChoices{.rows = 32, .steps = 2, .registers = 40}>;
using ManyRowsTile = TileShape<TileChoices{.rows = 64}>;

struct Mix {
  ResidualRead op;
  FragmentMatrix up;
  Operands activated;
  Rows<const float> inverse_rms;
};

// What the fragment at `output` of a tile is for. Bits 0 and 2 of its number give the stream.
struct StreamColumns {
  int stream, col;

  template <class Shape>
  __device__ static StreamColumns of(int output) {
    const int fragment = output / kFragmentOutputs;
    return {fragment % 2 + (fragment / 2 & 2), static_cast<int>(blockIdx.x) * (Shape::kOutputs / kStreams) +
                                                   kFragmentOutputs * (fragment / 8 * 2 + fragment / 2 % 2)};
  }
};

// Grid: (columns, rows). It normalises the residual again in FP32: with the FP16 operands, a row could choose other
// experts here than in a step of a few rows.
template <class Shape, class Fragment>
__global__ void __launch_bounds__(Shape::kThreads, 1) mix_kernel(const __grid_constant__ Mix mix) {
  using Warp = WarpTile<Shape::kRows>;
  release_next_kernel();
  const ResidualRead& op = mix.op;
  const int first_row = Shape::kAlone ? 0 : blockIdx.y * Shape::kRows;
  const int rows = min(op.out.rows - first_row, Shape::kRows);
  const auto place_of = [&](int output) {
    const auto [stream, col] = StreamColumns::of<Shape>(output);
    return stream * op.shape.hidden + col;
  };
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
                                mix.inverse_rms[own][StreamColumns::of<Shape>(output).stream] / kStreams,
                                four_at(op.weights.norm.data() + place_of(output)));
    sums = {sigmoid(sums.x) * n.x, sigmoid(sums.y) * n.y, sigmoid(sums.z) * n.z, sigmoid(sums.w) * n.w};
  });
  // Each exchange halves the columns that a lane is left with, so the lane of stream s ends with column s.
  tile.for_each([&](int row, int output, float4 sums) {
    const auto [stream, col] = StreamColumns::of<Shape>(output);
    const auto add = [](bool second, float low, float high, int lanes) {
      return (second ? high : low) + __shfl_xor_sync(kAllLanes, second ? low : high, lanes);
    };
    const bool odd = stream % 2 != 0;
    const float mean = add(stream >= 2, add(odd, sums.x, sums.y, Warp::kLowFragmentLanes),
                           add(odd, sums.z, sums.w, Warp::kLowFragmentLanes), Warp::kHighFragmentLanes);
    if (row < rows) op.out[first_row + row][col + stream] = mean;
  });
}

template <class Shape, class Fragment>
void launch_tiles(const Queue& queue, const Mix& mix) {
  const dim3 grid(mix.op.shape.hidden / (Shape::kOutputs / kStreams), ceil_div(mix.op.out.rows, Shape::kRows));
  launch<mix_kernel<Shape, Fragment>>(queue, "hyper_up_mix", Shape::launch_shape(queue.architecture, grid), mix);
}

template <class Fragment>
bool launch_mix(const Queue& queue, const Mix& mix) {
  if (mix.op.out.rows <= ShortTile::kRows) {
    launch_tiles<ShortTile, Fragment>(queue, mix);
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
