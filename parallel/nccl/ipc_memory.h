#pragma once

#include <cstddef>

#include "kernels/cuda/handles.h"
#include "parallel/world.h"

namespace volley {

using PeerMemory = cuda::Owned<std::byte*, cudaIpcCloseMemHandle>;

// An allocation of its own on the calling thread's GPU, since CUDA IPC shares only whole ones.
class IpcMemory {
 public:
  // It is filled on return.
  IpcMemory(size_t bytes, std::byte filling);

  std::byte* data() const { return data_.get(); }
  // For open_peer_memory in another process of the host. Empty if the driver offers none.
  Message handle() const;

 private:
  cuda::Owned<std::byte*, cudaFree> data_;
};

// Null if the driver offers no direct access to it.
PeerMemory open_peer_memory(const Message& handle);

}  // namespace volley
