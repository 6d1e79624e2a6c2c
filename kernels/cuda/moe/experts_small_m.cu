// The MoE as small-M GEMMs, for a batch of decodes, a speculative window or a short prompt, where most experts have one
// row or a few. An expert is read once for up to eight of its (row, route) pairs, by many small blocks that keep DRAM
// busy.

#include <array>
#include <cstdint>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"

namespace volley::cuda {
namespace {

static_assert(ExpertBatch::kSmallest == kMTileRows);

constexpr int kWarps = 4;
constexpr int kWarpFragments = kWarpOutputs / kFragmentOutputs;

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

// Grid: (32 outputs, batch), with the inputs split over the warps. It releases the down kernel only after its own wait,
// so that the down kernel may read the batches before it waits.
template <class Bank>
__global__ void __launch_bounds__(kWarps* kWarp, 1) gate_up_kernel(Bank bank, MoeScratch scratch, int top_k) {
  __shared__ float4 parts[kWarps][kMTileRows][kWarpFragments];
  __shared__ int pairs[kMTileRows];
  bank.prepare();
  await_earlier_kernels();
  release_next_kernel();
  const auto [slot, count, pair] = OwnBatch(scratch);
  if (count == 0) return;
  const auto x = [&, pair = pair] { return std::array{pair < 0 ? nullptr : scratch.operands[pair / top_k]}; };
  const int warp = warp_uniform(warp_index());
  const int first_output = blockIdx.x * kWarpOutputs;
  multiply_small_m(
      bank.template fragment<Bank::kGemvChunks>(slot, first_output + kFragmentOutputs * ExpertGemv::fragment()), x,
      bank.inputs(), warp, kWarps, [&](int row, int fragment, float4 sums) { parts[warp][row][fragment] = sums; });
  if (warp == 0 && ExpertGemv::slab() == 0) pairs[ExpertGemv::fragment()] = pair;
  __syncthreads();

  const int row = threadIdx.x / kWarpFragments;
  const int fragment = threadIdx.x % kWarpFragments;
  const int output = first_output + kFragmentOutputs * fragment;
  if (row >= count || output / 2 >= scratch.intermediate.cols) return;
  float4 sums{};
#pragma unroll
  for (int i = 0; i < kWarps; ++i) sums = sums + parts[i][row][fragment];
  *reinterpret_cast<uint32_t*>(scratch.intermediate[pairs[row]] + output / 2) =
      ExpertRounding<Bank, true>::swiglu(bank, output, sums);
}

// Grid: (32 outputs for each warp, batch).
template <class Bank>
__global__ void __launch_bounds__(kWarps* kWarp, 1) down_kernel(Bank bank, MoeScratch scratch) {
  __shared__ int pairs[kWarps][kMTileRows];
  release_next_kernel();
  bank.prepare();
  const OwnBatch batch(scratch);
  const int warp = warp_uniform(warp_index());
  const int first_output = (blockIdx.x * kWarps + warp) * kWarpOutputs;
  if (batch.count == 0 || first_output >= bank.outputs()) return await_earlier_kernels();
  const auto x = [&] {
    if (ExpertGemv::slab() == 0) pairs[warp][ExpertGemv::fragment()] = batch.pair;
    __syncwarp();
    await_earlier_kernels();
    return std::array{batch.pair < 0 ? nullptr : scratch.intermediate[batch.pair]};
  };
  multiply_small_m(
      bank.template fragment<Bank::kGemvChunks>(batch.slot, first_output + kFragmentOutputs * ExpertGemv::fragment()),
      x, bank.inputs(), 0, 1, [&](int row, int fragment, float4 sums) {
        const int output = first_output + kFragmentOutputs * fragment;
        if (row < batch.count && output < bank.outputs())
          store_halves(scratch.results[pairs[warp][row]] + output, sums);
      });
}

}  // namespace

void moe_small_m(const Queue& queue, const Moe& op, const MoeScratch& ungrouped) {
  const int top_k = op.shape.top_k;
  const MoeScratch scratch = group_pairs(queue, op, ungrouped, kMTileRows);
  const auto blocks = [&](int outputs, int tiles) {
    return LaunchShape{dim3(ceil_div(outputs, tiles * kWarpOutputs), scratch.batches.size()), dim3(kWarps * kWarp)};
  };
  with_decode_bank(op.weights.pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
    launch<gate_up_kernel<Bank>>(queue, "experts_banded_w13", blocks(gate_up.outputs(), 1), gate_up, scratch, top_k);
  });
  with_decode_bank(op.weights.pool, ExpertMatrix::kDown, [&]<class Bank>(const Bank& down) {
    launch<down_kernel<Bank>>(queue, "experts_banded_w2", blocks(down.outputs(), kWarps), down, scratch);
  });
}

}  // namespace volley::cuda
