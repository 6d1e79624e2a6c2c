// The expert kernels for a few rows, where every (row, route) pair reads its own expert. On FP16 rows with given routes
// they are the AWQ M1 operator; on FP32 rows they also route and apply the shared expert.
//
// The first kernel releases the second late: after its own wait, and once it has recorded the routes. So the second may
// read all but the intermediate rows before it waits, past L1, and meanwhile computes the shared expert.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/expert_banks.cuh"
#include "kernels/cuda/experts.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operand_rows.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/shared_expert.cuh"
#include "kernels/cuda/stamps.cuh"
#include "kernels/cuda/strip.cuh"

namespace volley::cuda {
namespace {

constexpr int kMaxGateUpWarps = 10;
constexpr int kMaxDownWarps = MixtureShape::kMaxTopK;

#if __CUDA_ARCH__ >= 900
constexpr bool kLaunchesOverlap = true;
#else
constexpr bool kLaunchesOverlap = false;
#endif

template <class Bank>
constexpr bool kAwq = std::is_same_v<Bank, AwqExperts>;

// With these, twelve warps of each kernel fit on a multiprocessor together.
template <class Bank>
constexpr bool kSharesRegisters =
    kLaunchesOverlap && !std::is_same_v<Bank, DenseExperts<F32Decoder>> && !std::is_same_v<Bank, PackedExperts<4>>;
template <class Bank>
constexpr int kGateUpRegisters = kSharesRegisters<Bank> ? 80 : 128;
template <class Bank>
constexpr int kDownRegisters = kSharesRegisters<Bank> ? 88 : 128;

template <class Bank, class Element>
using Rounding = ExpertRounding<Bank, std::is_same_v<Element, float>>;

// Route r of a row is at row * top_k + r.
struct Routes {
  const int32_t* ids;
  SlotMap map;
  const float* weights;
  int top_k;

  __device__ int slot(int pair) const {
    const int id = __ldcg(ids + pair);
    if (map.table.empty()) return map.slot(id);
    return id < 0 || id >= map.table.size() ? -1 : SlotMap{{}, map.slots}.slot(__ldcg(map.table.data() + id));
  }
};

// A block of the first kernel is (strip, route, row). One warp finds its slot, and then publishes what it must.
__device__ int find_slot(const Routes& routes, int& /*expert*/) {
  return routes.slot(blockIdx.z * routes.top_k + blockIdx.y);
}
__device__ void publish(const Routes& /*routes*/, int /*expert*/) {}

// Routing again in every block is quicker than a launch for it, and the first routes' weights are asked for sooner.
__device__ int find_slot(const Router& router, int& expert) {
  expert = router.choose(blockIdx.z, blockIdx.y + 1);
  return router.map().slot(__shfl_sync(kAllLanes, expert, blockIdx.y));
}
__device__ void publish(const Router& router, int expert) {
  if (blockIdx.x != 0 || blockIdx.y + 1 != gridDim.y) return;
  router.record(blockIdx.z, expert);
  __threadfence();
}

// What the first kernel brings into L2; any of it may be empty.
struct Prefetches {
  SlotMap map;
  Matrix shared_down;
  BankBytes gate_up;
  BankBytes down;
  int down_mode;

  // What is needed whatever the routes are.
  __device__ void fixed() const {
    const int part = blockIdx.y * gridDim.x + blockIdx.x;
    const int parts = gridDim.y * gridDim.x;
    if (part == 0) prefetch_part(map.table.data(), map.table.size_bytes(), 0, 1);
    prefetch_part(shared_down.codes, shared_down.code_bytes(), part, parts);
    prefetch_part(shared_down.scales, shared_down.scale_count() * sizeof(float), part, parts);
  }
};

template <class Bank, class Element>
struct GateUp {
  Bank bank;
  Rows<const Element> x;
  Rows<Half> intermediate;
  Prefetches prefetches;
  Stamps stamps;
};

// The warps of a block share the inputs of one strip.
template <class Bank, class Element, class Routing>
__global__ void __maxnreg__(kGateUpRegisters<Bank>) gate_up_kernel(GateUp<Bank, Element> op, Routing routing) {
  __shared__ float4 parts[kMaxGateUpWarps][kWarpOutputs / kQuad];
  __shared__ int found;
  op.stamps.mark(0);
  const int warp = warp_uniform(warp_index());
  if (warp == 0 && blockIdx.z == 0) op.prefetches.fixed();
  op.bank.prepare();
  await_earlier_kernels();
  op.stamps.mark(1);

  if (warp == 0) {
    int expert = -1;
    const int slot = find_slot(routing, expert);
    if (lane_index() == 0) found = slot;
    if (slot >= 0) op.prefetches.gate_up.prefetch(slot, blockIdx.x, gridDim.x);
    if (slot >= 0 && op.prefetches.down_mode == 2) op.prefetches.down.prefetch(slot, blockIdx.x, gridDim.x);
    publish(routing, expert);
  }
  __syncthreads();
  release_next_kernel();
  op.stamps.mark(2);

  const int slot = warp_uniform(found);
  const int warps = blockDim.x / kWarp;
  const int first_output = blockIdx.x * kWarpOutputs;
  if (slot >= 0) {
    const int inputs = op.bank.inputs();
    multiply_strip(op.bank.template quad<Bank::kStripChunks>(slot, first_output + kQuad * Strip::quad()),
                   OperandRow<Element>{op.x[blockIdx.z], inputs}, inputs, warp, warps, &parts[warp][0].x, [] {});
    if (warp + 1 == warps && op.prefetches.down_mode == 1) op.prefetches.down.prefetch(slot, blockIdx.x, gridDim.x);
  }
  __syncthreads();
  op.stamps.mark(3);

  if (threadIdx.x >= kWarpOutputs / kQuad) return;
  float4 sums{};
#pragma unroll 2
  for (int i = 0; i < (slot >= 0 ? warps : 0); ++i) {
    const float4 part = parts[i][threadIdx.x];
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  const int output = first_output + kQuad * threadIdx.x;
  *reinterpret_cast<uint32_t*>(op.intermediate[blockIdx.z * gridDim.y + blockIdx.y] + output / 2) =
      Rounding<Bank, Element>::swiglu(op.bank, output, sums);
  op.stamps.mark(4);
}

template <class Bank, class Element>
struct Down {
  Bank bank;
  Routes routes;
  Rows<const Half> intermediate;
  SharedExpert shared;
  bool accumulate;
  Rows<Element> out;
  Stamps stamps;

  // A term is what one warp computes: a route, or a part of the shared expert.
  constexpr int terms() const { return routes.top_k + (shared.down.empty() ? 0 : kSharedParts); }
};

// A block of the second kernel is (strip, row). This stores a term and returns its factor.
template <class Bank>
__device__ float routed_term(const Bank& bank, const Routes& routes, Rows<const Half> intermediate, int route,
                             float* sums, const Stamps& stamps) {
  const int pair = blockIdx.y * routes.top_k + route;
  const float weight = __ldcg(routes.weights + pair);
  const int slot = warp_uniform(routes.slot(pair));
  if (slot >= 0) {
    multiply_strip(bank.template quad<Bank::kStripChunks>(slot, blockIdx.x * kWarpOutputs + kQuad * Strip::quad()),
                   OperandRow<Half>{intermediate[pair], bank.inputs()}, bank.inputs(), 0, 1, sums, [&] {
                     await_earlier_kernels();
                     stamps.mark(1);
                   });
  } else {
    sums[lane_index()] = 0;
  }
  return weight;
}

template <class Bank, class Element>
__global__ void __maxnreg__(kDownRegisters<Bank>) down_kernel(Down<Bank, Element> op) {
  constexpr int kMaxTerms = MixtureShape::kMaxTopK + kSharedParts;
  constexpr bool kMixture = std::is_same_v<Element, float>;
  __shared__ __align__(16) float terms[kMaxTerms][kWarpOutputs];
  __shared__ float factors[kMaxTerms];
  release_next_kernel();
  op.stamps.mark(0);
  op.bank.prepare();

  const int top_k = op.routes.top_k;
  const int warp = warp_uniform(warp_index());
  // Warps without a route are the first to take a part of the shared expert.
  const int term = warp < top_k ? warp + blockDim.x / kWarp : warp;
  if (kMixture && term < op.terms()) {
    const float factor = shared_term(op.shared, term - top_k, terms[term]);
    if (lane_index() == 0) factors[term] = factor;
  }
  if (warp < top_k) {
    const float factor = routed_term(op.bank, op.routes, op.intermediate, warp, terms[warp], op.stamps);
    if (lane_index() == 0) factors[warp] = factor;
  }
  op.stamps.mark(2);
  await_earlier_kernels();
  __syncthreads();
  op.stamps.mark(3);

  const int output = blockIdx.x * kWarpOutputs + threadIdx.x;
  if (threadIdx.x >= kWarpOutputs || output >= op.bank.outputs()) return;
  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < op.terms(); ++i) {
    const float value = terms[i][threadIdx.x];
    sum = fmaf(factors[i], i < top_k ? Rounding<Bank, Element>::step(value) : value, sum);
  }
  Element& out = op.out[blockIdx.y][output];
  if constexpr (kMixture) {
    out = op.accumulate ? out + sum : sum;
  } else {
    out = {__half_as_ushort(__float2half_rn(sum))};
  }
  op.stamps.mark(4);
}

// As many as keep the blocks of one row resident together, with the steps shared evenly.
int gate_up_warps(const Architecture& architecture, int blocks, int steps) {
  const int warps_per_multiprocessor = architecture.dependent_launch() ? knob("EXPERT_WARPS", 13) : 16;
  const int most = std::clamp(architecture.multiprocessors * warps_per_multiprocessor / blocks, 4, kMaxGateUpWarps);
  return ceil_div(steps, ceil_div(steps, most));
}

Prefetches within_budget(Prefetches wanted, const Architecture& architecture, int pairs) {
  const size_t budget = prefetch_budget(architecture);
  if (wanted.shared_down.bytes() > budget / 2) wanted.shared_down = {};
  if (pairs * wanted.gate_up.size() > budget || knob("EXPERT_BULK", 1) == 0) wanted.gate_up = {};
  if (pairs * wanted.down.size() > budget) wanted.down = {};
  wanted.down_mode = knob("EXPERT_DOWN", 1);
  return wanted;
}

template <class Bank, class Element, class Routing>
void launch_gate_up(const Queue& queue, GateUp<Bank, Element> op, const Routing& routing, int top_k) {
  const int strips = ceil_div(op.bank.outputs(), kWarpOutputs);
  const int warps = gate_up_warps(queue.architecture, strips * top_k, strip_steps(op.x.cols, Bank::kStripChunks));
  op.prefetches = within_budget(op.prefetches, queue.architecture, op.x.rows * top_k);
  op.stamps = next_stamps(strips * top_k, op.x.rows);
  launch<gate_up_kernel<Bank, Element, Routing>>(queue, kAwq<Bank> ? "awq_m1_w13" : "experts_w13",
                                                 {dim3(strips, top_k, op.x.rows), dim3(warps * kWarp)}, op, routing);
}

template <class Bank, class Element>
void launch_down(const Queue& queue, Down<Bank, Element> op) {
  op.stamps = next_stamps(ceil_div(op.out.cols, kWarpOutputs), op.out.rows);
  launch<down_kernel<Bank, Element>>(
      queue, kAwq<Bank> ? "awq_m1_w2" : "experts_w2",
      {dim3(ceil_div(op.out.cols, kWarpOutputs), op.out.rows), dim3(std::min(op.terms(), kMaxDownWarps) * kWarp)}, op);
}

}  // namespace

void awq_m1(const Queue& queue, const AwqM1& op) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  const CheckedAwqM1 checked = check_awq_m1(op, device);
  const int hidden = checked.w2.matrix.outputs;
  const Routes routes{checked.expert_ids.data(), checked.slots, checked.route_weights.data(),
                      checked.intermediate.rows};
  const AwqExperts w13{checked.w13};
  const AwqExperts w2{checked.w2};
  const Rows<const Half> input{checked.input.data(), 1, hidden, hidden};
  const Rows<Half> output{checked.output.data(), 1, hidden, hidden};
  const Prefetches prefetches{checked.slots, {}, w13.bytes(), w2.bytes()};
  launch_gate_up(queue, GateUp<AwqExperts, Half>{w13, input, checked.intermediate, prefetches}, routes, routes.top_k);
  launch_down(queue, Down<AwqExperts, Half>{w2, routes, checked.intermediate, {}, false, output});
}

void mix_ungrouped(const Queue& queue, const Mixture& op, const MixtureScratch& scratch) {
  const ExpertPool& pool = op.weights.pool;
  const Router router(op, scratch);
  // The router has looked the slots up by the time that the second kernel reads them.
  const Routes routes{scratch.slots.data(), {{}, pool.slots}, scratch.route_weights.data(), op.shape.top_k};
  const Matrix shared_down = op.shape.shared_width > 0 ? op.weights.shared.down : Matrix{};
  const bool applied = !shared_down.empty() && !fuses_shared_down(shared_down.format);
  const SharedExpert shared{applied ? Matrix{} : shared_down, scratch.shared_gate, scratch.shared_up,
                            scratch.shared_logit};
  with_bank(pool, ExpertMatrix::kDown, [&]<class DownBank>(const DownBank& down) {
    with_bank(pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
      const Prefetches prefetches{router.map(), shared.down, gate_up.bytes(), down.bytes()};
      launch_gate_up(queue, GateUp<Bank, float>{gate_up, op.x, scratch.intermediate, prefetches}, router, routes.top_k);
    });
    launch_down(queue, Down<DownBank, float>{down, routes, scratch.intermediate, shared, applied, op.out});
  });
}

}  // namespace volley::cuda
