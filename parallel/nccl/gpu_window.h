#pragma once

#include <memory>

#include "parallel/peer_probe.h"

namespace volley {

// On the calling thread's GPU. It is shared by CUDA IPC, as NCCL's buffers are.
std::unique_ptr<PeerWindow> open_gpu_window(int ranks);

}  // namespace volley
