// Products of a single row where launches overlap; stream_plan.h has the plan. One warp fills the ring, beginning while
// earlier kernels still run, and the others multiply.
#include <algorithm>

#include "kernels/cuda/async_copy.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/one_row.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/stream_plan.h"

namespace volley::cuda {
namespace {

struct StreamedMatrix {
  const std::byte* codes = nullptr;
  const float* scales = nullptr;  // null for FP16
  int rows = 0;
  int row_bytes = 0;
  int row_scales = 0;
  GroupOfChunk group_of{0};
};

// What one block multiplies.
struct RowRun {
  int index;  // of the matrix
  int first;
  int count;
};

struct Stream {
  StreamPlan plan;
  StreamedMatrix matrices[kMaxProducts];

  Stream() = default;
  Stream(const StreamPlan& chosen, std::span<const Matrix> all) : plan(chosen) {
    std::ranges::transform(all, matrices, [](const Matrix& each) {
      return StreamedMatrix{each.codes,
                            each.scales_per_row() > 0 ? each.scales : nullptr,
                            each.rows,
                            static_cast<int>(each.row_bytes()),
                            each.scales_per_row(),
                            GroupOfChunk(each.format.group)};
    });
  }

  __device__ RowRun run_of(int block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxProducts; ++i) index += block >= plan.parts[i].first_block ? 1 : 0;
    const StreamPlan::Part& part = plan.parts[index];
    const int first = (block - part.first_block) * part.block_rows;
    return {index, first, min(part.block_rows, matrices[index].rows - first)};
  }
  __device__ std::span<const std::byte> codes_of(RowRun run) const {
    const StreamedMatrix& matrix = matrices[run.index];
    return {matrix.codes + int64_t{run.first} * matrix.row_bytes, static_cast<uint32_t>(run.count * matrix.row_bytes)};
  }
};

struct StreamedProducts {
  Stream own;
  Stream upcoming;  // it may have no blocks
  const float* x;
  float* outs[kMaxProducts];
};

struct Ring {
  CopyBarrier filled[kMostStages];
  CopyBarrier drained[kMostStages];
};

// The place of a step in the ring.
struct RingPlace {
  int stage = 0;
  int phase = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }
};

struct HalfWeights {
  static constexpr int kTeamRows = kStageThreadBytes / (kChunkWeights * sizeof(Half));

  Chunk x;

  __device__ float2 multiply(const uint4* stage, int first, int second) const {
    return multiply_chunks(chunk_at(stage, first), chunk_at(stage, second), x);
  }
};

// Decoding would take longer than the weights take to arrive. So a code plus 128 meets the inputs as it is, which is
// the FP16 subnormal number (code + 128) * kUnit, and the scale is applied to the share.
class ByteWeights {
 public:
  static constexpr int kTeamRows = kStageThreadBytes / kChunkWeights;
  static constexpr float kUnit = 0x1p-24F;

  __device__ explicit ByteWeights(const Chunk& x) {
    Chunk minus_128;
#pragma unroll
    for (int i = 0; i < kChunkPairs; i += 2) {
      x_.pairs[i] = __byte_perm(x.pairs[i], x.pairs[i + 1], 0x5410);
      x_.pairs[i + 1] = __byte_perm(x.pairs[i], x.pairs[i + 1], 0x7632);
      minus_128.pairs[i] = minus_128.pairs[i + 1] = 0x80808080U;
    }
    offset_ = multiply_chunks(minus_128, minus_128, x_).x;
  }

  __device__ float2 multiply(const uint4* stage, int first, int second) const {
    const float2 sums = multiply_chunks(spread(stage[first]), spread(stage[second]), x_);
    return {sums.x + offset_, sums.y + offset_};
  }

 private:
  // The even and then the odd bytes of each word.
  __device__ static Chunk spread(uint4 codes) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      // (word & mask) ^ signs
      asm("lop3.b32 %0, %1, 0x00FF00FF, %2, 0x6A;"
          : "=r"(result.pairs[i])
          : "r"(words[i / 2] >> (i % 2 * 8)), "r"(0x00800080U));
    }
    return result;
  }

  Chunk x_;
  float offset_;
};

template <class Weights>
__device__ __forceinline__ void multiply_stages(const Weights& weights, Ring& ring, const uint4* memory, int stages,
                                                int steps, int threads, float* shares) {
  const int run_count = threads / kShareLanes;
  const bool stores = gets_shares();
  RingPlace place;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, shares += Weights::kTeamRows * run_count, place.advance(stages)) {
    const uint4* stage = memory + place.stage * (kStageThreadBytes / sizeof(uint4) * threads);
    ring.filled[place.stage].await(place.phase);
    float2 sums[Weights::kTeamRows / 2];
#pragma unroll
    for (int i = 0; i < Weights::kTeamRows; i += 2)
      sums[i / 2] = weights.multiply(stage, i * threads + threadIdx.x, (i + 1) * threads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < Weights::kTeamRows; i += 2) {
      if (stores) shares[i * run_count] = sums[i / 2].x, shares[(i + 1) * run_count] = sums[i / 2].y;
    }
    // Only after the stores, which need every load's value. An arrival passes loads that are still queued, and behind
    // those of a kernel that started early they can wait for longer than the stage takes to be filled again.
    ring.drained[place.stage].arrive();
  }
}

// By one thread.
__device__ __forceinline__ void fill_ring(const StreamPlan& plan, std::span<const std::byte> codes, Ring& ring,
                                          std::byte* memory) {
  const int bytes = static_cast<int>(codes.size());
  RingPlace place;
  RingPlace awaited;
#pragma unroll 1
  for (int step = 0, done = 0; done < bytes; ++step, done += plan.stage_bytes(), place.advance(plan.stages)) {
    if (step >= kStagesInFlight) {
      ring.filled[awaited.stage].await(awaited.phase);
      awaited.advance(plan.stages);
    }
    if (step >= plan.stages) {
      ring.drained[place.stage].await(place.phase ^ 1);
      fence_before_copies();
    }
    ring.filled[place.stage].copy(codes.data() + done, min(plan.stage_bytes(), bytes - done),
                                  memory + place.stage * plan.stage_bytes());
  }
}

// While the block waits for its input, the memory is idle. This brings into L2 what a later stream's rings will have no
// room for, at about the memory's pace, since a queue would delay the running kernels. By one thread.
__device__ __forceinline__ void fetch_upcoming(const Stream& upcoming, Ring& ring) {
  constexpr int kSliceBytes = 4096;
  constexpr uint32_t kSliceCycles = 400;
  ring.filled[0].await(0);
  bool more = true;
#pragma unroll 1
  for (int done = upcoming.plan.ring_bytes(); more && !ring.drained[0].has_passed(0); done += kSliceBytes) {
    const uint32_t began = clock();
    more = false;
#pragma unroll 1
    for (int block = blockIdx.x; block < upcoming.plan.blocks; block += gridDim.x) {
      const std::span<const std::byte> codes = upcoming.codes_of(upcoming.run_of(block));
      const int left = static_cast<int>(codes.size()) - done;
      if (left > 0) prefetch_bulk(codes.data() + done, min(left, kSliceBytes));
      more = more || left > kSliceBytes;
    }
    while (static_cast<uint32_t>(clock()) - began < kSliceCycles) {
    }
  }
}

// Leaves the scale of each share of the run in `scales`, after await_own_copies() and a barrier.
__device__ __forceinline__ void fetch_scales(const StreamPlan& plan, const StreamedMatrix& matrix, RowRun run,
                                             float* scales) {
  const int row_shares = plan.chunks / kShareLanes;
  const float* source = matrix.scales + matrix.group_of(threadIdx.x % row_shares * kShareLanes);
  float* target = scales + threadIdx.x;
#pragma unroll 1
  for (int row = threadIdx.x / row_shares; row < run.count; row += kShareLanes * plan.teams, target += plan.threads())
    start_copy(source + int64_t{run.first + row} * matrix.row_scales, target);
}

// `x` is the calling thread's first four values.
__device__ __forceinline__ void stage_operands(const StreamPlan& plan, const float4* x, uint2* operands) {
  constexpr int kLoads = kChunkWeights / 4;
  const auto exists = [&](int i) { return threadIdx.x + i * plan.threads() < kLoads * plan.chunks; };
  float4 values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (exists(i)) values[i] = x[i * plan.threads()];
  }
  __syncwarp();  // keeps the loads in flight together
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (exists(i))
      operands[threadIdx.x + i * plan.threads()] = {pack_operands(values[i].x, values[i].y),
                                                    pack_operands(values[i].z, values[i].w)};
  }
}

// Few enough for a block to start beside those of both hyper-connection kernels.
#if __CUDA_ARCH__ == 900
constexpr int kRegisters = 40;
#else
constexpr int kRegisters = 96;
#endif

__global__ void __maxnreg__(kRegisters) streamed_kernel(const __grid_constant__ StreamedProducts op) {
  if (!kOverlappingCode) __trap();
  extern __shared__ uint4 streamed_memory[];
  __shared__ Ring ring;
  release_next_kernel();
  const StreamPlan& plan = op.own.plan;
  const RowRun run = op.own.run_of(blockIdx.x);
  const StreamedMatrix& matrix = op.own.matrices[run.index];
  const int threads = plan.threads();
  float* shares = reinterpret_cast<float*>(streamed_memory + 2 * plan.chunks);
  float* scales = reinterpret_cast<float*>(streamed_memory + plan.scales_offset / sizeof(uint4));
  uint4* stages = streamed_memory + plan.ring_offset / sizeof(uint4);
  const auto sync_multipliers = [&] { asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory"); };

  if (threadIdx.x >= threads && lane_index() < kMostStages) {
    ring.filled[lane_index()].start(1);
    ring.drained[lane_index()].start(threads);
  }
  __syncthreads();
  if (threadIdx.x == threads) {
    const std::span<const std::byte> codes = op.own.codes_of(run);
    fill_ring(plan, codes, ring, reinterpret_cast<std::byte*>(stages));
    // A ring that went round was filled only once the input had come.
    if (op.upcoming.plan.blocks > 0 && codes.size() <= plan.ring_bytes()) fetch_upcoming(op.upcoming, ring);
  }
  if (threadIdx.x >= threads) return;

  const bool scaled = matrix.scales != nullptr;
  if (scaled) fetch_scales(plan, matrix, run, scales);
  const int steps = ceil_div(run.count, plan.parts[run.index].stage_rows);
  const int own_chunk = threadIdx.x % plan.chunks;
  const auto* x = made_early(reinterpret_cast<const float4*>(op.x) + threadIdx.x);
  await_earlier_kernels();

  stage_operands(plan, x, reinterpret_cast<uint2*>(streamed_memory));
  sync_multipliers();
  const Chunk own = chunk_at(streamed_memory, own_chunk);
  float* own_shares = shares + threadIdx.x / kShareLanes;
  if (scaled) {
    multiply_stages(ByteWeights(own), ring, stages, plan.stages, steps, threads, own_shares);
  } else {
    multiply_stages(HalfWeights{own}, ring, stages, plan.stages, steps, threads, own_shares);
  }
  await_own_copies();
  sync_multipliers();
  sum_shares(
      threads, run.count, plan.chunks / (4 * kShareLanes),
      [&](int quad) {
        const float4 four = reinterpret_cast<const float4*>(shares)[quad];
        const float4 by = scaled ? reinterpret_cast<const float4*>(scales)[quad] : float4{1, 1, 1, 1};
        return (four.x * by.x + four.y * by.y) + (four.z * by.z + four.w * by.w);
      },
      [&](int row, float sum) { op.outs[run.index][run.first + row] = scaled ? sum / ByteWeights::kUnit : sum; });
}

}  // namespace

bool project_streamed(const Queue& queue, Rows<const float> x, std::span<const Product> products,
                      std::span<const Matrix> upcoming) {
  if (x.rows != 1 || !holds_fours(x.data) || products.size() > kMaxProducts) return false;
  StreamedProducts op{.x = x.data};
  Matrix all[kMaxProducts];
  for (size_t i = 0; i < products.size(); ++i) all[i] = products[i].weights, op.outs[i] = products[i].out.data;
  const std::span<const Matrix> matrices(all, products.size());
  const std::optional<StreamPlan> plan = plan_stream(queue.architecture, matrices);
  if (!plan) return false;
  op.own = {*plan, matrices};
  if (const std::optional<StreamPlan> later = plan_stream(queue.architecture, upcoming))
    op.upcoming = {*later, upcoming};
  // With over half of the shared memory each, blocks that start early cannot crowd onto a few multiprocessors.
  const size_t shared_bytes =
      std::max<size_t>(plan->ring_offset + plan->ring_bytes(), queue.architecture.shared_bytes / 2 + 2 * kKiB);
  launch<streamed_kernel>(queue, "gemv_streamed",
                          {.grid = dim3(plan->blocks),
                           .block = dim3(plan->threads() + kWarp),
                           .shared_bytes = shared_bytes,
                           .shared_percent = kBesideStreams},
                          op);
  return true;
}

}  // namespace volley::cuda
