// The GPU's side of an expert cache miss in decode (kernels/ops/expert_misses.h). One kernel routes the rows and gives
// each absent expert to the GPU or the CPU, and one copies the GPU's over PCIe. After the MoE kernels, a third adds
// what the CPU computed. The kernel that steers a benchmark's routes is here too.

#include <cstdint>

#include "kernels/cuda/common/clock.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/routing.cuh"

namespace volley::cuda {
namespace {

constexpr int kDispatchWarps = kMaxMissRoutes / kWarp;
constexpr int kJoinThreads = 1024;

// Together these keep several times more bytes in flight than PCIe needs to stay busy.
constexpr int kFetchBlocks = 48;
constexpr int kFetchThreads = 256;
constexpr int kFetchBatch = 4;

// One block, with a thread for each (row, route) pair. The first pair of each expert decides where that expert goes.
__global__ void __launch_bounds__(kMaxMissRoutes)
    dispatch_kernel(Router router, Rows<const float> x, MoeScratch scratch, MissPath path) {
  __shared__ int first_pair[MoeShape::kMaxExperts];
  __shared__ int expert_of[kMaxMissRoutes];
  __shared__ int slot_of[kMaxMissRoutes];
  __shared__ int leaders_in[kDispatchWarps];
  for (int expert = threadIdx.x; expert < MoeShape::kMaxExperts; expert += blockDim.x) {
    first_pair[expert] = kMaxMissRoutes;
  }
  enter_kernel();
  const TransitHeader header = *path.header;
  __syncthreads();
  const int top_k = router.top_k();
#pragma unroll 1
  for (int row = __shfl_sync(kAllLanes, warp_index(), 0); row < x.rows; row += kDispatchWarps) {
    const int expert = router.choose(row, router.top_k());
    if (expert >= 0) {
      expert_of[row * top_k + lane_index()] = expert;
      atomicMin(&first_pair[expert], row * top_k + lane_index());
    }
    router.record(row, expert);
  }
  __syncthreads();

  const int pair = threadIdx.x;
  const bool real = pair < x.rows * top_k;
  const int expert = real ? expert_of[pair] : 0;
  int slot = real ? scratch.slots.data()[pair] : 0;
  const bool leads = real && first_pair[expert] == pair;
  const uint32_t leaders = __ballot_sync(kAllLanes, leads && slot < 0);
  if (lane_index() == 0) leaders_in[warp_index()] = __popc(leaders);
  const int absent_routes = __syncthreads_count(slot < 0);
  int place = __popc(leaders & ((1U << lane_index()) - 1));
  int absent = 0;
#pragma unroll
  for (int warp = 0; warp < kDispatchWarps; ++warp) {
    absent += leaders_in[warp];
    if (warp < warp_index()) place += leaders_in[warp];
  }

  const int fetched = path.fetched(absent, absent_routes);
  const int ring = static_cast<int>(path.transit.size());
  if (leads) {
    if (slot < 0 && place < fetched) {
      slot = path.transit.data()[(header.next + place) % ring];
      path.work->fetches[place] = {expert, slot};
    }
    slot_of[pair] = slot;
    path.work->slots[expert] = slot;
  }
  __syncthreads();
  if (real) path.mail->routes[pair] = {expert, slot_of[first_pair[expert]], scratch.route_weights.data()[pair]};
  if (fetched < absent) {
    for (int row = 0; row < x.rows; ++row) {
#pragma unroll 5
      for (int k = threadIdx.x; k < x.cols; k += blockDim.x) path.x[row][k] = x[row][k];
    }
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  path.work->awaits_host = fetched < absent;
  path.work->fetch_count = fetched;
  if (fetched > 0) path.header->next = (header.next + fetched) % ring;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&path.mail->routed) = header.step;
}

// It never calls release_next_kernel(): the MoE kernels read weights before they wait, and this one is writing them.
__global__ void __launch_bounds__(kFetchThreads)
    fetch_kernel(MissPath path, std::byte* pool, int64_t stride, int words) {
  await_earlier_kernels();
  const int total = path.work->fetch_count * words;
  const int threads = gridDim.x * blockDim.x;
  for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < total; first += kFetchBatch * threads) {
    uint4 values[kFetchBatch];
    uint4* targets[kFetchBatch];
#pragma unroll
    for (int i = 0; i < kFetchBatch; ++i) {
      const int index = first + i * threads;
      targets[i] = nullptr;
      if (index >= total) continue;
      const ExpertFetch fetch = path.work->fetches[index / words];
      values[i] = __ldcs(reinterpret_cast<const uint4*>(path.store) + int64_t{fetch.expert} * words + index % words);
      targets[i] = reinterpret_cast<uint4*>(pool + fetch.slot * stride) + index % words;
    }
#pragma unroll
    for (int i = 0; i < kFetchBatch; ++i) {
      if (targets[i] != nullptr) *targets[i] = values[i];
    }
  }
}

// Grid: (outputs, row). It cannot start until the fetch has ended, so it may poll the CPU before its own wait.
__global__ void __launch_bounds__(kJoinThreads) join_kernel(MissPath path, Rows<float> out) {
  release_next_kernel();
  if (__ldcg(&path.work->awaits_host) == 0) return await_earlier_kernels();
  if (threadIdx.x == 0) {
    const uint32_t step = __ldcg(&path.header->step);
    const uint64_t deadline = nanoseconds() + static_cast<uint64_t>(path.timeout_seconds * 1e9);
    while (*static_cast<volatile uint32_t*>(&path.mail->answered) != step) {
      if (nanoseconds() > deadline) __trap();
    }
    __threadfence_system();
  }
  __syncthreads();
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  const float result = output < out.cols ? __ldcv(path.results[blockIdx.y] + output) : 0;
  await_earlier_kernels();
  if (output < out.cols) out[blockIdx.y][output] = __ldcg(out[blockIdx.y] + output) + result;
}

// A block is one warp and one row.
__global__ void favour_kernel(RouteScript script, int top_k, Rows<float> logits) {
  enter_kernel();
  if (lane_index() < top_k) logits[blockIdx.x][script.experts(blockIdx.x)[lane_index()]] += RouteScript::kFavour;
}

}  // namespace

void favour_scripted(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  launch<favour_kernel>(queue, "experts_script", {dim3(op.x.rows), dim3(kWarp)}, op.script, op.shape.top_k,
                        scratch.logits);
}

Moe fetch_misses(const Queue& queue, const Moe& op, const MoeScratch& scratch) {
  const MissPath& path = *op.misses;
  const ExpertPool& pool = op.weights.pool;
  launch<dispatch_kernel>(queue, "experts_dispatch", {dim3(1), dim3(kMaxMissRoutes)}, Router(op, scratch), op.x,
                          scratch, path);
  launch<fetch_kernel>(queue, "experts_fetch", {dim3(kFetchBlocks), dim3(kFetchThreads)}, path, pool.base,
                       static_cast<int64_t>(pool.layout.slot_bytes()),
                       static_cast<int>(pool.layout.weight_bytes() / sizeof(uint4)));
  Moe present = op;
  present.weights.slots = {path.work->slots, op.weights.slots.size()};
  present.counters = {};
  return present;
}

void join_host(const Queue& queue, const Moe& op) {
  launch<join_kernel>(queue, "experts_join", {dim3(ceil_div(op.out.cols, kJoinThreads), op.x.rows), dim3(kJoinThreads)},
                      *op.misses, op.out);
}

}  // namespace volley::cuda
