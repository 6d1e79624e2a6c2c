// The prefill attention of shared_tiles.cu on Hopper's wgmma. One warpgroup copies keys and values into a ring in
// shared memory. Two others have 64 queries each, so that one multiplies while the other takes its softmax.

#include "kernels/cuda/attention/shared_tiles.cuh"
#include "kernels/cuda/common/wgmma.cuh"

namespace volley::cuda::shared_tiles {
namespace {

constexpr int kConsumers = 2;
constexpr int kAllThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kSlots = 4;  // keys and values in turn
constexpr int kTileRows = 64;
constexpr int kPanelSquares = 4;

// Queries or tokens, as panels of 64 columns.
template <int kDim>
struct Panels {
  static constexpr int kCount = kDim / (kPanelSquares * kSquare);
  Swizzled<kTileRows> at[kCount];

  __device__ uint4* chunk(int row, int column) { return at[column / kChunk / 8].octet(row, column / kChunk % 8); }
};

template <int kDim>
struct Memory {
  Panels<kDim> slots[kSlots];
  union {
    Panels<kDim> queries[kConsumers];
    Half outputs[kConsumers * kTileRows * Copy<kDim>::kPitch];
  };
  CopyBarrier filled[kSlots];
  CopyBarrier emptied[kSlots];
};

[[maybe_unused]] __device__ void sync_consumers() {
  asm volatile("barrier.sync 1, %0;" ::"n"(kConsumers * kWarpgroup) : "memory");
}

// Past the last token it repeats that one, which gets no weight.
template <int kDim>
__device__ __forceinline__ void carry_tokens(const AttentionStep& step, int segment, int length, Memory<kDim>& memory) {
  constexpr int kRowLanes = kDim / kChunk;
  constexpr int kRoundRows = kWarpgroup / kRowLanes;
  const int first_row = threadIdx.x % kWarpgroup / kRowLanes;
  const int column = threadIdx.x % kRowLanes * kChunk;
  const auto locate = [&](int token) {
    return step.cache_row(step.cache_slot(segment, min(token, length - 1)), blockIdx.y);
  };
  int next_vector = locate(0);
  uint32_t turn = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += kTileRows) {
    const int vector = next_vector;
    next_vector = locate(first + kTileRows);
#pragma unroll 1
    for (int side = 0; side < 2; ++side, ++turn) {
      const std::byte* elements = side == 0 ? step.op.cache.keys.elements : step.op.cache.values.elements;
      const auto* source = reinterpret_cast<const uint4*>(elements) + int64_t{vector} * kRowLanes + column / kChunk;
      memory.emptied[turn % kSlots].await((turn / kSlots % 2) ^ 1);
#pragma unroll 4
      for (int row = first_row; row < kTileRows; row += kRoundRows)
        start_copy(source + min(row, length - 1 - first) * kRowLanes,
                   shared_address(memory.slots[turn % kSlots].chunk(row, column)));
      memory.filled[turn % kSlots].arrive_after_own_copies();
    }
  }
  await_own_copies();
}

template <int kDim>
__device__ __forceinline__ void attend_to_tokens(const AttentionStep& step, const Assignment& work, int length,
                                                 Memory<kDim>& memory) {
  using C = Copy<kDim>;
  stage_queries<kDim>(step, work, [&](int round, uint4 chunk) {
    *memory.queries[C::row(round) / kTileRows].chunk(C::row(round) % kTileRows, C::column()) = chunk;
  });
  fence_before_copies();
  sync_consumers();
  const Panels<kDim>& queries = memory.queries[warp_uniform(threadIdx.x / kWarpgroup)];
  const float scale = std::numbers::log2e_v<float> * rsqrtf(kDim);
  Softmax sides[2] = {{step, work.query(warp_index() * kSquare + SquareSums::side_row(0))},
                      {step, work.query(warp_index() * kSquare + SquareSums::side_row(1))}};
  Outputs<kDim> outputs;
  uint32_t turn = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += kTileRows, turn += 2) {
    uint32_t masks[2][kMaskWords];
#pragma unroll
    for (int i = 0; i < 2 * kMaskWords; ++i) masks[i % 2][i / 2] = sides[i % 2].mask(step, first + i / 2 * kMaskBits);
    const int slot = turn % kSlots;
    const int phase = turn / kSlots % 2;

    SquareSums scores[kTokenSquares];
    memory.filled[slot].await(phase);
    fence_before_copies();
    pin_all(scores);
    begin_wgmma();
#pragma unroll
    for (int k = 0; k < kDim / kSquare; ++k) {
      const int offset = k / kPanelSquares * (sizeof(Swizzled<kTileRows>) / sizeof(uint4)) + k % kPanelSquares * 2;
      start_wgmma(scores, queries.at[0].descriptor() + offset, memory.slots[slot].at[0].descriptor() + offset);
    }
    await_wgmma();
    pin_all(scores);
    memory.emptied[slot].arrive();

    outputs.rescale({sides[0].advance(scores, 0, masks[0], scale), sides[1].advance(scores, 1, masks[1], scale)});
    LeftSquare weights[kTokenSquares];
    round_and_pin(scores, weights);
    memory.filled[slot + 1].await(phase);
    fence_before_copies();
    pin_all(outputs.squares);
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < kTokenSquares * Panels<kDim>::kCount; ++i) {
      const int t = i / Panels<kDim>::kCount;
      const int panel = i % Panels<kDim>::kCount;
      const int offset = panel * (sizeof(Swizzled<kTileRows>) / sizeof(uint4)) + t * kSquare * 8;
      start_wgmma</*kTransposed=*/true, kPanelSquares>(outputs.squares + panel * kPanelSquares, weights[t],
                                                       memory.slots[slot + 1].at[0].descriptor() + offset);
    }
    await_wgmma();
    pin_all(outputs.squares);
    memory.emptied[slot + 1].arrive();
  }
  sync_consumers();
  const auto share = [](const Softmax& side) { return __fdividef(1.0F, SquareSums::row_sum(side.sum)); };
  outputs.write(step.op, Assignment(step), {share(sides[0]), share(sides[1])},
                memory.outputs + warp_index() * kSquare * C::kPitch);
}

// Grid: (run of queries, KV head).
template <int kDim>
__global__ void __launch_bounds__(kAllThreads, 1) warpgroups_kernel(const __grid_constant__ AttentionStep step) {
  if constexpr (!kWarpgroupCode) {
    __trap();
  } else {
    extern __shared__ __align__(SwizzledRows::kAlignment) uint4 ring_memory[];
    auto& memory = *reinterpret_cast<Memory<kDim>*>(ring_memory);
    if (threadIdx.x < kSlots) {
      memory.filled[threadIdx.x].start(kWarpgroup);
      memory.emptied[threadIdx.x].start(kConsumers * kWarpgroup);
    }
    __syncthreads();
    enter_kernel();
    const Assignment work(step);
    if (work.run.count <= 0) return;
    const int length = work.query(kQueries).position + 1;
    if (warp_uniform(threadIdx.x / kWarpgroup) == kConsumers) {
      give_up_registers<40>();
      carry_tokens(step, work.run.segment, length, memory);
    } else {
      take_registers<232>();
      attend_to_tokens(step, work, length, memory);
    }
  }
}

}  // namespace

bool takes_warpgroups(const Architecture& architecture, const AttentionStep& step) {
  const int dim = step.op.shape.head_dim;
  return architecture.warpgroups && !step.op.cache.keys.format.quantized() && (dim == 128 || dim == 256);
}

void attend_in_warpgroups(const Queue& queue, const AttentionStep& step, dim3 grid) {
  constexpr std::string_view kName = "attention_shared";
  if (step.op.shape.head_dim == 128)
    return launch<warpgroups_kernel<128>>(queue, kName, {grid, kAllThreads, sizeof(Memory<128>)}, step);
  launch<warpgroups_kernel<256>>(queue, kName, {grid, kAllThreads, sizeof(Memory<256>)}, step);
}

}  // namespace volley::cuda::shared_tiles
