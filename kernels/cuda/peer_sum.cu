// A one-shot all-reduce over peer or host memory, for small vectors such as a decode step's. Each rank writes its
// values into every other rank's mailbox, polls its own, and adds in rank order.

#include "kernels/cuda/common/clock.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/peer_sum.h"

namespace volley::cuda {
namespace {

constexpr int kRanks = Mailbox::kMostRanks;
constexpr uint32_t kQuietNan = 0x7FFFFFFF;

// Each thread reduces one value. `patience` is in nanoseconds.
__global__ void __launch_bounds__(Mailbox::kBlockValues)
    peer_sum_kernel(const Link link, PeerGroup group, Mailbox* own, uint64_t patience, float* values, int count) {
  const Turn turn(link);
  turn.await();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t side = __ldcg(&group.turns[blockIdx.x]);
  uint32_t share = index < count ? __float_as_uint(__ldcg(values + index)) : 0;
  __syncthreads();
  if (threadIdx.x == 0) group.turns[blockIdx.x] = side ^ 1;
  if (index >= count) return;

  if (share == Mailbox::kEmpty) share = kQuietNan;
  uint32_t shares[kRanks];
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) {
    const bool peer = rank < group.size && rank != group.own;
    shares[rank] = peer ? Mailbox::kEmpty : share;
    if (peer) *static_cast<volatile uint32_t*>(&group.mailboxes[rank]->words[side & 1][group.own][index]) = share;
  }

  volatile uint32_t* const inbox = &own->words[side & 1][0][index];
  for (const uint64_t began = nanoseconds();;) {
    // All the loads are in flight before any is looked at.
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (shares[rank] == Mailbox::kEmpty) shares[rank] = inbox[rank * Mailbox::kMostValues];
    }
    int awaited = -1;
#pragma unroll
    for (int rank = kRanks - 1; rank >= 0; --rank) {
      if (shares[rank] == Mailbox::kEmpty) awaited = rank;
    }
    if (awaited < 0) break;
    const uint64_t waited = nanoseconds() - began;
    if (waited > patience) *static_cast<volatile int32_t*>(group.overdue) = awaited;
    if (waited > patience + static_cast<uint64_t>(PeerGroup::kGraceSeconds * 1e9)) __trap();
  }

  float sum = __uint_as_float(shares[0]);
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank >= group.size) break;
    if (rank > 0) sum += __uint_as_float(shares[rank]);
    if (rank != group.own) inbox[rank * Mailbox::kMostValues] = Mailbox::kEmpty;
  }
  values[index] = sum;
}

}  // namespace

void sum_over_peers(const Queue& queue, const PeerGroup& group, std::span<float> values) {
  const int count = static_cast<int>(values.size());
  launch<peer_sum_kernel>(
      queue, "peer_sum", {dim3(ceil_div(count, Mailbox::kBlockValues)), dim3(Mailbox::kBlockValues)}, group,
      group.mailboxes[group.own], static_cast<uint64_t>(group.patience_seconds * 1e9), values.data(), count);
}

}  // namespace volley::cuda
