// The expert kernels for a few rows, where every (row, route) pair reads its own expert. On FP16 rows with given routes
// they are the AWQ M1 operator; on FP32 rows they also route and apply the shared expert.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/expert_banks.cuh"
#include "kernels/cuda/experts.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operand_rows.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/strip.cuh"

namespace volley::cuda {
namespace {

constexpr int kMaxGateUpWarps = 10;
constexpr int kMaxDownWarps = 16;
// The warps that share the inputs of the shared expert's down matrix.
constexpr int kSharedParts = 6;

// Dense weights, and Volta's products, take too many registers to fetch two steps ahead.
template <class Bank>
constexpr int kInFlight = kVoltaCode ? 1 : Bank::kStripChunks;

// Of the first kernel at its largest, on one multiprocessor.
template <class Bank>
constexpr int kResidentBlocks = std::is_same_v<Bank, AwqExperts> && !kVoltaCode ? 2 : 1;

template <class Bank, class Element>
using Rounding = ExpertRounding<Bank, std::is_same_v<Element, float>>;

// Route r of a row is at row * top_k + r.
struct Routes {
  const int32_t* ids;
  SlotMap map;
  const float* weights;
  int top_k;
};

// The second half of the shared expert; `down` is empty if there is none.
struct SharedExpert {
  Matrix down;
  Rows<const float> gate, up, logit;
};

// A block of the first kernel is (strip, route, row).
__device__ int find_slot(const Routes& routes) {
  return routes.map.slot(routes.ids[blockIdx.z * routes.top_k + blockIdx.y]);
}

// Routing again in every block is quicker than a launch for it.
__device__ int find_slot(const Router& router) {
  __shared__ RoutingRoom room;
  __shared__ int slot;
  int expert = -1;
  const bool routes = warp_uniform(warp_index()) == 0;
  if (routes) {
    expert = router.choose(blockIdx.z, room);
    if (lane_index() == blockIdx.y) slot = router.map().slot(expert);
  }
  __syncthreads();
  if (routes && blockIdx.x == 0 && blockIdx.y == 0) router.record(blockIdx.z, expert);
  return slot;
}

// What the two kernels will need whatever the routes are.
__device__ void prefetch_fixed(const SlotMap& map, const Matrix& shared_down) {
  if (blockIdx.z != 0) return;
  const int part = blockIdx.y * gridDim.x + blockIdx.x;
  const int parts = gridDim.y * gridDim.x;
  prefetch_part(map.table.data(), map.table.size_bytes(), part, parts);
  prefetch_part(shared_down.codes, shared_down.code_bytes(), part, parts);
  prefetch_part(shared_down.scales, shared_down.scale_count() * sizeof(float), part, parts);
}

template <class Bank, class Element>
struct GateUp {
  Bank bank;
  Rows<const Element> x;
  Rows<Half> intermediate;
  // To bring into L2.
  SlotMap map;
  Matrix shared_down;
  Bank down;
  bool prefetch_down;
};

// The warps of a block share the inputs of one strip.
template <class Bank, class Element, class Routing>
__global__ void __launch_bounds__(kMaxGateUpWarps* kWarp, kResidentBlocks<Bank>)
    gate_up_kernel(GateUp<Bank, Element> op, Routing routing) {
  __shared__ float4 parts[kMaxGateUpWarps][kWarpOutputs / kQuad];
  release_next_kernel();
  prefetch_fixed(op.map, op.shared_down);
  await_earlier_kernels();

  const int warp = warp_uniform(warp_index());
  const int slot = warp_uniform(find_slot(routing));
  const int warps = blockDim.x / kWarp;
  const int first_output = blockIdx.x * kWarpOutputs;
  if (slot >= 0) {
    const int inputs = op.bank.inputs();
    multiply_strip<kInFlight<Bank>>(
        op.bank.template quad<Bank::kStripChunks>(slot, first_output + kQuad * Strip::quad()),
        OperandRow<Element>{op.x[blockIdx.z], inputs}, inputs, warp, warps, &parts[warp][0].x);
    if (op.prefetch_down) op.down.prefetch(slot, blockIdx.x, gridDim.x);
  }
  __syncthreads();

  if (threadIdx.x >= kWarpOutputs / kQuad) return;
  float4 sums{};
#pragma unroll
  for (int i = 0; i < kMaxGateUpWarps; ++i) {
    const float4 part = i < warps && slot >= 0 ? parts[i][threadIdx.x] : float4{};
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  const int output = first_output + kQuad * threadIdx.x;
  *reinterpret_cast<uint32_t*>(op.intermediate[blockIdx.z * gridDim.y + blockIdx.y] + output / 2) =
      Rounding<Bank, Element>::swiglu(op.bank, output, sums);
}

template <class Bank, class Element>
struct Down {
  Bank bank;
  Routes routes;
  Rows<const Half> intermediate;
  SharedExpert shared;
  Rows<Element> out;

  // A term is what one warp computes: a route, or a part of the shared expert.
  constexpr int terms() const { return routes.top_k + (shared.down.empty() ? 0 : kSharedParts); }
};

// A block of the second kernel is (strip, row). These two store a term and return its factor.
template <class Bank>
__device__ float routed_term(const Bank& bank, const Routes& routes, Rows<const Half> intermediate, int route,
                             float* sums) {
  const int pair = blockIdx.y * routes.top_k + route;
  const float weight = routes.weights[pair];
  const int slot = warp_uniform(routes.map.slot(routes.ids[pair]));
  if (slot >= 0) {
    multiply_strip<kInFlight<Bank>>(
        bank.template quad<Bank::kStripChunks>(slot, blockIdx.x * kWarpOutputs + kQuad * Strip::quad()),
        OperandRow<Half>{intermediate[pair], bank.inputs()}, bank.inputs(), 0, 1, sums);
  } else {
    sums[lane_index()] = 0;
  }
  return weight;
}

__device__ __forceinline__ float shared_term(const SharedExpert& shared, int part, float* sums) {
  const int row = blockIdx.y;
  const int inputs = shared.down.cols;
  const float logit = shared.logit[row][0];
  with_decoder(shared.down.format, [&](auto tag) {
    const MatrixQuad<typename decltype(tag)::Type> weights(shared.down,
                                                           blockIdx.x * kWarpOutputs + kQuad * Strip::quad());
    multiply_strip<1>(weights, GatedOperandRow{{shared.gate[row], inputs}, {shared.up[row], inputs}}, inputs, part,
                      kSharedParts, sums);
  });
  return sigmoid(logit);
}

template <class Bank, class Element>
__global__ void __launch_bounds__(kMaxDownWarps* kWarp) down_kernel(Down<Bank, Element> op) {
  constexpr int kMaxTerms = MixtureShape::kMaxTopK + kSharedParts;
  constexpr bool kMixture = std::is_same_v<Element, float>;
  __shared__ __align__(16) float terms[kMaxTerms][kWarpOutputs];
  __shared__ float factors[kMaxTerms];
  enter_kernel();

  const int top_k = op.routes.top_k;
  for (int term = warp_uniform(warp_index()); term < op.terms(); term += blockDim.x / kWarp) {
    const float factor = kMixture && term >= top_k
                             ? shared_term(op.shared, term - top_k, terms[term])
                             : routed_term(op.bank, op.routes, op.intermediate, term, terms[term]);
    if (lane_index() == 0) factors[term] = factor;
  }
  __syncthreads();

  const int output = blockIdx.x * kWarpOutputs + threadIdx.x;
  if (threadIdx.x >= kWarpOutputs || output >= op.bank.outputs()) return;
  float sum = 0;
  for (int term = 0; term < op.terms(); ++term) {
    const float value = terms[term][threadIdx.x];
    sum = fmaf(factors[term], term < top_k ? Rounding<Bank, Element>::step(value) : value, sum);
  }
  if constexpr (kMixture) {
    op.out[blockIdx.y][output] = sum;
  } else {
    op.out[blockIdx.y][output] = {__half_as_ushort(__float2half_rn(sum))};
  }
}

// As many as keep the blocks of one row resident together, with the steps shared evenly.
int gate_up_warps(const Architecture& architecture, int blocks, int steps) {
  constexpr int kWarpsPerMultiprocessor = 16;
  const int most = std::clamp(architecture.multiprocessors * kWarpsPerMultiprocessor / blocks, 4, kMaxGateUpWarps);
  return ceil_div(steps, ceil_div(steps, most));
}

// What can wait in L2 for the second kernel, on the smallest cards of a generation.
size_t prefetch_budget(const Architecture& architecture) { return architecture.code >= 89 ? 20 * kMiB : 3 * kMiB; }

template <class Bank, class Element, class Routing>
void launch_both(const Queue& queue, const Bank& gate_up, const Routing& routing, const SlotMap& map,
                 Rows<const Element> x, Rows<Half> intermediate, const Down<Bank, Element>& down) {
  constexpr bool kAwq = std::is_same_v<Bank, AwqExperts>;
  const int top_k = down.routes.top_k;
  const int strips = ceil_div(gate_up.outputs(), kWarpOutputs);
  const int warps = gate_up_warps(queue.architecture, strips * top_k, strip_steps(x.cols, Bank::kStripChunks));
  const size_t budget = prefetch_budget(queue.architecture);
  const GateUp<Bank, Element> first{gate_up,
                                    x,
                                    intermediate,
                                    map,
                                    down.shared.down.bytes() <= budget / 2 ? down.shared.down : Matrix{},
                                    down.bank,
                                    x.rows * top_k * down.bank.bytes() <= budget};
  launch<gate_up_kernel<Bank, Element, Routing>>(queue, kAwq ? "awq_m1_w13" : "experts_w13",
                                                 {dim3(strips, top_k, x.rows), dim3(warps * kWarp)}, first, routing);
  launch<down_kernel<Bank, Element>>(
      queue, kAwq ? "awq_m1_w2" : "experts_w2",
      {dim3(ceil_div(x.cols, kWarpOutputs), x.rows), dim3(std::min(down.terms(), kMaxDownWarps) * kWarp)}, down);
}

}  // namespace

void awq_m1(const Queue& queue, const AwqM1& op) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  const CheckedAwqM1 checked = check_awq_m1(op, device);
  const int hidden = checked.w2.matrix.outputs;
  const Routes routes{checked.expert_ids.data(), checked.slots, checked.route_weights.data(),
                      checked.intermediate.rows};
  const Down<AwqExperts, Half> down{
      {checked.w2}, routes, checked.intermediate, {}, {checked.output.data(), 1, hidden, hidden}};
  launch_both(queue, AwqExperts{checked.w13}, routes, checked.slots,
              Rows<const Half>{checked.input.data(), 1, hidden, hidden}, checked.intermediate, down);
}

void mix_ungrouped(const Queue& queue, const Mixture& op, const MixtureScratch& scratch) {
  const Router router(op, scratch);
  // The router has looked the slots up by the time that the second kernel reads them.
  const Routes routes{scratch.slots.data(), {{}, op.weights.pool.slots}, scratch.route_weights.data(), op.shape.top_k};
  const SharedExpert shared{op.shape.shared_width > 0 ? op.weights.shared.down : Matrix{}, scratch.shared_gate,
                            scratch.shared_up, scratch.shared_logit};
  with_banks(op.weights.pool, [&]<class Bank>(const Bank& gate_up, const Bank& down) {
    launch_both(queue, gate_up, router, router.map(), op.x, scratch.intermediate,
                Down<Bank, float>{down, routes, scratch.intermediate, shared, op.out});
  });
}

}  // namespace volley::cuda
