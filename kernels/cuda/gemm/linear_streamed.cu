// The GEMV for a single row from Hopper on. One warp streams the weights into a ring in shared memory with bulk copies,
// starting while earlier kernels still run (PDL), and the other warps multiply. stream_plan.h divides the work and
// decides which shapes suit it.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/stream_gemv.cuh"
#include "kernels/cuda/gemm/stream_ring.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

struct StreamedGemms {
  Stream own;
  Stream upcoming;  // it may have no blocks
  const float* x;
  float* outs[kMaxGemms];
};

// On Hopper this lets a block share an SM with blocks of both hyper-connection kernels.
#if __CUDA_ARCH__ == 900
constexpr int kRegisters = 40;
#else
constexpr int kRegisters = 96;
#endif

// Starts copying the int8 scale of each share of the run into `scales`. They are there after await_own_copies() and a
// barrier.
__device__ __forceinline__ void fetch_scales(const StreamPlan& plan, const StreamedMatrix& matrix, RowRun run,
                                             float* scales) {
  const int row_shares = plan.chunks / kShareLanes;
  const float* source = matrix.scales + matrix.group_of(threadIdx.x % row_shares * kShareLanes);
  float* target = scales + threadIdx.x;
#pragma unroll 1
  for (int row = threadIdx.x / row_shares; row < run.count; row += kShareLanes * plan.teams, target += plan.threads)
    start_copy(source + int64_t{run.first + row} * matrix.row_scales, target);
}

// `x` is the calling thread's first four values.
__device__ __forceinline__ void stage_operands(const StreamPlan& plan, const float4* x, uint2* operands) {
  constexpr int kLoads = kChunkWeights / 4;
  const auto exists = [&](int i) { return threadIdx.x + i * plan.threads < kLoads * plan.chunks; };
  float4 values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (exists(i)) values[i] = x[i * plan.threads];
  }
  __syncwarp();  // keeps the loads in flight together
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (exists(i))
      operands[threadIdx.x + i * plan.threads] = {pack_operands(values[i].x, values[i].y),
                                                  pack_operands(values[i].z, values[i].w)};
  }
}

__global__ void __maxnreg__(kRegisters) streamed_kernel(const __grid_constant__ StreamedGemms op) {
  if (!kOverlappingCode) __trap();
  extern __shared__ uint4 streamed_memory[];
  __shared__ Ring ring;
  release_next_kernel();
  const StreamPlan& plan = op.own.plan;
  const RowRun run = op.own.run_of(blockIdx.x);
  const StreamPlan::Part& part = plan.parts[run.index];
  const StreamedMatrix& matrix = op.own.matrices[run.index];
  const int threads = plan.threads;
  float* shares = reinterpret_cast<float*>(streamed_memory + 2 * plan.chunks);
  float* scales = reinterpret_cast<float*>(streamed_memory + plan.scales_offset / sizeof(uint4));
  auto* stages = reinterpret_cast<std::byte*>(streamed_memory + plan.ring_offset / sizeof(uint4));
  const auto sync_multipliers = [&] { asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory"); };

  if (threadIdx.x >= threads && lane_index() < kMostStages) {
    ring.filled[lane_index()].start(1);
    ring.drained[lane_index()].start(threads);
  }
  __syncthreads();
  if (threadIdx.x == threads) {
    const std::span<const std::byte> codes = op.own.codes_of(run);
    fill_ring(plan, codes, ring, stages);
    // Prefetching uses the time before the input arrives. If the weights overflowed the ring, that time is over.
    if (op.upcoming.plan.blocks > 0 && codes.size() <= plan.ring_bytes()) fetch_upcoming(op.upcoming, ring);
  }
  if (threadIdx.x >= threads) return;

  const bool scaled = matrix.scales != nullptr;
  if (scaled) fetch_scales(plan, matrix, run, scales);
  const int chunk = static_cast<int>(threadIdx.x) % plan.chunks;
  const int steps = ceil_div(run.count, part.stage_rows);
  const auto* x = made_early(reinterpret_cast<const float4*>(op.x) + threadIdx.x);
  await_earlier_kernels();

  stage_operands(plan, x, reinterpret_cast<uint2*>(streamed_memory));
  sync_multipliers();
  const Chunk own = chunk_at(streamed_memory, chunk);
  const auto multiply_stages = [&](const auto& stage) {
    RingPlace place;
    float* next = shares + stage.first_share();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, next += stage.shares(), place.advance(plan.stages)) {
      const std::byte* memory = stages + place.stage * stage.bytes();
      ring.filled[place.stage].await(place.phase);
      stage.multiply(memory, min(run.count - step * part.stage_rows, part.stage_rows), next);
      // Release the stage only after the stores, which depend on every load from it. An arrival can overtake loads that
      // are still queued, and behind the loads of a kernel that started early they can take longer than the refill of
      // the stage.
      ring.drained[place.stage].arrive();
    }
  };
  if (scaled) {
    multiply_stages(RowStage<ByteWeights>{ByteWeights(own), threads});
  } else {
    multiply_stages(RowStage<HalfWeights>{{own}, threads});
  }
  await_own_copies();
  sync_multipliers();
  sum_shares(
      threads, run.count, plan.chunks / (4 * kShareLanes),
      [&](int vec) {
        const float4 four = reinterpret_cast<const float4*>(shares)[vec];
        const float4 by = scaled ? reinterpret_cast<const float4*>(scales)[vec] : float4{1, 1, 1, 1};
        return (four.x * by.x + four.y * by.y) + (four.z * by.z + four.w * by.w);
      },
      [&](int row, float sum) { op.outs[run.index][run.first + row] = scaled ? sum / ByteWeights::kUnit : sum; });
}

}  // namespace

bool linear_streamed(const Queue& queue, Rows<const float> x, std::span<const Gemm> gemms,
                     std::span<const Matrix> upcoming) {
  if (x.rows != 1 || !holds_fours(x.data) || gemms.size() > kMaxGemms) return false;
  StreamedGemms op{.x = x.data};
  Matrix all[kMaxGemms];
  for (size_t i = 0; i < gemms.size(); ++i) all[i] = gemms[i].weights, op.outs[i] = gemms[i].out.data;
  const std::span<const Matrix> matrices(all, gemms.size());
  const std::optional<StreamPlan> plan = plan_stream(queue.architecture, matrices);
  if (!plan) return false;
  op.own = {*plan, matrices};
  if (const std::optional<StreamPlan> later = plan_stream(queue.architecture, upcoming))
    op.upcoming = {*later, upcoming};
  // Asking for over half of an SM's shared memory keeps blocks that start early from crowding onto a few SMs.
  const LaunchShape shape{.grid = dim3(plan->blocks),
                          .block = dim3(plan->threads + kWarp),
                          .shared_bytes = std::max<size_t>(plan->ring_offset + plan->ring_bytes(),
                                                           queue.architecture.shared_bytes / 2 + 2 * kKiB),
                          .shared_percent = kBesideStreams};
  launch<streamed_kernel>(queue, "gemv_streamed", shape, op);
  return true;
}

}  // namespace volley::cuda
