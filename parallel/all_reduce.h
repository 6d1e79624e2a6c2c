#pragma once

#include <cstdint>

namespace volley {

// How tensor ranks on GPUs add up short vectors: by NCCL, or in one kernel through each other's memory or the host's.
// kAuto times NCCL at the start against peer memory, or without direct access against host memory. Ranks that share a
// GPU use NCCL.
enum class AllReduce : uint8_t { kAuto, kNccl, kPeer, kHost };

}  // namespace volley
