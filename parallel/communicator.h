#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/rows.h"
#include "kernels/backend.h"
#include "parallel/all_reduce.h"
#include "parallel/world.h"

namespace volley {

// Pipeline stages by tensor ranks.
struct Grid {
  int tp = 1;
  int pp = 1;

  constexpr int size() const { return tp * pp; }
  constexpr int stage(int rank) const { return rank / tp; }
  constexpr int tp_rank(int rank) const { return rank % tp; }
  constexpr int rank_of(int stage_index, int tensor_rank) const { return stage_index * tp + tensor_rank; }
};

// Moves tensors in a back end's memory, in order with its other work, and can be captured in a CUDA graph with that
// work. In a group of one rank the collectives do nothing.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Sums over the stage's ranks, in place; all get the same bits.
  virtual void all_reduce(std::span<float> values) = 0;
  // Each rank has filled its own equal share of the columns. Afterwards every rank has every column.
  virtual void all_gather_columns(Rows<float> values) = 0;
  // The same, but a row is completed on one rank alone. Each takes the next `rows_each`, or what is left.
  virtual void gather_columns(Rows<float> values, int rows_each) = 0;
  // The memory of these two is an equal share for each rank. Here each has filled its own, and then has them all.
  virtual void all_gather(std::span<std::byte> shares) = 0;
  // Share r of `outgoing` goes to rank r, and becomes the sender's share of its `incoming`. A rank's own shares stay
  // as they are.
  virtual void all_to_all(std::span<const std::byte> outgoing, std::span<std::byte> incoming) = 0;
  // Between ranks with the same tp_rank.
  virtual void send_to_next_stage(std::span<const float> values) = 0;
  virtual void receive_from_previous_stage(std::span<float> values) = 0;
};

// All ranks call it together, and it returns with every peer connected: by NCCL for GPUs, and by the world's
// messages for CPUs. Destroy it before the back end, and after every CUDA graph that uses it.
std::unique_ptr<Communicator> connect_communicator(World& world, Grid grid, Backend& backend,
                                                   AllReduce all_reduce = AllReduce::kAuto);

// The PCI address of the calling thread's GPU, which tells the GPUs of a host apart however processes number them.
std::string current_gpu_address();

}  // namespace volley
