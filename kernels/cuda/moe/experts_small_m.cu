// The MoE as small-M GEMMs, for 4 to 32 rows: a batch of decodes or a speculative window, where most experts have one
// row or a few. An expert is read once for up to eight of its (row, route) pairs, by many small blocks that keep DRAM
// busy.

#include <cstdint>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/routing.cuh"

namespace volley::cuda {
namespace {

static_assert(SmallBatch::kMaxPairs == kMTileRows && kMaxSmallMRows <= 32);

constexpr int kRouteWarps = 16;
constexpr int kWarps = 4;
constexpr int kWarpFragments = kWarpOutputs / kFragmentOutputs;

// Block 0 routes all rows, and block 1 + r rounds row r to FP16.
__global__ void __launch_bounds__(kRouteWarps* kWarp)
    route_kernel(Router router, Rows<const float> x, MoeScratch scratch) {
  __shared__ uint32_t rows_of[MoeShape::kMaxExperts];
  __shared__ int16_t expert_of[kMaxSmallMRows * MoeShape::kMaxTopK];
  __shared__ uint8_t route_of[kMaxSmallMRows][MoeShape::kMaxExperts];
  for (int expert = threadIdx.x; expert < MoeShape::kMaxExperts; expert += blockDim.x) rows_of[expert] = 0;
  enter_kernel();
  if (blockIdx.x > 0) {
    const OperandRow<float> row{x[blockIdx.x - 1], x.cols};
    for (int k = 4 * threadIdx.x; k < scratch.operands.cols; k += 4 * blockDim.x) {
      *reinterpret_cast<uint2*>(scratch.operands[blockIdx.x - 1] + k) = row.pack(row.fetch(k));
    }
    return;
  }
  __syncthreads();
  const int top_k = router.top_k();
#pragma unroll 1
  for (int row = warp_uniform(warp_index()); row < x.rows; row += kRouteWarps) {
    const int expert = router.choose(row, top_k);
    if (expert >= 0) {
      expert_of[row * top_k + lane_index()] = static_cast<int16_t>(expert);
      route_of[row][expert] = lane_index();
      atomicOr(&rows_of[expert], 1U << row);
    }
    router.record(row, expert);
  }
  __syncthreads();

  // Every eighth pair of an expert starts a batch. The entries of the other pairs get no slot.
  for (int pair = threadIdx.x; pair < x.rows * top_k; pair += blockDim.x) {
    const int expert = expert_of[pair];
    const uint32_t before = rows_of[expert] & ((1U << pair / top_k) - 1);
    SmallBatch& batch = scratch.small_batches.data()[pair];
    batch.slot = __popc(before) % SmallBatch::kMaxPairs == 0 ? scratch.slots.data()[pair] : -1;
    uint32_t left = rows_of[expert] - before;
#pragma unroll
    for (int i = 0; i < SmallBatch::kMaxPairs; ++i, left &= left - 1) {
      const int row = __ffs(left) - 1;
      batch.pairs[i] = static_cast<int16_t>(row < 0 ? -1 : row * top_k + route_of[row][expert]);
    }
  }
}

// Grid: (32 outputs, batch), with the inputs split over the warps. It releases the down kernel only after its own wait,
// so that the down kernel may read the batches before it waits.
template <class Bank>
__global__ void __launch_bounds__(kWarps* kWarp, 1) gate_up_kernel(Bank bank, MoeScratch scratch, int top_k) {
  __shared__ float4 parts[kWarps][kMTileRows][kWarpFragments];
  bank.prepare();
  await_earlier_kernels();
  release_next_kernel();
  const SmallBatch& batch = scratch.small_batches.data()[blockIdx.y];
  const int slot = warp_uniform(batch.slot);
  const int pair = batch.pairs[ExpertGemv::fragment()];
  if (slot < 0) return;
  const Half* const x[] = {pair < 0 ? nullptr : scratch.operands[pair / top_k]};
  const int warp = warp_uniform(warp_index());
  const int first_output = blockIdx.x * kWarpOutputs;
  multiply_small_m(
      bank.template fragment<Bank::kGemvChunks>(slot, first_output + kFragmentOutputs * ExpertGemv::fragment()), x,
      bank.inputs(), warp, kWarps, [] {},
      [&](int row, int fragment, float4 sums) { parts[warp][row][fragment] = sums; });
  __syncthreads();

  const int row = threadIdx.x / kWarpFragments;
  const int fragment = threadIdx.x % kWarpFragments;
  const int output = first_output + kFragmentOutputs * fragment;
  if (row >= kMTileRows || batch.pairs[row] < 0 || output / 2 >= scratch.intermediate.cols) return;
  float4 sums{};
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    const float4 part = parts[i][row][fragment];
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  *reinterpret_cast<uint32_t*>(scratch.intermediate[batch.pairs[row]] + output / 2) =
      ExpertRounding<Bank, true>::swiglu(bank, output, sums);
}

// Grid: (32 outputs for each warp, batch).
template <class Bank>
__global__ void __launch_bounds__(kWarps* kWarp, 1) down_kernel(Bank bank, MoeScratch scratch) {
  release_next_kernel();
  bank.prepare();
  const SmallBatch& batch = scratch.small_batches.data()[blockIdx.y];
  const int slot = warp_uniform(__ldcg(&batch.slot));
  const int pair = __ldcg(&batch.pairs[ExpertGemv::fragment()]);
  const int first_output = (blockIdx.x * kWarps + warp_uniform(warp_index())) * kWarpOutputs;
  if (slot < 0 || first_output >= bank.outputs()) return await_earlier_kernels();
  const Half* const x[] = {pair < 0 ? nullptr : scratch.intermediate[pair]};
  multiply_small_m(
      bank.template fragment<Bank::kGemvChunks>(slot, first_output + kFragmentOutputs * ExpertGemv::fragment()), x,
      bank.inputs(), 0, 1, [] { await_earlier_kernels(); },
      [&](int row, int fragment, float4 sums) {
        const int output = first_output + kFragmentOutputs * fragment;
        if (batch.pairs[row] < 0 || output >= bank.outputs()) return;
        *reinterpret_cast<uint2*>(scratch.results[batch.pairs[row]] + output) = {pack_operands(sums.x, sums.y),
                                                                                 pack_operands(sums.z, sums.w)};
      });
}

}  // namespace

void moe_small_m(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  const int top_k = op.shape.top_k;
  launch<route_kernel>(queue, "experts_band", {dim3(1 + op.x.rows), dim3(kRouteWarps * kWarp)}, Router(op, scratch),
                       op.x, scratch);
  const auto blocks = [&](int outputs, int tiles) {
    return LaunchShape{dim3(ceil_div(outputs, tiles * kWarpOutputs), op.x.rows * top_k), dim3(kWarps * kWarp)};
  };
  with_decode_bank(op.weights.pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
    launch<gate_up_kernel<Bank>>(queue, "experts_banded_w13", blocks(gate_up.outputs(), 1), gate_up, scratch, top_k);
  });
  with_decode_bank(op.weights.pool, ExpertMatrix::kDown, [&]<class Bank>(const Bank& down) {
    launch<down_kernel<Bank>>(queue, "experts_banded_w2", blocks(down.outputs(), kWarps), down, scratch);
  });
  sum_routes(queue, op, scratch, op.shape.shared_width > 0);
}

}  // namespace volley::cuda
