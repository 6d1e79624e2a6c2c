// The MoE as expert GEMVs, for 1 or 2 rows: every (row, route) pair reads its own expert, with no sorting. One kernel
// computes gate, up and SwiGLU, and a second the down matrix and the weighted sum. On FP32 rows they also route and
// apply the shared expert. On an FP16 row with given routes they are the AWQ M1 operator.
//
// The first kernel releases the second only after its own wait, and once it has stored the routes. So before it
// waits, the second may read everything but the intermediate rows, bypassing L1, and computes the shared expert.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/expert_gemv.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/routing.cuh"
#include "kernels/cuda/moe/shared_expert.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

template <class Bank>
constexpr bool kAwq = std::is_same_v<Bank, AwqExperts>;

// With PDL, a kernel's blocks go to whichever SMs have room when it is released, so small blocks pile up on a few. On
// Hopper the blocks are therefore wide, one to an SM, unless their format needs too many registers for that.
template <class Bank>
constexpr bool has_wide_blocks(int architecture_code, ExpertMatrix matrix) {
  const bool fits = matrix == ExpertMatrix::kGateUp || !std::is_base_of_v<PackedExperts<4>, Bank>;
  return architecture_code == 90 && fits && !std::is_same_v<Bank, DenseExperts<F32Decoder>>;
}
#ifdef __CUDA_ARCH__
template <class Bank, ExpertMatrix kMatrix>
constexpr bool kWide = has_wide_blocks<Bank>(__CUDA_ARCH__ / 10, kMatrix);
#else
template <class Bank, ExpertMatrix kMatrix>
constexpr bool kWide = false;
#endif

constexpr int kMostNarrowParts = 10;
constexpr int kNarrowWarps = MoeShape::kMaxTopK;
constexpr int kWideGateUpWarps = 20;
constexpr int kWideDownWarps = 24;
constexpr int kMostBlockTiles = 4;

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

// The first kernel's grid is (output tiles, route, row). A block's threads see `slot` after a barrier.
__device__ void find_slot(const Routes& routes, int route, int& slot) {
  if (threadIdx.x == 0) slot = routes.slot(blockIdx.z * routes.top_k + route);
}

// Routing again in every block is quicker than a launch for it.
__device__ void find_slot(const Router& router, int route, int& slot) {
  if (router.can_find_together()) return router.find_together(blockIdx.z, route, slot);
  if (warp_uniform(warp_index()) != 0) return;
  const int expert = router.choose(blockIdx.z, route + 1);
  if (lane_index() == route) slot = router.map().slot(expert);
}

// With a router, the grid starts with a route -1, in which one warp publishes all routes.
template <class Routing>
constexpr int kPublishers = std::is_same_v<Routing, Router> ? 1 : 0;

// What the first kernel brings into L2; any of it may be empty.
struct Prefetches {
  SlotMap map;
  Matrix shared_down;
  BankBytes down;

  // Prefetches what is needed whatever the routes are. The blocks of route -1 call it.
  __device__ void fixed() const {
    const int part = blockIdx.x;
    const int parts = gridDim.x;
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
  int block_tiles;
  int parts;  // the warps that share the inputs of a tile
  int part_steps;
};

template <class Bank, class Element, class Routing>
__global__ void __launch_bounds__((kWide<Bank, ExpertMatrix::kGateUp> ? kWideGateUpWarps : kNarrowWarps) * kWarp, 1)
    gate_up_kernel(const Link link, GateUp<Bank, Element> op, Routing routing) {
  __shared__ float4 parts[kWideGateUpWarps][kWarpFragments];
  __shared__ int found;
  extern __shared__ GemvWindow<> windows[];
  const Turn turn(link, Turn::ReleasedLater{});
  const int warp = warp_uniform(warp_index());
  const int route = blockIdx.y - kPublishers<Routing>;
  if constexpr (kPublishers<Routing> > 0) {
    if (route < 0) {
      if (warp == 1 && blockIdx.z == 0) op.prefetches.fixed();
      turn.await();
      if (blockIdx.x == 0 && warp == 0) routing.publish(blockIdx.z, routing.choose(blockIdx.z, routing.top_k()));
      // One warp's release counts for its whole block.
      if (warp == 0) turn.release();
      return;
    }
  }
  op.bank.prepare();
  const int tiles = op.block_tiles;
  const int first_output = blockIdx.x * tiles * kWarpOutputs;
  const int tile = warp / op.parts;
  int own_output = first_output + tile * kWarpOutputs + kFragmentOutputs * ExpertGemv::fragment();
  asm volatile("" : "+r"(own_output));  // before the wait
  turn.await();

  find_slot(routing, route, found);
  __syncthreads();
  turn.release();

  const int slot = warp_uniform(found);
  if (slot >= 0) {
    expert_gemv(op.bank.template fragment<Bank::kGemvChunks>(slot, own_output),
                OperandRow<Element>{op.x[blockIdx.z], op.bank.inputs()}, {warp - tile * op.parts, op.part_steps},
                windows[warp], &parts[warp][0].x, [] {});
    if (warp == 0) op.prefetches.down.prefetch(slot, blockIdx.x, gridDim.x);
  }
  __syncthreads();

  const int output = first_output + kFragmentOutputs * threadIdx.x;
  if (threadIdx.x >= tiles * kWarpFragments || output / 2 >= op.intermediate.cols) return;
  float4 sums{};
#pragma unroll 2
  for (int i = 0; i < (slot >= 0 ? op.parts : 0); ++i) {
    const float4 part = parts[threadIdx.x / kWarpFragments * op.parts + i][threadIdx.x % kWarpFragments];
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  const int top_k = gridDim.y - kPublishers<Routing>;
  const int pair = blockIdx.z * top_k + route;
  *reinterpret_cast<uint32_t*>(op.intermediate[pair] + output / 2) =
      Rounding<Bank, Element>::swiglu(op.bank, output, sums);
}

template <class Bank, class Element>
struct Down {
  Bank bank;
  Routes routes;
  Rows<const Half> intermediate;
  SharedExpert shared;
  bool accumulate;
  Rows<Element> out;
  int parts;  // the warps that share the inputs of a route: one or two
  int part_steps;

  // A term is what one warp computes: a part of a route or of the shared expert.
  constexpr int routed_terms() const { return routes.top_k * parts; }
  constexpr int terms() const { return routed_terms() + (shared.down.plain.empty() ? 0 : kSharedParts); }
};

// The second kernel's grid is (32 outputs, row). This stores one term, and the weight that it is added with.
template <class Bank, class Element>
__device__ __forceinline__ void routed_term(const Down<Bank, Element>& op, int term, GemvWindow<>& window, float* sums,
                                            float& factor, const Turn& turn) {
  const int pair = blockIdx.y * op.routes.top_k + (term >> (op.parts - 1));
  const float weight = __ldcg(op.routes.weights + pair);
  const int slot = warp_uniform(op.routes.slot(pair));
  if (lane_index() == 0) factor = weight;
  if (slot >= 0) {
    expert_gemv(op.bank.template fragment<Bank::kGemvChunks>(
                    slot, blockIdx.x * kWarpOutputs + kFragmentOutputs * ExpertGemv::fragment()),
                OperandRow<Half>{op.intermediate[pair], op.bank.inputs()}, {term & (op.parts - 1), op.part_steps},
                window, sums, [&] { turn.await(); });
  } else {
    sums[lane_index()] = 0;
    turn.await();
  }
}

template <class Bank, class Element>
__global__ void __launch_bounds__((kWide<Bank, ExpertMatrix::kDown> ? kWideDownWarps : kNarrowWarps) * kWarp, 1)
    down_kernel(const Link link, const __grid_constant__ Down<Bank, Element> op) {
  constexpr bool kMoe = std::is_same_v<Element, float>;
  __shared__ __align__(16) float terms[kWideDownWarps][kWarpOutputs];
  __shared__ float factors[kWideDownWarps];
  extern __shared__ GemvWindow<> windows[];
  const Turn turn(link);
  op.bank.prepare();
  turn.await_release();

  const int routed = op.routed_terms();
  const int warp = warp_uniform(warp_index());
  // Warps without a route are the first to take a part of the shared expert.
  const int term = warp < routed ? warp + blockDim.x / kWarp : warp;
  if (kMoe && term < op.terms()) {
    const float factor = shared_term(op.shared, term - routed, windows[warp], terms[term]);
    if (lane_index() == 0) factors[term] = factor;
  }
  if (warp < routed) {
    routed_term(op, warp, windows[warp], terms[warp], factors[warp], turn);
  } else {
    turn.await();
  }
  __syncthreads();

  const int output = blockIdx.x * kWarpOutputs + threadIdx.x;
  if (threadIdx.x >= kWarpOutputs || output >= op.bank.outputs()) return;
  float sum = 0;
#pragma unroll 5
  for (int i = 0; i < routed; i += op.parts) {
    const float result = terms[i][threadIdx.x] + (op.parts == 2 ? terms[i + 1][threadIdx.x] : 0);
    sum = fmaf(factors[i], Rounding<Bank, Element>::step(result), sum);
  }
#pragma unroll 1
  for (int i = routed; i < op.terms(); ++i) sum = fmaf(factors[i], terms[i][threadIdx.x], sum);
  Element& out = op.out[blockIdx.y][output];
  if constexpr (kMoe) {
    out = op.accumulate ? out + sum : sum;
  } else {
    out = {__half_as_ushort(__float2half_rn(sum))};
  }
}

Prefetches within_budget(Prefetches wanted, const Architecture& architecture, int pairs) {
  const size_t budget = prefetch_budget(architecture);
  if (wanted.shared_down.bytes() > budget / 2) wanted.shared_down = {};
  if (pairs * wanted.down.size() > budget) wanted.down = {};
  return wanted;
}

// Both kernels ask for the same small shared memory carveout, since their loads in flight need the rest as L1.
LaunchShape gemv_blocks(dim3 grid, int warps) {
  return {
      .grid = grid, .block = dim3(warps * kWarp), .shared_bytes = warps * sizeof(GemvWindow<>), .shared_percent = 25};
}

template <class Bank, class Element, class Routing>
void launch_gate_up(const Queue& queue, GateUp<Bank, Element> op, const Routing& routing, int top_k) {
  constexpr int kWarpsPerMultiprocessor = 16;
  const Architecture& architecture = queue.architecture;
  const int tiles = ceil_div(op.bank.outputs(), kWarpOutputs);
  const int steps = expert_gemv_steps(op.x.cols, Bank::kGemvChunks);
  // The warps of one row are all resident together, and share the steps evenly.
  int block_tiles = 1;
  int most_parts =
      std::clamp(architecture.multiprocessors * kWarpsPerMultiprocessor / (tiles * top_k), 4, kMostNarrowParts);
  if (has_wide_blocks<Bank>(architecture.code, ExpertMatrix::kGateUp)) {
    block_tiles = std::min(ceil_div(tiles * top_k, architecture.multiprocessors), kMostBlockTiles);
    most_parts = kWideGateUpWarps / block_tiles;
  }
  op.block_tiles = block_tiles;
  op.part_steps = ceil_div(steps, most_parts);
  op.parts = ceil_div(steps, op.part_steps);
  op.prefetches = within_budget(op.prefetches, architecture, op.x.rows * top_k);
  const dim3 grid(ceil_div(tiles, block_tiles), top_k + kPublishers<Routing>, op.x.rows);
  launch<gate_up_kernel<Bank, Element, Routing>>(queue, kAwq<Bank> ? "awq_m1_w13" : "experts_w13",
                                                 gemv_blocks(grid, block_tiles * op.parts), op, routing);
}

template <class Bank, class Element>
void launch_down(const Queue& queue, Down<Bank, Element> op) {
  const bool wide = has_wide_blocks<Bank>(queue.architecture.code, ExpertMatrix::kDown);
  const bool halves = wide && 2 * op.routes.top_k + kSharedParts <= kWideDownWarps &&
                      expert_gemv_steps(op.bank.inputs(), Bank::kGemvChunks) > 1;
  op.parts = halves ? 2 : 1;
  op.part_steps = ceil_div(expert_gemv_steps(op.bank.inputs(), Bank::kGemvChunks), op.parts);
  const dim3 grid(ceil_div(op.out.cols, kWarpOutputs), op.out.rows);
  const int warps = std::min(op.terms(), wide ? kWideDownWarps : kNarrowWarps);
  launch<down_kernel<Bank, Element>>(queue, kAwq<Bank> ? "awq_m1_w2" : "experts_w2", gemv_blocks(grid, warps), op);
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
  const Prefetches prefetches{{}, {}, w2.bytes()};
  launch_gate_up(queue, GateUp<AwqExperts, Half>{w13, input, checked.intermediate, prefetches}, routes, routes.top_k);
  launch_down(queue, Down<AwqExperts, Half>{w2, routes, checked.intermediate, {}, false, output});
}

void moe_ungrouped(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  const ExpertPool& pool = op.weights.pool;
  const Router router(op, scratch);
  // The router has looked the slots up by the time that the second kernel reads them.
  const Routes routes{scratch.slots.data(), {{}, pool.slots}, scratch.route_weights.data(), op.shape.top_k};
  const Matrix shared_down = op.shape.shared_width > 0 ? op.weights.shared.down : Matrix{};
  const bool applied = !shared_down.empty() && !fuses_shared_down(shared_down.format);
  const SharedExpert shared{applied ? Matrix{} : shared_down, scratch.shared_gate, scratch.shared_up,
                            scratch.shared_logit};
  Prefetches prefetches{router.map(), shared.down.plain};
  with_bank(pool, ExpertMatrix::kDown, [&](const auto& down) { prefetches.down = down.bytes(); });
  with_decode_bank(pool, ExpertMatrix::kGateUp, [&]<class Bank>(const Bank& gate_up) {
    launch_gate_up(queue, GateUp<Bank, float>{gate_up, op.x, scratch.intermediate, prefetches}, router, routes.top_k);
  });
  with_decode_bank(pool, ExpertMatrix::kDown, [&]<class Bank>(const Bank& down) {
    launch_down(queue, Down<Bank, float>{down, routes, scratch.intermediate, shared, applied, op.out});
  });
}

}  // namespace volley::cuda
