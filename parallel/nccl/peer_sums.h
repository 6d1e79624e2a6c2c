#pragma once

#include <span>
#include <string>
#include <thread>
#include <vector>

#include "kernels/cuda/peer_sum.h"
#include "parallel/communicator.h"
#include "parallel/nccl/ipc_memory.h"
#include "parallel/peer_probe.h"
#include "parallel/shared_pages.h"

namespace volley {

// Host memory is for GPUs that have no direct access to each other, as GeForce cards do not.
enum class MailboxPlace : uint8_t { kGpu, kHost };

// Sums short vectors over a stage's ranks in one kernel, by pushing them into each other's mailboxes.
class PeerSums {
 public:
  // On all ranks of the world together. The process ends if a rank keeps a sum waiting for longer than `patience`.
  PeerSums(World& world, Grid grid, Backend& backend, MailboxPlace place, std::span<const PeerLink> broken,
           Seconds patience);

  // Why this stage cannot use it, the same on all its ranks. Empty if it can.
  const std::string& obstacle() const { return obstacle_; }
  MailboxPlace place() const { return place_; }
  bool takes(size_t values) const { return obstacle_.empty() && values <= cuda::Mailbox::kMostValues; }
  void sum(std::span<float> values);

 private:
  std::string find_distant_rank(World& world) const;
  std::string open_on_gpus(World& world, std::span<const PeerLink> broken);
  std::string open_in_host_memory(World& world);
  void watch(const std::stop_token& stop) const;

  Backend& backend_;
  MailboxPlace place_;
  int first_rank_;
  std::vector<PeerMemory> peers_;
  std::vector<SharedPages> host_pages_;
  std::vector<DeviceMemory> pinned_;
  DeviceMemory turns_;
  cuda::Owned<int32_t*, cudaFreeHost> overdue_;
  cuda::PeerGroup group_;
  std::string obstacle_;
  std::jthread watcher_;
};

}  // namespace volley
