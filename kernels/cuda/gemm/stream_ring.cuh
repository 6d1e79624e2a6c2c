// The producer side of the streamed GEMV (linear_streamed.cu): the bulk copies that fill a block's ring, and the L2
// prefetch of the next linear layer's weights.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/common/chunk.cuh"
#include "kernels/cuda/gemm/stream_plan.h"

namespace volley::cuda {

struct StreamedMatrix {
  const std::byte* codes = nullptr;
  const float* scales = nullptr;  // null but for int8
  int rows = 0;
  int held_rows = 0;  // `rows`, padded to whole row groups in a packed matrix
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
  StreamedMatrix matrices[kMaxGemms];

  Stream() = default;
  Stream(const StreamPlan& chosen, std::span<const Matrix> all) : plan(chosen) {
    std::ranges::transform(all, matrices, [](const Matrix& each) {
      return StreamedMatrix{each.codes,
                            each.scales_per_row() > 0 ? each.scales : nullptr,
                            each.rows,
                            static_cast<int>(each.code_bytes() / each.row_bytes()),
                            static_cast<int>(each.row_bytes()),
                            each.scales_per_row(),
                            GroupOfChunk(each.format.group)};
    });
  }

  __device__ RowRun run_of(int block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxGemms; ++i) index += block >= plan.parts[i].first_block ? 1 : 0;
    const StreamPlan::Part& part = plan.parts[index];
    const int first = (block - part.first_block) * part.block_rows;
    return {index, first, min(part.block_rows, matrices[index].rows - first)};
  }
  __device__ std::span<const std::byte> codes_of(RowRun run) const {
    const StreamedMatrix& matrix = matrices[run.index];
    const int rows = min(plan.parts[run.index].block_rows, matrix.held_rows - run.first);
    return {matrix.codes + int64_t{run.first} * matrix.row_bytes, static_cast<uint32_t>(rows * matrix.row_bytes)};
  }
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

// One thread copies `codes` into the ring, stage by stage, waiting for a stage to be drained before it reuses it.
__device__ __forceinline__ void fill_ring(const StreamPlan& plan, std::span<const std::byte> codes, Ring& ring,
                                          std::byte* memory) {
  const int bytes = static_cast<int>(codes.size());
  RingPlace place;
  RingPlace awaited;
#pragma unroll 1
  for (int step = 0, done = 0; done < bytes; ++step, done += plan.stage_bytes, place.advance(plan.stages)) {
    if (step >= kStagesInFlight) {
      ring.filled[awaited.stage].await(awaited.phase);
      awaited.advance(plan.stages);
    }
    if (step >= plan.stages) {
      ring.drained[place.stage].await(place.phase ^ 1);
      fence_before_copies();
    }
    ring.filled[place.stage].copy(codes.data() + done, min(plan.stage_bytes, bytes - done),
                                  memory + place.stage * plan.stage_bytes);
  }
}

// DRAM is idle while the block waits for its input. So one thread prefetches into L2 the part of a later GEMV's weights
// that its rings will have no room for. It paces itself at about DRAM's speed, since a queue of requests would delay
// the running kernels.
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

}  // namespace volley::cuda
