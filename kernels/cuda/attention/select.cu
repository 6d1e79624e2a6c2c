// Sparse attention's exact top-k over the indexer's scores, for the rows that rank.cu does not take. A thread block
// takes one row: a radix select finds the lowest chosen score, and one ordered pass lists the blocks above it and the
// first of those that tie with it.

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/launch.cuh"

namespace volley::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kVecSize = 4;
static_assert(kBins == kVecSize * kThreads && kMaxMaskedTokens <= kBins * kMaskBits);

// The lowest chosen key, and how many of the blocks that have it are chosen.
struct Threshold {
  uint32_t key;
  int ties;
};

struct Shared {
  alignas(16) int histogram[kBins];  // highest digit first; zero between passes
  int warp_totals[2][kWarps];
  Threshold threshold;
};

__device__ int sum_of_earlier_warps(const int (&totals)[kWarps]) {
  int sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += warp < warp_index() ? totals[warp] : 0;
  return sum;
}

// A row's scores as ordered keys. Each warp owns one run of blocks, and the runs are in the order of the warps.
struct Keys {
  const float* scores;
  int blocks;

  // Calls visit(first block, its kVecSize keys) in all lanes at once, in ascending order. Blocks past the end have the
  // lowest key and the highest indices, so they are never chosen.
  template <class Visit>
  __device__ void visit_vecs(Visit visit) const {
    constexpr int kLoads = 4;
    constexpr int kRound = kVecSize * kWarp;
    const int run = round_up(ceil_div(blocks, kWarps), kRound);
    const int end = min(blocks, (warp_index() + 1) * run);
#pragma unroll 1
    for (int first = warp_index() * run; first < end; first += kLoads * kRound) {
      float4 loaded[kLoads];
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const int block = first + j * kRound + lane_index() * kVecSize;
        loaded[j] = block < end ? *reinterpret_cast<const float4*>(scores + block) : float4{};
      }
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (first + j * kRound >= end) break;
        const int block = first + j * kRound + lane_index() * kVecSize;
        const auto key = [&](int i, float score) { return block + i < end ? ordered_key(score) : 0U; };
        const uint32_t keys[kVecSize] = {key(0, loaded[j].x), key(1, loaded[j].y), key(2, loaded[j].z),
                                         key(3, loaded[j].w)};
        visit(block, keys);
      }
    }
  }
};

// Extends the threshold `known` by its digit at `shift`. The histogram counts the keys that match its digits so far,
// and known.ties of those are still to be chosen.
__device__ Threshold choose_digit(Shared& shared, Threshold known, int shift) {
  int4& bins = reinterpret_cast<int4*>(shared.histogram)[threadIdx.x];
  const int4 held = bins;
  bins = {};
  const int counts[kVecSize] = {held.x, held.y, held.z, held.w};
  const int total = held.x + held.y + held.z + held.w;
  const int through = inclusive_warp_sum(total);
  if (lane_index() == kWarp - 1) shared.warp_totals[0][warp_index()] = through;
  __syncthreads();
  int higher = sum_of_earlier_warps(shared.warp_totals[0]) + through - total;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (higher < known.ties && known.ties <= higher + counts[i]) {
      const uint32_t digit = kBins - 1 - (threadIdx.x * kVecSize + i);
      shared.threshold = {known.key | digit << shift, known.ties - higher};
    }
    higher += counts[i];
  }
  __syncthreads();
  return shared.threshold;
}

__device__ Threshold find_threshold(Shared& shared, const Keys& row, int wanted) {
  Threshold threshold{0, wanted};
  uint32_t known_bits = 0;
#pragma unroll 1
  for (int unknown = 32; unknown > 0; unknown -= kDigitBits) {
    const int shift = max(unknown - kDigitBits, 0);  // the last digit repeats a known bit
    row.visit_vecs([&](int, const uint32_t (&keys)[kVecSize]) {
#pragma unroll
      for (const uint32_t key : keys) {
        if ((key & known_bits) == threshold.key) atomicAdd(&shared.histogram[kBins - 1 - (key >> shift) % kBins], 1);
      }
    });
    __syncthreads();
    threshold = choose_digit(shared, threshold, shift);
    known_bits = ~0U << shift;
  }
  return threshold;
}

// The numbers of keys above the threshold and equal to it.
struct Counts {
  int above = 0;
  int tied = 0;

  __device__ void add(uint32_t key, Threshold threshold) {
    above += key > threshold.key ? 1 : 0;
    tied += key == threshold.key ? 1 : 0;
  }
};

__device__ Counts count_earlier_warps(Shared& shared, const Keys& row, Threshold threshold) {
  Counts own;
  row.visit_vecs([&](int, const uint32_t (&keys)[kVecSize]) {
#pragma unroll
    for (const uint32_t key : keys) own.add(key, threshold);
  });
  own = {inclusive_warp_sum(own.above), inclusive_warp_sum(own.tied)};
  if (lane_index() == kWarp - 1) {
    shared.warp_totals[0][warp_index()] = own.above;
    shared.warp_totals[1][warp_index()] = own.tied;
  }
  __syncthreads();
  return {sum_of_earlier_warps(shared.warp_totals[0]), sum_of_earlier_warps(shared.warp_totals[1])};
}

__device__ void list_chosen(Shared& shared, const Keys& row, Threshold threshold, int* chosen) {
  Counts earlier = count_earlier_warps(shared, row, threshold);
  row.visit_vecs([&](int block, const uint32_t (&keys)[kVecSize]) {
    Counts own;
#pragma unroll
    for (const uint32_t key : keys) own.add(key, threshold);
    // The counts of one round are small enough to share a sum.
    const auto plus = [&](int packed) {
      return Counts{earlier.above + (packed >> 16), earlier.tied + (packed & 0xFFFF)};
    };
    const int packed = own.above << 16 | own.tied;
    const int through = inclusive_warp_sum(packed);
    Counts before = plus(through - packed);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (keys[i] > threshold.key || (keys[i] == threshold.key && before.tied < threshold.ties)) {
        chosen[before.above + min(before.tied, threshold.ties)] = block + i;
      }
      before.add(keys[i], threshold);
    }
    earlier = plus(__shfl_sync(kAllLanes, through, kWarp - 1));
  });
}

// Grid: (row).
__global__ void __launch_bounds__(kThreads) select_row(const Link link, AttentionStep step, int first_row) {
  __shared__ Shared shared;
  extern __shared__ int chosen[];  // followed by the last, incomplete block
  const Turn turn(link);
  const IndexerShape& indexer = step.op.shape.indexer;
  const int row = first_row + blockIdx.x;
  const BatchRow at = step.batch.rows[row];
  const Keys keys{step.scratch.scores[blockIdx.x], competing_blocks(indexer, at.position + 1)};
  if (keys.blocks <= step.ranked_blocks) return turn.await();
  const int wanted = indexer.budget / indexer.ratio;
  const int tokens = visible_tokens(indexer, at.position + 1);
  reinterpret_cast<int4*>(shared.histogram)[threadIdx.x] = {};
  if (threadIdx.x == 0) chosen[wanted] = keys.blocks;
  __syncthreads();
  turn.await();

  if (wanted > 0) list_chosen(shared, keys, find_threshold(shared, keys, wanted), chosen);
  __syncthreads();
  const auto position = [&](int i) { return chosen[i / indexer.ratio] * indexer.ratio + i % indexer.ratio; };
  int32_t* visible = step.scratch.visible[row];
  if (step.shares_tiles) {
    int* masks = shared.histogram;
    for (int i = threadIdx.x; i < tokens; i += kThreads)
      atomicOr(masks + position(i) / kMaskBits, 1 << position(i) % kMaskBits);
    __syncthreads();
    for (int i = threadIdx.x; i <= at.position / kMaskBits; i += kThreads) visible[i] = masks[i];
    return;
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < tokens; i += kThreads) visible[i] = step.cache_slot(at.segment, position(i));
}

}  // namespace

void select_tokens(const Queue& queue, const AttentionStep& step, Range rows) {
  const IndexerShape& indexer = step.op.shape.indexer;
  const size_t chosen_bytes = (indexer.budget / indexer.ratio + 1) * sizeof(int);
  launch<select_row>(queue, "attention_select", {dim3(rows.count), kThreads, chosen_bytes}, step, rows.first);
}

}  // namespace volley::cuda
