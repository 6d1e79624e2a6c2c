#include "parallel/communicator.h"

#include "base/error.h"
#include "parallel/transports.h"

namespace volley {
namespace {

class LoneCommunicator final : public Communicator {
 public:
  void all_reduce(std::span<float> /*values*/) override {}
  void all_gather_columns(Rows<float> /*values*/) override {}
  void gather_columns(Rows<float> /*values*/, int /*rows_each*/) override {}
  void all_gather(std::span<std::byte> /*shares*/) override {}
  void all_to_all(std::span<const std::byte> /*outgoing*/, std::span<std::byte> /*incoming*/) override {}
  void send_to_next_stage(std::span<const float> /*values*/) override {
    throw Failure("a job of one rank has no next stage");
  }
  void receive_from_previous_stage(std::span<float> /*values*/) override {
    throw Failure("a job of one rank has no previous stage");
  }
};

}  // namespace

std::unique_ptr<Communicator> connect_communicator(World& world, Grid grid, Backend& backend, AllReduce all_reduce) {
  if (grid.tp < 1 || grid.pp < 1 || grid.size() != world.size()) {
    throw BadInput("TP {} x PP {} needs {} ranks, but the job has {}", grid.tp, grid.pp, grid.size(), world.size());
  }
  if (world.size() == 1) return std::make_unique<LoneCommunicator>();
  if (backend.cuda_stream() != nullptr) return connect_nccl_communicator(world, grid, backend, all_reduce);
  return connect_host_communicator(world, grid, backend);
}

}  // namespace volley
