#include "parallel/peer_probe.h"

#include <fmt/format.h>

#include "base/host_name.h"
#include "base/random.h"
#include "parallel/watchdog.h"

namespace volley {

std::vector<PeerLink> find_broken_links(World& world, PeerWindow& window) {
  constexpr Seconds kPatience{10};
  constexpr std::byte kYes{1};
  const int rank = world.rank();
  const std::vector<Message> hosts = world.all_gather(to_message(host_name()));
  const std::vector<Message> handles = world.all_gather(window.handle());

  Message written(world.size());
  for (int peer = 0; peer < world.size(); ++peer) {
    if (peer == rank || hosts[peer] != hosts[rank]) continue;
    const Watchdog watchdog(kPatience, fmt::format("a write from the GPU of rank {} to that of rank {}", rank, peer));
    if (window.write(handles[peer], rank, random_bits(rank, peer))) written[peer] = kYes;
  }
  const std::vector<Message> writes = world.all_gather(written);

  Message lost(world.size());
  for (int peer = 0; peer < world.size(); ++peer) {
    if (writes[peer][rank] == kYes && window.read(peer) != random_bits(peer, rank)) lost[peer] = kYes;
  }
  const std::vector<Message> losses = world.all_gather(lost);

  std::vector<PeerLink> broken;
  for (int from = 0; from < world.size(); ++from) {
    for (int to = 0; to < world.size(); ++to) {
      if (losses[to][from] == kYes) broken.push_back({from, to});
    }
  }
  return broken;
}

}  // namespace volley
