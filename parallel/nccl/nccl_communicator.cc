#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <functional>
#include <optional>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/host_name.h"
#include "parallel/nccl/gpu_window.h"
#include "parallel/nccl/hidden_gpus.h"
#include "parallel/nccl/library.h"
#include "parallel/nccl/link_log.h"
#include "parallel/nccl/peer_sums.h"
#include "parallel/nccl_reserve.h"
#include "parallel/sum_race.h"
#include "parallel/transports.h"
#include "parallel/watchdog.h"

namespace volley {
namespace {

// What NCCL tells GPUs apart by: the host and the PCI address.
std::string current_gpu() { return host_name() + "/" + current_gpu_address(); }

void disable_peer_access() { setenv("NCCL_P2P_DISABLE", "1", 1); }

bool ranks_share_a_gpu(const std::vector<Message>& gpus) {
  std::set<std::string> distinct;
  for (const Message& gpu : gpus) distinct.insert(to_text(gpu));
  return distinct.size() < gpus.size();
}

void avoid_broken_links(World& world, const std::vector<Message>& gpus, std::span<const PeerLink> broken) {
  if (broken.empty()) return;
  disable_peer_access();
  if (world.rank() != 0) return;
  for (const auto [from, to] : broken) {
    fmt::print(stderr, "volley: writes from GPU {} do not reach GPU {}, so transfers go through host memory\n",
               to_text(gpus[from]), to_text(gpus[to]));
  }
}

// NCCL takes these settings only from the environment. A variable that the user has set is kept.
void configure_nccl(World& world, const std::vector<Message>& gpus, std::span<const PeerLink> broken) {
  const auto prefer = [](const char* name, const char* value) { setenv(name, value, 0); };
  // Otherwise it allocates on the first use of each algorithm, and registers buffers while a graph is captured.
  prefer("NCCL_RUNTIME_CONNECT", "0");
  prefer("NCCL_GRAPH_REGISTER", "0");

  avoid_broken_links(world, gpus, broken);
  if (std::ranges::count(gpus, gpus[world.rank()]) > 1) {
    // It refuses two ranks on one GPU unless they seem to be on different hosts.
    setenv("NCCL_HOSTID", fmt::format("volley-rank-{}", world.rank()).c_str(), 1);
  }
  if (ranks_share_a_gpu(gpus) && world.local_size() == world.size()) prefer("NCCL_IB_DISABLE", "1");
}

// On all ranks together, so that ranks which share a GPU read it while none of them allocates.
size_t free_bytes_at_rest(World& world) {
  world.all_gather({});
  size_t free = 0;
  size_t total = 0;
  cuda::check(cudaMemGetInfo(&free, &total), "reading a GPU's free memory");
  world.all_gather({});
  return free;
}

// Evenly spaced ranks of the world.
struct Group {
  int first = 0;
  int step = 1;
  int size = 1;
};

// One group's blocking communicator. Non-blocking ones would launch from a thread of their own, at a cost to each call.
class NcclGroup {
 public:
  // On all ranks of the world together, each with its own group.
  NcclGroup(World& world, Group group)
      : timeout_(world.timeout()),
        index_((world.rank() - group.first) / group.step),
        name_(fmt::format("rank {} among the {} ranks from {} to {}", world.rank(), group.size, group.first,
                          group.first + (group.size - 1) * group.step)) {
    ncclUniqueId id{};
    if (index_ == 0) check_nccl(nccl().get_unique_id(&id), "make an id");
    const std::vector<Message> ids = world.all_gather(to_message(std::span(&id, 1)));
    std::memcpy(&id, ids[group.first].data(), sizeof id);
    const Watchdog watchdog(timeout_, "NCCL to connect " + name_);
    check_nccl(nccl().comm_init_rank(&handle_, group.size, id, index_), "connect " + name_);
    monitor_ = std::jthread([this](const std::stop_token& stop) { watch_for_errors(stop); });
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  ~NcclGroup() {
    monitor_ = {};
    const Watchdog watchdog(timeout_, "NCCL to disconnect " + name_);
    // Aborting ends kernels that wait for a lost peer, but would also drop data that a live peer still needs.
    if (std::uncaught_exceptions() > 0) {
      nccl().comm_abort(handle_);
    } else {
      nccl().comm_destroy(handle_);
    }
  }

  ncclComm_t handle() const { return handle_; }
  int index() const { return index_; }

 private:
  // A replayed graph makes no call that could return an error, and after one its kernels would wait for ever.
  void watch_for_errors(const std::stop_token& stop) const {
    while (sleep_unless_stopped(stop, Seconds{0.25})) {
      ncclResult_t error = ncclSuccess;
      nccl().comm_get_async_error(handle_, &error);
      if (error == ncclSuccess || error == ncclInProgress) continue;
      end_process(fmt::format("NCCL failed on {}: {}. {}", name_, nccl().get_error_string(error),
                              nccl().get_last_error(handle_)));
    }
  }

  Seconds timeout_;
  int index_;
  std::string name_;
  ncclComm_t handle_ = nullptr;
  std::jthread monitor_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(World& world, Grid grid, Backend& backend, AllReduce all_reduce) : grid_(grid), backend_(backend) {
    const std::vector<Message> gpus = world.all_gather(to_message(current_gpu()));
    const size_t free_before = free_bytes_at_rest(world);
    // A wrapper that only masks GPUs may leave direct access working, and NCCL_P2P_DISABLE=0 asks to try it.
    if (!any_rank_sets_p2p_disable(world, "0") && ranks_hide_their_gpus(world)) disable_peer_access();
    const bool declined = declines_peer_access(world, all_reduce);
    // If one rank has NCCL_P2P_DISABLE=1, every rank disables peer access, because the probe below is skipped.
    if (declined) disable_peer_access();
    const std::vector<PeerLink> broken =
        declined ? std::vector<PeerLink>() : find_broken_links(world, *open_gpu_window(world.size()));
    configure_nccl(world, gpus, broken);
    // Ranks that share a GPU take turns on it, and a peer all-reduce would spend each turn polling for the others.
    const bool worth_trying = all_reduce == AllReduce::kAuto && !ranks_share_a_gpu(gpus);
    if (grid.tp > 1 && (worth_trying || all_reduce == AllReduce::kPeer || all_reduce == AllReduce::kHost))
      open_mailboxes(world, all_reduce, declined, broken);
    const int rank = world.rank();
    if (grid.tp > 1) stage_.emplace(world, Group{grid.rank_of(grid.stage(rank), 0), 1, grid.tp});
    if (stage_) connect_channels(world, [&](Rows<float> values) { warm_up_stage(values); });
    if (stage_) log_nccl_links(rank, grid.rank_of(grid.stage(rank), 0), 1);
    if (grid.pp > 1) pipeline_.emplace(world, Group{grid.tp_rank(rank), grid.tp, grid.pp});
    if (pipeline_) connect_channels(world, [&](Rows<float> values) { warm_up_pipeline(values.flat()); });
    if (pipeline_) log_nccl_links(rank, grid.tp_rank(rank), grid.tp);
    const Watchdog watchdog(world.timeout(), fmt::format("the timing of the sums of rank {}", rank));
    if (peers_ && worth_trying) race_against_nccl(*peers_, world, backend);

    const size_t free = free_bytes_at_rest(world);
    const size_t taken = (free_before - std::min(free, free_before)) / std::ranges::count(gpus, gpus[rank]);
    if (const auto excess = check_nccl_reserve(rank, taken, free)) fmt::print(stderr, "volley: {}\n", *excess);
  }

  void all_reduce(std::span<float> values) override {
    const bool by_peers = peers_ && peers_->takes(values.size()) && values.size() <= longest_peer_sum_;
    by_peers ? peers_->sum(values) : sum_by_nccl(values);
  }

  // Within one row, the shares are laid out as an in-place all-gather needs.
  void all_gather_columns(Rows<float> values) override {
    if (!stage_) return;
    const size_t share = values.cols / grid_.tp;
    together(values.rows, "gather over the stage's ranks", [&](int row) {
      return nccl().all_gather(values[row] + stage_->index() * share, values[row], share, ncclFloat32, stage_->handle(),
                               stream());
    });
  }

  void gather_columns(Rows<float> values, int rows_each) override {
    if (!stage_) return;
    const size_t share = values.cols / grid_.tp;
    const int own = stage_->index();
    together(values.rows * grid_.tp, "gather rows on their ranks", [&](int call) {
      const int row = call / grid_.tp;
      const int sender = call % grid_.tp;
      const int owner = row / rows_each;
      float* columns = values[row] + sender * share;
      if ((sender == own) == (owner == own)) return ncclSuccess;
      return sender == own ? nccl().send(columns, share, ncclFloat32, owner, stage_->handle(), stream())
                           : nccl().recv(columns, share, ncclFloat32, sender, stage_->handle(), stream());
    });
  }

  void all_gather(std::span<std::byte> shares) override {
    if (!stage_) return;
    const size_t share = shares.size() / grid_.tp;
    check_nccl(nccl().all_gather(&shares[stage_->index() * share], shares.data(), share, ncclUint8, stage_->handle(),
                                 stream()),
               "gather over the stage's ranks");
  }

  void all_to_all(std::span<const std::byte> outgoing, std::span<std::byte> incoming) override {
    if (!stage_) return;
    const size_t share = outgoing.size() / grid_.tp;
    together(2 * (grid_.tp - 1), "exchange rows with the stage's ranks", [&](int call) {
      const int peer = (stage_->index() + 1 + call / 2) % grid_.tp;
      return call % 2 == 0 ? nccl().send(&outgoing[peer * share], share, ncclUint8, peer, stage_->handle(), stream())
                           : nccl().recv(&incoming[peer * share], share, ncclUint8, peer, stage_->handle(), stream());
    });
  }

  void send_to_next_stage(std::span<const float> values) override {
    if (!pipeline_) throw Failure("a job of one stage has no next stage");
    check_nccl(
        nccl().send(values.data(), values.size(), ncclFloat32, pipeline_->index() + 1, pipeline_->handle(), stream()),
        "send to the next stage");
  }

  void receive_from_previous_stage(std::span<float> values) override {
    if (!pipeline_) throw Failure("a job of one stage has no previous stage");
    check_nccl(
        nccl().recv(values.data(), values.size(), ncclFloat32, pipeline_->index() - 1, pipeline_->handle(), stream()),
        "receive from the previous stage");
  }

 private:
  cudaStream_t stream() const { return backend_.cuda_stream(); }

  // An NCCL group makes its calls one launch.
  static void together(int calls, std::string_view action, const std::function<ncclResult_t(int)>& call) {
    check_nccl(nccl().group_start(), "start a group");
    ncclResult_t result = ncclSuccess;
    for (int index = 0; index < calls && result == ncclSuccess; ++index) result = call(index);
    const ncclResult_t launched = nccl().group_end();
    check_nccl(result == ncclSuccess ? launched : result, action);
  }

  // On all ranks together. With `auto`, a stage that has no direct access tries host memory.
  void open_mailboxes(World& world, AllReduce all_reduce, bool declined, std::span<const PeerLink> broken) {
    // This deadline comes before the back end's, because only this one can name the rank that is late.
    const Seconds patience = 0.9 * world.timeout();
    if (all_reduce != AllReduce::kHost && !declined)
      peers_ = std::make_unique<PeerSums>(world, grid_, backend_, MailboxPlace::kGpu, broken, patience);
    const bool needs_host = all_reduce != AllReduce::kPeer && (!peers_ || !peers_->obstacle().empty());
    if (std::ranges::count(world.all_gather(Message(needs_host ? 1 : 0)), Message(1)) > 0) {
      auto in_host = std::make_unique<PeerSums>(world, grid_, backend_, MailboxPlace::kHost, broken, patience);
      if (needs_host) peers_ = std::move(in_host);
    }
    if (all_reduce != AllReduce::kAuto && !peers_->obstacle().empty())
      throw BadInput("--allreduce {}: {}", all_reduce == AllReduce::kPeer ? "peer" : "host", peers_->obstacle());
  }

  void sum_by_nccl(std::span<float> values) {
    if (!stage_) return;
    check_nccl(nccl().all_reduce(values.data(), values.data(), values.size(), ncclFloat32, ncclSum, stage_->handle(),
                                 stream()),
               "sum over the stage's ranks");
  }

  void race_against_nccl(PeerSums& peers, World& world, Backend& backend) {
    const Sum by_peers = [&](std::span<float> values) { peers.sum(values); };
    const std::vector<SumTimes> times =
        race_sums(world, grid_, backend, cuda::Mailbox::kMostValues, peers.obstacle().empty() ? by_peers : Sum(),
                  [this](std::span<float> values) { sum_by_nccl(values); });
    longest_peer_sum_ = longest_peer_sum(times);
    if (times.empty() || grid_.tp_rank(world.rank()) != 0) return;
    fmt::print(stderr,
               "volley: stage {} sums {} values in {:.1f} us through {} memory and {:.1f} us through NCCL; that "
               "memory takes sums of up to {} values\n",
               grid_.stage(world.rank()), times[0].values, 1e6 * times[0].by_peers,
               peers.place() == MailboxPlace::kGpu ? "peer" : "host", 1e6 * times[0].by_nccl, longest_peer_sum_);
  }

  // The first send to a peer connects all its channels, whatever the size.
  void connect_channels(const World& world, const std::function<void(Rows<float>)>& transfer) {
    constexpr int kShare = 256;
    const int count = kShare * grid_.tp;
    const Watchdog watchdog(world.timeout(), fmt::format("the first NCCL transfers of rank {}", world.rank()));
    const DeviceMemory memory = backend_.allocate(2 * sizeof(float) * count);
    backend_.zero_bytes(memory.bytes());
    transfer({reinterpret_cast<float*>(memory.bytes().data()), 2, count, count});
    backend_.wait();
  }

  void warm_up_stage(Rows<float> values) {
    sum_by_nccl(values.flat());
    all_gather_columns(values);
    all_to_all(std::as_bytes(values.row(0)), std::as_writable_bytes(values.row(1)));
  }

  void warm_up_pipeline(std::span<float> values) {
    if (!pipeline_) return;
    const int stage = pipeline_->index();
    if (stage > 0) receive_from_previous_stage(values);
    if (stage + 1 < grid_.pp) send_to_next_stage(values);
  }

  Grid grid_;
  Backend& backend_;
  std::unique_ptr<PeerSums> peers_;
  size_t longest_peer_sum_ = cuda::Mailbox::kMostValues;
  std::optional<NcclGroup> stage_;     // the ranks of this stage
  std::optional<NcclGroup> pipeline_;  // this tensor rank of every stage
};

}  // namespace

std::unique_ptr<Communicator> connect_nccl_communicator(World& world, Grid grid, Backend& backend,
                                                        AllReduce all_reduce) {
  return std::make_unique<NcclCommunicator>(world, grid, backend, all_reduce);
}

std::string current_gpu_address() {
  std::array<char, 32> address{};
  int device = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) status = cudaDeviceGetPCIBusId(address.data(), address.size(), device);
  if (status != cudaSuccess) throw Failure("cannot read the GPU's PCI address: {}", cudaGetErrorString(status));
  return address.data();
}

}  // namespace volley
