// Builds the two chains of chains.h, by changing what the next node of a stream capture depends on.

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/cuda/common/chains.h"
#include "kernels/cuda/common/launch.cuh"

namespace volley::cuda {
namespace {

constexpr int kCounters = 2048;
// Each block spends about a microsecond on its counters, which outweighs the gain once they come in many waves.
constexpr int kMostBlocksEach = 8;

__global__ void gate_kernel(Link link) { poll(link, link.awaited->released); }

}  // namespace

Chains::Chains(cudaStream_t stream, int multiprocessors, Seconds patience)
    : stream_(stream),
      multiprocessors_(multiprocessors),
      patience_seconds_(static_cast<uint32_t>(std::min(std::ceil(patience.count()), 1e9))) {
  Progress* counters = nullptr;
  check(cudaMalloc(&counters, kCounters * sizeof(Progress)), "allocating device memory");
  counters_.reset(counters);
}

void Chains::begin() { used_ = kCounters; }

bool Chains::takes(cudaStream_t stream, int blocks) const {
  return stream == stream_ && blocks <= kMostBlocksEach * multiprocessors_;
}

void Chains::add(int blocks, Link& link, const std::function<void()>& launch) {
  if (used_ == kCounters) {
    check(cudaMemsetAsync(counters_.get(), 0, kCounters * sizeof(Progress), stream_), "clearing memory");
    used_ = 0;
  }
  link = {.own = counters_.get() + used_, .patience_seconds = patience_seconds_};
  const Nodes before = last_nodes();
  const bool polls = used_++ > 0 && std::ranges::is_permutation(before, ends_);
  if (polls) {
    link.awaited = link.own - 1;
    link.awaited_blocks = blocks_;
    follow(other_chain_);
    // A kernel that does not poll would be launched at the same moment as this one, and could be left with one SM.
    if (blocks >= multiprocessors_ || !polls_) {
      void* arguments[] = {&link};
      check(cudaLaunchKernel(detail::Registered<gate_kernel>::address, 1, 1, arguments, 0, stream_),
            "launching a gate");
    }
  }
  launch();
  other_chain_ = polls ? Nodes{ends_.front()} : before;
  ends_ = last_nodes();
  if (polls) ends_.push_back(other_chain_.front());
  follow(ends_);
  blocks_ = blocks;
  polls_ = polls;
}

Chains::Nodes Chains::last_nodes() const {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(stream_, &status, nullptr, nullptr, &nodes, &count), "reading a graph");
  return {nodes, nodes + count};
}

void Chains::follow(Nodes nodes) const {
  check(cudaStreamUpdateCaptureDependencies(stream_, nodes.data(), nodes.size(), cudaStreamSetCaptureDependencies),
        "ordering a graph");
}

}  // namespace volley::cuda
