// Overlaps the kernels of a CUDA graph on cards before Hopper, which have no dependent launch. A kernel's node then
// follows the kernel before the last, so the graph has two chains, and the kernel itself polls for the last to end.
//
// A kernel that polls must never hold the room that the one it waits for needs. So either it leaves a whole SM free, or
// a gate precedes it: one thread, which ends once every block of that kernel is running or done.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "base/deadline.h"
#include "kernels/cuda/common/handles.h"
#include "kernels/cuda/common/queue.h"

namespace volley::cuda {

class Chains {
 public:
  // A kernel that has polled for `patience` traps.
  Chains(cudaStream_t stream, int multiprocessors, Seconds patience);

  // Call it when a capture of the stream begins.
  void begin();
  bool takes(cudaStream_t stream, int blocks) const;
  // Sets `link`, and then `launch` queues a kernel of that many blocks with it. Whatever is queued next in another way
  // waits for both chains.
  void add(int blocks, Link& link, const std::function<void()>& launch);

 private:
  using Nodes = std::vector<cudaGraphNode_t>;

  Nodes last_nodes() const;
  void follow(Nodes nodes) const;

  cudaStream_t stream_;
  int multiprocessors_;
  uint32_t patience_seconds_;
  Owned<Progress*, cudaFree> counters_;
  int used_ = 0;

  // Of the kernel that was added last.
  Nodes ends_;         // what the stream was left to follow
  Nodes other_chain_;  // the same without that kernel
  uint32_t blocks_ = 0;
  bool polls_ = false;
};

}  // namespace volley::cuda
