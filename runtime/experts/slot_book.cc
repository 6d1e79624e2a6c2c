#include "runtime/experts/slot_book.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace volley {

SlotBook::SlotBook(const std::vector<ExpertPool>& pools, const CacheMemory& memory, std::vector<int> pool_of_layer)
    : pool_of_layer_(std::move(pool_of_layer)),
      device_tables_(memory.tables),
      tables_(memory.tables.flat().size(), kAbsentExpert),
      homes_(tables_),
      places_(tables_.size()) {
  for (size_t index = 0; index < pools.size(); ++index) {
    const Transit& transit = memory.transits[index];
    Pool& pool = pools_.emplace_back(Pool{pools[index], transit.list});
    pool.ring.resize(transit.slots);
    pool.passing.resize(transit.slots);
    pool.free.resize(pool.pool.slots - transit.slots);
    std::iota(pool.free.rbegin(), pool.free.rend(), 0);
    std::iota(pool.ring.begin(), pool.ring.end(), static_cast<int32_t>(pool.free.size()));
  }
}

void SlotBook::connect(int layer, MissPath& path) const {
  const std::span<int32_t> list = pools_[pool_of_layer_[layer]].device_list;
  path.header = reinterpret_cast<TransitHeader*>(list.data());
  path.transit = list.subspan(kTransitHeaderWords);
}

void SlotBook::note_fetch(ExpertId id, int32_t slot) {
  Pool& pool = pools_[pool_of_layer_[id.layer]];
  if (pool.ring[pool.next] != slot) {
    throw Failure("the device fetched an expert into slot {}, where {} was due", slot, pool.ring[pool.next]);
  }
  pool.passing[pool.next] = id;
  places_[index_of(id)] = pool.next;
  pool.next = (pool.next + 1) % static_cast<int>(pool.ring.size());
}

bool SlotBook::at_hand(ExpertId id) const {
  return pools_[pool_of_layer_[id.layer]].passing[places_[index_of(id)]] == id;
}

void SlotBook::evict(ExpertId id) {
  pools_[pool_of_layer_[id.layer]].free.push_back(std::exchange(homes_[index_of(id)], kAbsentExpert));
  show(id, kAbsentExpert);
}

SlotBook::Home SlotBook::house(ExpertId id) {
  Pool& pool = pools_[pool_of_layer_[id.layer]];
  if (pool.free.empty())
    throw Failure("expert {} of the stage's layer {} was admitted to a full pool", id.expert, id.layer);
  Home home{pool.free.back(), at_hand(id)};
  pool.free.pop_back();
  if (home.filled) {
    const int place = places_[index_of(id)];
    std::swap(home.slot, pool.ring[place]);
    pool.passing[place].reset();
  }
  homes_[index_of(id)] = home.slot;
  return home;
}

void SlotBook::show(ExpertId id, int32_t slot) {
  tables_[index_of(id)] = slot;
  tables_changed_ = true;
}

void SlotBook::publish(Backend& backend, uint32_t step) {
  if (std::exchange(tables_changed_, false)) backend.upload<int32_t>(tables_, device_tables_.data);
  for (Pool& pool : pools_) {
    std::ranges::fill(pool.passing, std::nullopt);
    pool.next = 0;
    std::vector<int32_t> list{static_cast<int32_t>(step), pool.next};
    list.insert(list.end(), pool.ring.begin(), pool.ring.end());
    backend.upload<int32_t>(list, pool.device_list.data());
  }
}

}  // namespace volley
