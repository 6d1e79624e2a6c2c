// What comes before and after the experts' GEMMs in a step of several rows: routing, sorting the (row, route) pairs by
// expert, and summing each row's results in router order.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/linear_tiled.h"
#include "kernels/cuda/gemm/weight_fragments.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/routing.cuh"
#include "kernels/cuda/moe/shared_down.cuh"
#include "kernels/gemv_shape.h"

namespace volley::cuda {
namespace {

// A thread for each expert.
constexpr int kMostSortThreads = MoeShape::kMaxExperts;
constexpr int kSumThreads = 128;

__device__ __forceinline__ void route_row(const Router& router, int row, int32_t* experts) {
  const int expert = router.choose(row, router.top_k());
  if (expert >= 0) experts[row * router.top_k() + lane_index()] = expert;
  router.record(row, expert);
}

// A block is one warp and routes one row.
__global__ void route_kernel(Router router, int32_t* experts) {
  enter_kernel();
  route_row(router, blockIdx.x, experts);
}

struct Sort {
  MoeScratch scratch;
  SlotMap map;
  int experts;
  int batch_pairs;
  int blocks;  // a power of two; each places the pairs of some experts

  // Of the expert that has the thread's number.
  __device__ int own_slot() const { return map.slot(threadIdx.x < experts ? static_cast<int>(threadIdx.x) : -1); }
};

// The sum of the values of the threads before the calling one. `total` gets that of all.
__device__ int2 sum_before(int2 own, int2& total) {
  __shared__ int2 warp_sums[kWarp];
  const int2 through{inclusive_warp_sum(own.x), inclusive_warp_sum(own.y)};
  if (lane_index() == kWarp - 1) warp_sums[warp_index()] = through;
  __syncthreads();
  const int2 of_warp = lane_index() * kWarp < blockDim.x ? warp_sums[lane_index()] : int2{};
  const int2 warps{inclusive_warp_sum(of_warp.x), inclusive_warp_sum(of_warp.y)};
  const auto of_lane = [&](int lane) {
    return int2{__shfl_sync(kAllLanes, warps.x, lane), __shfl_sync(kAllLanes, warps.y, lane)};
  };
  total = of_lane(kWarp - 1);
  const int2 with_own_warp = of_lane(warp_index());
  const int2 own_warp = warp_sums[warp_index()];
  return {with_own_warp.x - own_warp.x + through.x - own.x, with_own_warp.y - own_warp.y + through.y - own.y};
}

// Calls visit(pair, its expert) for the calling thread's share of the pairs, with several loads in flight.
template <class Visitor>
__device__ __forceinline__ void for_pairs(std::span<const int32_t> experts, Visitor visit) {
  constexpr int kTogether = 8;
  const int pairs = static_cast<int>(experts.size());
#pragma unroll 1
  for (int first = threadIdx.x; first < pairs; first += kTogether * blockDim.x) {
    int found[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      found[i] = first + i * blockDim.x < pairs ? experts.data()[first + i * blockDim.x] : -1;
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (found[i] >= 0) visit(first + i * blockDim.x, found[i]);
    }
  }
}

// Lists the pairs by expert, and cuts those of each expert that has a slot into even batches. Their order within an
// expert is left to chance, since a pair's result does not depend on its place in a batch.
__device__ __forceinline__ void sort_pairs(const Sort& sort, std::span<const int32_t> experts, int slot, int block) {
  __shared__ int places[kMostSortThreads];
  const int expert = threadIdx.x;
  places[expert] = 0;
  __syncthreads();
  for_pairs(experts, [&](int /*pair*/, int found) { atomicAdd(&places[found], 1); });
  __syncthreads();

  const int count = places[expert];
  const int own_batches = slot < 0 ? 0 : ceil_div(count, sort.batch_pairs);
  int2 total;
  const auto [first_pair, first_batch] = sum_before({count, own_batches}, total);
  places[expert] = first_pair;
  if (block == 0) {
    const std::span<ExpertBatch> batches = sort.scratch.batches;
    // The tiled GEMMs take rows in steps of 16. The small-M kernels have other arithmetic for a very short batch, so
    // that must not be what is left of a long one.
    const int unit = sort.batch_pairs == ExpertBatch::kSmallest ? 1 : 16;
    for (int batch = 0, first = 0; batch < own_batches; ++batch) {
      const int size = min(round_up(ceil_div(count - first, own_batches - batch), unit), count - first);
      batches.data()[first_batch + batch] = {slot, first_pair + first, size};
      first += size;
    }
    for (int batch = total.y + threadIdx.x; batch < batches.size(); batch += blockDim.x) batches.data()[batch] = {};
  }
  __syncthreads();
  for_pairs(experts, [&](int pair, int found) {
    if ((found & (sort.blocks - 1)) == block) sort.scratch.order.data()[atomicAdd(&places[found], 1)] = pair;
  });
}

__global__ void __launch_bounds__(kMostSortThreads) sort_kernel(const __grid_constant__ Sort sort) {
  enter_kernel();
  sort_pairs(sort, sort.scratch.experts, sort.own_slot(), blockIdx.x);
}

constexpr int kJointThreads = SharedDown::kWarps * kWarp;

constexpr int kMostJointRows = 128;

struct Joint {
  Router router;
  Sort sort;
  int routing_blocks;
  int* ticket;
  Rows<const float> x;
  SharedDown shared;
};

// The first blocks route, and the last of them to end sorts. Then a block for each row of `x` rounds it to FP16, and
// the rest apply the shared expert.
__global__ void __launch_bounds__(kJointThreads, 1)
    route_and_sort_kernel(const Link link, const __grid_constant__ Joint op) {
  __shared__ int32_t experts[kMostJointRows * MoeShape::kMaxTopK];
  const Turn turn(link);
  const Sort& sort = op.sort;
  const int x_row = blockIdx.x - op.routing_blocks;
  if (x_row >= op.x.rows) return op.shared.run(x_row - op.x.rows, turn);
  if (threadIdx.x < sort.map.table.size()) prefetch_to_l2(sort.map.table.data() + threadIdx.x);
  turn.await();
  if (x_row >= 0) {
    const OperandRow<float> row{op.x[x_row], op.x.cols};
    const Rows<Half> operands = sort.scratch.operands;
    for (int k = 4 * threadIdx.x; k < operands.cols; k += 4 * blockDim.x)
      *reinterpret_cast<uint2*>(operands[x_row] + k) = row.pack(row.fetch(k));
    return;
  }
  const int slot = sort.own_slot();
  const std::span<int32_t> of_all = sort.scratch.experts;
  const bool alone = op.routing_blocks == 1;
  if (const int row = warp_uniform(warp_index()) * op.routing_blocks + blockIdx.x; row < sort.scratch.logits.rows)
    route_row(op.router, row, alone ? experts : of_all.data());
  if (!alone) {
    if (!arrives_last(op.ticket, op.routing_blocks)) return;
    for (int pair = threadIdx.x; pair < of_all.size(); pair += kJointThreads)
      experts[pair] = __ldcg(of_all.data() + pair);
  }
  sort_pairs(sort, {experts, of_all.size()}, slot, 0);
}

// A thread sums four outputs of one row over its routes.
__global__ void sum_kernel(const Link link, MoeScratch scratch, int top_k, bool accumulate, Rows<float> out) {
  const Turn turn(link);
  turn.await();
  const int row = blockIdx.x;
  const int output = kFragmentOutputs * (blockIdx.y * blockDim.x + threadIdx.x);
  float sums[kFragmentOutputs] = {};
  // All loads are in flight together. The result of a route with no slot is whatever the scratch held.
  uint2 results[MoeShape::kMaxTopK] = {};
  const int own = row * top_k + min(lane_index(), top_k - 1);
  const float own_weight = scratch.route_weights.data()[own];
  const int own_slot = scratch.slots.data()[own];
#pragma unroll
  for (int route = 0; route < MoeShape::kMaxTopK; ++route) {
    if (route < top_k && output < out.cols)
      results[route] = *reinterpret_cast<const uint2*>(scratch.results[row * top_k + route] + output);
  }
  float* target = out[row] + output;
  float shared[kFragmentOutputs];
#pragma unroll
  for (int i = 0; i < kFragmentOutputs; ++i) shared[i] = accumulate && output + i < out.cols ? target[i] : 0.0F;
  const uint32_t present = __ballot_sync(kAllLanes, own_slot >= 0);
#pragma unroll
  for (int route = 0; route < MoeShape::kMaxTopK; ++route) {
    if (route >= top_k) break;
    const float weight = __shfl_sync(kAllLanes, own_weight, route);
    const uint2 result = (present >> route & 1) != 0 ? results[route] : uint2{};
    const float2 low = __half22float2(as_half2(result.x));
    const float2 high = __half22float2(as_half2(result.y));
    const float values[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kFragmentOutputs; ++i) {
    if (output + i < out.cols) target[i] = sums[i] + shared[i];
  }
}

}  // namespace

bool routes_in_one_launch(const Moe& op) { return op.x.rows <= kMostJointRows && op.shape.experts <= kJointThreads; }

bool groups_with_shared_down(const Moe& op) { return routes_in_one_launch(op) && SharedDown::takes(op.shape); }

MoeScratch group_pairs(const Queue& queue, const Moe& op, MoeScratch scratch, int batch_pairs) {
  constexpr int kBlockPairs = 2048;
  constexpr unsigned kMostBlocks = 16;
  const int rows = op.x.rows;
  const int pairs = rows * op.shape.top_k;
  scratch.batches = scratch.batches.first(ExpertBatch::most(pairs, op.shape.experts, batch_pairs));
  const Router router(op, scratch);
  const unsigned blocks = std::min(std::bit_ceil<unsigned>(ceil_div(pairs, kBlockPairs)), kMostBlocks);
  const Sort sort{scratch, router.map(), op.shape.experts, batch_pairs, static_cast<int>(blocks)};
  const int threads = std::min(std::max(round_up(op.shape.experts, kWarp), rows * kWarp), kMostSortThreads);
  if (routes_in_one_launch(op)) {
    const int routing_blocks = ceil_div(rows, SharedDown::kWarps);
    const Rows<const float> x = op.x.first(rows <= kFewRows ? rows : 0);
    const int busy = routing_blocks + x.rows;
    const SharedDown shared =
        groups_with_shared_down(op) ? SharedDown(queue.architecture, op, scratch, busy) : SharedDown();
    const LaunchShape shape{dim3(busy + shared.blocks()), dim3(kJointThreads), shared.shared_bytes()};
    launch<route_and_sort_kernel>(queue, "experts_route_sort", shape,
                                  Joint{router, sort, routing_blocks, queue.tickets, x, shared});
  } else {
    if (rows <= kFewRows) round_operands(queue, op.x, {scratch.operands});
    launch<route_kernel>(queue, "experts_route", {dim3(rows), dim3(kWarp)}, router, scratch.experts.data());
    launch<sort_kernel>(queue, "experts_sort", {dim3(blocks), dim3(threads)}, sort);
  }
  return scratch;
}

void sum_routes(const Queue& queue, const Moe& op, const MoeScratch& scratch, bool accumulate) {
  const MoeShape& shape = op.shape;
  launch<sum_kernel>(queue, "experts_sum",
                     {dim3(op.x.rows, ceil_div(shape.hidden, kFragmentOutputs * kSumThreads)), dim3(kSumThreads)},
                     scratch, shape.top_k, accumulate, op.out);
}

}  // namespace volley::cuda
