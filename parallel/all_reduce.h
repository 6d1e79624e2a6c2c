#pragma once

#include <cstdint>

namespace volley {

// How tensor ranks on GPUs add up short vectors. kAuto is kPeer for each stage where that is possible, unless
// ranks share a GPU.
enum class AllReduce : uint8_t { kAuto, kNccl, kPeer };

}  // namespace volley
