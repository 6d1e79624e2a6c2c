#include "parallel/nccl/peer_sums.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/host_name.h"
#include "parallel/watchdog.h"

namespace volley {
namespace {

constexpr int32_t kNobody = -1;
constexpr auto kEmptyByte = static_cast<std::byte>(cuda::Mailbox::kEmpty);

int32_t* make_mapped_word(int32_t value) {
  void* word = nullptr;
  cuda::check(cudaHostAlloc(&word, sizeof value, cudaHostAllocMapped), "allocating host memory for peer sums");
  return std::construct_at(static_cast<int32_t*>(word), value);
}

}  // namespace

PeerSums::PeerSums(World& world, Grid grid, Backend& backend, MailboxPlace place, std::span<const PeerLink> broken,
                   Seconds patience)
    : backend_(backend),
      place_(place),
      first_rank_(grid.rank_of(grid.stage(world.rank()), 0)),
      turns_(backend.allocate(cuda::Mailbox::kMostBlocks * sizeof(uint32_t))),
      overdue_(make_mapped_word(kNobody)),
      group_{.size = grid.tp,
             .own = grid.tp_rank(world.rank()),
             .turns = reinterpret_cast<uint32_t*>(turns_.bytes().data()),
             .overdue = overdue_.get(),
             .patience_seconds = patience.count()} {
  backend.zero_bytes(turns_.bytes());
  obstacle_ = find_distant_rank(world);
  const std::string closed = place == MailboxPlace::kGpu ? open_on_gpus(world, broken) : open_in_host_memory(world);
  const std::vector<Message> obstacles = world.all_gather(to_message(std::exchange(obstacle_, {}) + closed));
  for (SharedPages& pages : host_pages_) pages.withdraw_name();
  for (const Message& obstacle : std::span(obstacles).subspan(first_rank_, grid.tp)) {
    if (obstacle_.empty()) obstacle_ = to_text(obstacle);
  }
  if (obstacle_.empty()) watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

// These three return why this rank cannot use the mailboxes, or an empty string if it can. The last two open
// nothing once the first has found an obstacle.
std::string PeerSums::find_distant_rank(World& world) const {
  const std::vector<Message> hosts = world.all_gather(to_message(host_name()));
  if (group_.size > cuda::Mailbox::kMostRanks) {
    return fmt::format("a stage has {} ranks, and the most is {}", group_.size, cuda::Mailbox::kMostRanks);
  }
  for (int peer = first_rank_; peer < first_rank_ + group_.size; ++peer) {
    if (hosts[peer] != hosts[world.rank()])
      return fmt::format("ranks {} and {} are on different hosts", world.rank(), peer);
  }
  return {};
}

std::string PeerSums::open_on_gpus(World& world, std::span<const PeerLink> broken) {
  const IpcMemory own(sizeof(cuda::Mailbox), kEmptyByte);
  const std::vector<Message> handles = world.all_gather(own.handle());
  const int rank = world.rank();
  for (int index = 0; index < group_.size && obstacle_.empty(); ++index) {
    const int peer = first_rank_ + index;
    if (std::ranges::count(broken, PeerLink{rank, peer}) > 0) {
      return fmt::format("writes from the GPU of rank {} do not reach that of rank {}", rank, peer);
    }
    std::byte* memory = peer == rank ? own.data() : peers_.emplace_back(open_peer_memory(handles[peer])).get();
    if (memory == nullptr) return fmt::format("the GPU of rank {} has no access to that of rank {}", rank, peer);
    group_.mailboxes.at(index) = reinterpret_cast<cuda::Mailbox*>(memory);
  }
  return {};
}

std::string PeerSums::open_in_host_memory(World& world) {
  host_pages_.resize(group_.size);
  const SharedPages& own = host_pages_[group_.own] = SharedPages::make(sizeof(cuda::Mailbox));
  std::ranges::fill(own.bytes(), kEmptyByte);
  const std::vector<Message> names = world.all_gather(to_message(own.bytes().empty() ? "" : own.name()));
  for (int index = 0; index < group_.size && obstacle_.empty(); ++index) {
    const int peer = first_rank_ + index;
    SharedPages& pages = host_pages_[index];
    if (index != group_.own) pages = SharedPages::open(to_text(names[peer]), sizeof(cuda::Mailbox));
    if (pages.bytes().empty())
      return fmt::format("ranks {} and {} cannot share memory in /dev/shm", world.rank(), peer);
    std::byte* memory = pinned_.emplace_back(backend_.map_host(pages.bytes())).bytes().data();
    if (memory == nullptr) return fmt::format("the driver of rank {} refuses to pin host memory", world.rank());
    group_.mailboxes.at(index) = reinterpret_cast<cuda::Mailbox*>(memory);
  }
  return {};
}

void PeerSums::sum(std::span<float> values) { cuda::sum_over_peers(cuda::queue_of(backend_), group_, values); }

// A kernel that times out cannot give a message. It writes the late rank to `overdue_`, and this thread reports it.
void PeerSums::watch(const std::stop_token& stop) const {
  while (sleep_unless_stopped(stop, Seconds{0.1})) {
    const int32_t awaited = std::atomic_ref(*overdue_).load();
    if (awaited == kNobody) continue;
    end_process(fmt::format("rank {} gave up after {:g} s of waiting for rank {}'s share of a sum",
                            first_rank_ + group_.own, group_.patience_seconds, first_rank_ + awaited));
  }
}

}  // namespace volley
