// The MoE as a grouped GEMM, for steps in which an expert has more than a few rows, as in prefill. A block multiplies
// one batch of an expert's (row, route) pairs by a tile of its outputs.

#include <cstdint>
#include <utility>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/tile.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"

namespace volley::cuda {
namespace {

template <class Bank>
using FragmentOf = decltype(std::declval<Bank>().template fragment<1>(0, 0));

// For experts with few pairs each, whose weights must stream at the memory's speed.
template <class Bank>
using ThinTile =
    TileShape<TileChoices{.rows = 32, .steps = FragmentOf<Bank>::kRegisters <= 6 ? 4 : 2, .registers = 36}>;
template <class Bank>
using TallTile = TileShape<TileChoices{.rows = 96}>;

// The prefetch distance of a tile whose stages are one step. An expert's weights come from DRAM, whose latency is
// longer.
template <class Tile>
constexpr int kStepsAhead = Tile::kSteps > 1 ? 0 : 3;

// A block is (tile of outputs, batch). x[row_of(pair)] is a pair's input; emit(pair, output, sums) takes its results.
template <class Tile, class Bank, class RowOf, class Emit>
__device__ __forceinline__ void multiply_batch(const Bank& bank, const MoeScratch& scratch, const Operands& x,
                                               RowOf row_of, Emit emit) {
  __shared__ int pairs[Tile::kRows];
  const ExpertBatch batch = scratch.batches.data()[blockIdx.y];
  if (batch.count == 0) return;
  bank.prepare();
  const int first_output = blockIdx.x * Tile::kOutputs;
  BlockTile<Tile> tile;
  tile.template multiply<kStepsAhead<Tile>>(
      bank.template fragment<1>(batch.slot, first_output + Tile::fragment_output()), {x, batch.count, bank.inputs()},
      [&](int row) { return row_of(pairs[row]); },
      [&] {
        if (threadIdx.x < batch.count) pairs[threadIdx.x] = scratch.order.data()[batch.first + threadIdx.x];
        __syncthreads();
      });
  tile.for_each([&](int row, int output, float4 sums) {
    if (row < batch.count) emit(pairs[row], first_output + output, sums);
  });
}

// Plain weights leave no registers for a third block on an SM.
template <class Tile, class Bank>
constexpr int kFewestBlocks = Tile::kRows > 32 || FragmentOf<Bank>::kRegisters >= 32 ? 2 : 3;

template <class Tile, class Bank>
__global__ void __launch_bounds__(Tile::kThreads, kFewestBlocks<Tile, Bank>)
    gate_up_kernel(Bank bank, MoeScratch scratch, Operands x, int top_k) {
  enter_kernel();
  multiply_batch<Tile>(
      bank, scratch, x, [&](int pair) { return pair / top_k; },
      [&](int pair, int output, float4 sums) {
        if (output / 2 >= scratch.intermediate.cols) return;
        *reinterpret_cast<uint32_t*>(scratch.intermediate[pair] + output / 2) =
            ExpertRounding<Bank, true>::swiglu(bank, output, sums);
      });
}

template <class Tile, class Bank>
__global__ void __launch_bounds__(Tile::kThreads, kFewestBlocks<Tile, Bank>)
    down_kernel(Bank bank, MoeScratch scratch) {
  enter_kernel();
  multiply_batch<Tile>(
      bank, scratch, {scratch.intermediate}, [](int pair) { return pair; },
      [&](int pair, int output, float4 sums) {
        if (output < bank.outputs()) store_halves(scratch.results[pair] + output, sums);
      });
}

template <template <class> class Tile>
void multiply_by_tiles(const Queue& queue, const Moe& op, const MoeScratch& ungrouped) {
  const MoeScratch scratch = group_pairs(queue, op, ungrouped, Tile<AwqExperts>::kRows);
  const auto tiles = [&]<class Bank>(const Bank& bank) {
    const dim3 grid(ceil_div(bank.outputs(), Tile<Bank>::kOutputs), scratch.batches.size());
    return Tile<Bank>::launch_shape(queue.architecture, grid);
  };
  with_prefill_bank(op.weights.pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
    launch<gate_up_kernel<Tile<Bank>, Bank>>(queue, "experts_grouped_w13", tiles(gate_up), gate_up, scratch,
                                             as_operands(queue.architecture, scratch.operands), op.shape.top_k);
  });
  with_prefill_bank(op.weights.pool, ExpertMatrix::kDown, [&]<class Bank>(const Bank& down) {
    launch<down_kernel<Tile<Bank>, Bank>>(queue, "experts_grouped_w2", tiles(down), down, scratch);
  });
}

}  // namespace

void moe_grouped(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  // The pairs of an average expert up to which thin tiles beat the others, on an H100.
  const int most_thin = queue.architecture.warpgroups ? 24 : 40;
  if (op.x.rows * op.shape.top_k <= most_thin * op.shape.experts) {
    multiply_by_tiles<ThinTile>(queue, op, scratch);
  } else if (!multiply_by_warpgroups(queue, op, scratch)) {
    multiply_by_tiles<TallTile>(queue, op, scratch);
  }
}

}  // namespace volley::cuda
