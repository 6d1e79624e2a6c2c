#include "parallel/nccl/gpu_window.h"

#include <cstring>

#include "base/error.h"
#include "kernels/cuda/handles.h"

namespace volley {
namespace {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw Failure("the probe of peer access cannot {}: {}", action, cudaGetErrorString(status));
}

// The refusal is cleared, lest a later launch be blamed for it.
bool offered(cudaError_t status) {
  cudaGetLastError();
  return status == cudaSuccess;
}

class GpuWindow final : public PeerWindow {
 public:
  explicit GpuWindow(int ranks) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, ranks * sizeof(uint64_t)), "allocate");
    words_.reset(static_cast<uint64_t*>(memory));
    check(cudaMemset(memory, 0, ranks * sizeof(uint64_t)), "clear its memory");
    check(cudaDeviceSynchronize(), "clear its memory");
  }

  Message handle() const override {
    cudaIpcMemHandle_t handle{};
    return offered(cudaIpcGetMemHandle(&handle, words_.get())) ? to_message(std::span(&handle, 1)) : Message();
  }

  bool write(const Message& handle, int word, uint64_t value) override {
    cudaIpcMemHandle_t theirs{};
    if (handle.size() != sizeof theirs) return false;
    std::memcpy(&theirs, handle.data(), sizeof theirs);
    void* memory = nullptr;
    if (!offered(cudaIpcOpenMemHandle(&memory, theirs, cudaIpcMemLazyEnablePeerAccess))) return false;
    const cuda::Owned<uint64_t*, cudaIpcCloseMemHandle> peer(static_cast<uint64_t*>(memory));
    // By way of this rank's own word, which no peer writes, so that the value crosses from GPU to GPU.
    check(cudaMemcpy(words_.get() + word, &value, sizeof value, cudaMemcpyHostToDevice), "write");
    check(cudaMemcpy(peer.get() + word, words_.get() + word, sizeof value, cudaMemcpyDeviceToDevice), "write");
    check(cudaDeviceSynchronize(), "write");
    return true;
  }

  uint64_t read(int word) override {
    uint64_t value = 0;
    check(cudaMemcpy(&value, words_.get() + word, sizeof value, cudaMemcpyDeviceToHost), "read");
    return value;
  }

 private:
  cuda::Owned<uint64_t*, cudaFree> words_;
};

}  // namespace

std::unique_ptr<PeerWindow> open_gpu_window(int ranks) { return std::make_unique<GpuWindow>(ranks); }

}  // namespace volley
