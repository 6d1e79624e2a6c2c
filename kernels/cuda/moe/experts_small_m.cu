// The MoE as small-M GEMMs, for a batch of decodes, a speculative window or a short prompt, where most experts have one
// row or a few. An expert is read once for up to eight of its (row, route) pairs, by many small blocks that keep DRAM
// busy.

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"

namespace volley::cuda {
namespace {

static_assert(ExpertBatch::kSmallest == kMTileRows);

constexpr int kWarps = 4;

// The block's batch, and the pair whose row the calling lane supplies. It bypasses L1, so that it may precede the wait.
struct OwnBatch {
  int slot;
  int count;
  int pair;  // negative past the last

  __device__ explicit OwnBatch(const MoeScratch& scratch) {
    const ExpertBatch& batch = scratch.batches.data()[blockIdx.y];
    const int first = __ldcg(&batch.first);
    slot = warp_uniform(__ldcg(&batch.slot));
    count = warp_uniform(__ldcg(&batch.count));
    pair = ExpertGemv::fragment() < count ? __ldcg(scratch.order.data() + first + ExpertGemv::fragment()) : -1;
  }
};

template <class Bank>
using FragmentOf = decltype(std::declval<Bank>().template fragment<Bank::kGemvChunks>(0, 0));

// A block waits for one load after another, so in a long launch each further block on an SM gains several percent.
template <class Bank, int kTiles>
constexpr int fewest_blocks() {
  constexpr bool kLean = std::is_same_v<Bank, AwqExperts> || std::is_same_v<Bank, KnownExperts<kQ4KPacking>>;
  if (kWarpgroupCode && MultipliesLevels<FragmentOf<Bank>>)
    return std::is_same_v<Bank, KnownExperts<kQ3KPacking>> ? 4 : 5;
  return kWarpgroupCode && kLean && kTiles > 1 ? 6 : 1;
}

// Multiplies the batch's rows, row_of(pair), by `tiles` tiles from `first_output` on, over one of `parts` of the
// inputs. emit(tile, row, fragment, sums) takes the results. Most batches have one or two rows, for which the expert
// GEMV may have quicker arithmetic.
template <class Bank, class RowOf, class Await, class Emit>
__device__ __forceinline__ void multiply_batch(const Bank& bank, const OwnBatch& batch, int first_output, int tiles,
                                               int part, int parts, RowOf row_of, Await await_x, Emit emit) {
  const auto weights_of = [&](int tile) {
    return bank.template fragment<Bank::kGemvChunks>(
        batch.slot, first_output + tile * kWarpOutputs + kFragmentOutputs * ExpertGemv::fragment());
  };
  using Fragment = FragmentOf<Bank>;
  if constexpr (MultipliesLevels<Fragment>) {
    constexpr int kRows = 2;
    __shared__ GemvWindow<kRows> windows[kWarps];
    if (batch.count <= kRows) {
      const auto x = [&](int row) {
        return OperandRow<Half>{row_of(__shfl_sync(kAllLanes, batch.pair, row * kLanesPerFragment)), bank.inputs()};
      };
      return expert_gemv<LevelProduct<Fragment, kRows>, GemvPace{.group = 2, .ahead = false}>(
          weights_of(0), tiles, x, batch.count,
          {part, ceil_div(expert_gemv_steps(bank.inputs(), Fragment::kChunks), parts)}, windows[warp_index()], await_x,
          [&](int tile, int row, float4 sums) { emit(tile, row, ExpertGemv::fragment(), sums); });
    }
  }
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const auto x = [&] {
      if (tile == 0) await_x();
      return std::array{batch.pair < 0 ? nullptr : row_of(batch.pair)};
    };
    multiply_small_m(weights_of(tile), x, bank.inputs(), part, parts,
                     [&](int row, int fragment, float4 sums) { emit(tile, row, fragment, sums); });
  }
}

// Grid: (kTiles tiles of 32 outputs, batch), with the inputs split over the warps. It releases the down kernel
// only after its own wait, so that the down kernel may read the batches before it waits.
template <class Bank, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarp, fewest_blocks<Bank, kTiles>())
    gate_up_kernel(Bank bank, MoeScratch scratch, Divisor by_top_k) {
  __shared__ float4 parts[kTiles][kWarps][kMTileRows][kWarpFragments];
  __shared__ int pairs[kMTileRows];
  bank.prepare();
  await_earlier_kernels();
  release_next_kernel();
  const OwnBatch batch(scratch);
  if (batch.count == 0) return;
  const int warp = warp_uniform(warp_index());
  const int first_output = blockIdx.x * kTiles * kWarpOutputs;
  const int tiles = kTiles == 1 ? 1 : min(kTiles, ceil_div(bank.outputs() - first_output, kWarpOutputs));
  multiply_batch(
      bank, batch, first_output, tiles, warp, kWarps, [&](int pair) { return scratch.operands[by_top_k(pair)]; }, [] {},
      [&](int tile, int row, int fragment, float4 sums) { parts[tile][warp][row][fragment] = sums; });
  if (warp == 0 && ExpertGemv::slab() == 0) pairs[ExpertGemv::fragment()] = batch.pair;
  __syncthreads();

  static_assert(kTiles * kWarpFragments <= kWarp);
  const int tile = lane_index() / kWarpFragments;
  const int fragment = lane_index() % kWarpFragments;
  const int output = first_output + kFragmentOutputs * lane_index();
  if (tile >= tiles || output / 2 >= scratch.intermediate.cols) return;
#pragma unroll 1
  for (int row = warp; row < batch.count; row += kWarps) {
    float4 sums{};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sums = sums + parts[tile][i][row][fragment];
    *reinterpret_cast<uint32_t*>(scratch.intermediate[pairs[row]] + output / 2) =
        ExpertRounding<Bank, true>::swiglu(bank, output, sums);
  }
}

// Grid: (kTiles tiles of 32 outputs for each warp, batch).
template <class Bank, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarp, fewest_blocks<Bank, kTiles>())
    down_kernel(Bank bank, MoeScratch scratch) {
  __shared__ int pairs[kWarps][kMTileRows];
  release_next_kernel();
  bank.prepare();
  const OwnBatch batch(scratch);
  const int warp = warp_uniform(warp_index());
  const int first_output = (blockIdx.x * kWarps + warp) * kTiles * kWarpOutputs;
  if (batch.count == 0 || first_output >= bank.outputs()) return await_earlier_kernels();
  const int tiles = kTiles == 1 ? 1 : min(kTiles, ceil_div(bank.outputs() - first_output, kWarpOutputs));
  const auto await_x = [&] {
    if (ExpertGemv::slab() == 0) pairs[warp][ExpertGemv::fragment()] = batch.pair;
    __syncwarp();
    await_earlier_kernels();
  };
  multiply_batch(
      bank, batch, first_output, tiles, 0, 1, [&](int pair) { return scratch.intermediate[pair]; }, await_x,
      [&](int tile, int row, int fragment, float4 sums) {
        const int output = first_output + tile * kWarpOutputs + kFragmentOutputs * fragment;
        if (row < batch.count && output < bank.outputs())
          store_halves(scratch.results[pairs[warp][row]] + output, sums);
      });
}

}  // namespace

void moe_small_m(const Queue& queue, const Moe& op, const MoeScratch& ungrouped) {
  const MoeScratch scratch = group_pairs(queue, op, ungrouped, kMTileRows);
  const auto batches = static_cast<int>(scratch.batches.size());
  // Starting a warp takes as long as a third of a tile, so each takes two where that leaves enough blocks.
  const auto with_tiles = [&](int outputs, int side_by_side, auto launch_with) {
    constexpr int kEnoughBlocksEach = 32;
    const int blocks = ceil_div(outputs, side_by_side * kWarpOutputs);
    const dim3 block(kWarps * kWarp);
    if (outputs % kWarpOutputs != 0 || blocks * batches < kEnoughBlocksEach * queue.architecture.multiprocessors)
      return launch_with(std::integral_constant<int, 1>{}, LaunchShape{dim3(blocks, batches), block});
    launch_with(std::integral_constant<int, 2>{}, LaunchShape{dim3(ceil_div(blocks, 2), batches), block});
  };
  with_decode_bank(op.weights.pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
    with_tiles(gate_up.outputs(), 1, [&](auto tiles, const LaunchShape& shape) {
      launch<gate_up_kernel<Bank, decltype(tiles)::value>>(queue, "experts_banded_w13", shape, gate_up, scratch,
                                                           Divisor(op.shape.top_k));
    });
  });
  with_decode_bank(op.weights.pool, ExpertMatrix::kDown, [&]<class Bank>(const Bank& down) {
    with_tiles(down.outputs(), kWarps, [&](auto tiles, const LaunchShape& shape) {
      launch<down_kernel<Bank, decltype(tiles)::value>>(queue, "experts_banded_w2", shape, down, scratch);
    });
  });
}

}  // namespace volley::cuda
