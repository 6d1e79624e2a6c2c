// The all-reduce of peer_sum.cu, which parallel/ uses in place of NCCL for small vectors between the GPUs of a host.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/backend.h"
#include "kernels/cuda/common/queue.h"

namespace volley::cuda {

// A rank's receive buffer, on its GPU or in pinned host memory, which the other ranks of its group write into. A word
// has arrived once it differs from kEmpty, so an all-reduce needs no barrier and no fence.
struct Mailbox {
  static constexpr int kMostRanks = kMostPeers;
  // Each rank sends its whole vector to every other, so a ring all-reduce is faster beyond about this size.
  static constexpr int kMostValues = 32768;
  static constexpr int kBlockValues = 256;
  static constexpr int kMostBlocks = kMostValues / kBlockValues;
  // A NaN that no arithmetic produces. A new mailbox is filled with it.
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;

  // Double buffering is enough: a peer can be at most one all-reduce ahead, since it needs this rank's values to finish
  // it.
  uint32_t words[2][kMostRanks][kMostValues];
};

struct PeerGroup {
  std::array<Mailbox*, Mailbox::kMostRanks> mailboxes{};
  int size = 0;
  int own = 0;
  uint32_t* turns =
      nullptr;  // [kMostBlocks] on this GPU, at first zero: the half of the mailboxes that a block uses next
  // After `patience_seconds` the kernel writes the index of a rank that it waits for to this word of host memory.
  // After kGraceSeconds more it traps.
  int32_t* overdue = nullptr;
  double patience_seconds = 0;

  static constexpr double kGraceSeconds = 5;
};

// In place and in rank order, so all ranks get the same bits. All must make the same calls.
void sum_over_peers(const Queue& queue, const PeerGroup& group, std::span<float> values);

// The queue of a back end that make_cuda_backend() made.
const Queue& queue_of(const Backend& backend);

}  // namespace volley::cuda
