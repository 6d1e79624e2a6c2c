#include "runtime/experts/expert_cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "base/error.h"
#include "planner/hardware/hardware.h"
#include "runtime/experts/miss_timing.h"

namespace volley {
namespace {

constexpr int kAdmissionLane = ExpertStream::kLanes;
static_assert(kAdmissionLane < UploadQueue::kLanes);

constexpr float kNever = std::numeric_limits<float>::infinity();

const CacheMemory& cache_memory(const StageMemory& memory) {
  if (!memory.cache) throw Failure("the stage was laid out without an expert cache");
  return *memory.cache;
}

CacheShape shape_of(const StageMemory& memory, const MoeShape& moe) {
  CacheShape shape{.experts = moe.experts, .top_k = moe.top_k};
  for (const ExpertLoad& load : std::span(memory.experts).first(cache_memory(memory).moe_layers.count)) {
    const auto pool = std::ranges::find(memory.pools, load.pool.base, &ExpertPool::base);
    shape.pool_of_layer.push_back(static_cast<int>(pool - memory.pools.begin()));
    shape.slots_of_layer.push_back(load.pool_slots.count);
  }
  return shape;
}

std::vector<const MoeBlock*> moe_blocks(const StageMemory& memory) {
  std::vector<const MoeBlock*> blocks;
  for (const Layer& layer : memory.layers) {
    if (const auto* block = std::get_if<MoeBlock>(&layer.feed_forward)) blocks.push_back(block);
  }
  return blocks;
}

// Pinned pages cannot be swapped or moved, so a tenth of the host's RAM stays free of them.
double pinned_share(const Plan& plan, const RankPlan& rank) {
  const HostPlan& host = *std::ranges::find(plan.hosts, rank.device.host, &HostPlan::name);
  if (!host.ram_bytes || !rank.device.spec.gpu()) return 1;
  return 0.9 * static_cast<double>(*host.ram_bytes) / static_cast<double>(host.expert_store_bytes + 1);
}

}  // namespace

ExpertCache::ExpertCache(const World& world, const Plan& plan, const StageMemory& memory, Backend& backend, int threads,
                         const CacheOptions& options)
    : memory_(memory),
      backend_(backend),
      layers_(cache_memory(memory).moe_layers),
      blocks_(moe_blocks(memory)),
      shape_(block(0).shape),
      cold_(plan.ranks[world.rank()].shard.cold),
      // A rank on the CPU has no spare cores for its misses, so it copies them.
      misses_(options.misses == MissWay::kAuto && backend.cuda_stream() == nullptr ? MissWay::kPcie : options.misses),
      timeout_(world.timeout()),
      policy_(shape_of(memory, shape_)),
      store_(std::span(memory.experts).first(layers_.count),
             plan.store_on_disk ? std::optional(options.store_folder) : std::nullopt),
      book_(memory.pools, cache_memory(memory), policy_.shape().pool_of_layer),
      uploads_(backend.make_upload_queue()),
      stream_(store_, book_, cache_memory(memory).work, backend, *uploads_),
      worker_(store_, shape_, layers_.count, backend, make_host_experts(miss_threads(threads), options.instructions)),
      counted_(static_cast<size_t>(layers_.count) * shape_.experts) {
  if (!options.heat.empty()) {
    policy_.set_heat(
        std::span(options.heat).subspan(static_cast<size_t>(layers_.first) * shape_.experts, counted_.size()));
  }
}

// The device may still be reading the store, or waiting for the worker.
ExpertCache::~ExpertCache() {
  try {
    uploads_->await(kAdmissionLane);
    backend_.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken device has been reported by now
  }
}

void ExpertCache::pin_store(double share, int threads, const Progress& progress) {
  // Held meanwhile, so that the loader and the driver's CUDA graphs still find something to pin afterwards.
  constexpr size_t kHeadroom = 128 * kMiB;
  std::optional<HostPages> headroom;
  if (backend_.cuda_stream() != nullptr) headroom.emplace(kHeadroom).pin(backend_, threads);
  store_.pin(backend_, share, threads, progress);
}

std::vector<MissCosts> ExpertCache::measure_costs() {
  const std::vector<int>& pools = policy_.shape().pool_of_layer;
  RouteTimer timer(worker_.kernels());
  // Reading a store on disk would time the disk.
  if (misses_ != MissWay::kPcie && store_.mapped(0) != nullptr) timer.choose_threads(store_.experts(0));
  std::vector<MissCosts> costs;
  for (int pool = 0; pool < std::ssize(memory_.pools); ++pool) {
    const int layer = static_cast<int>(std::ranges::find(pools, pool) - pools.begin());
    if (misses_ == MissWay::kAuto && store_.mapped(layer) != nullptr) {
      costs.push_back({time_fetch(layer), timer.seconds(store_.experts(layer)), kDeviceExpertSeconds});
    } else {
      costs.push_back(misses_ == MissWay::kHost ? MissCosts{kNever, 1} : MissCosts{1, kNever});
    }
  }
  return costs;
}

float ExpertCache::time_fetch(int layer) {
  // A run of experts in one copy, as the fetch kernel has no gap between them either. The slots are still empty.
  const ExpertPool& experts = store_.experts(layer);
  const int count = std::min(experts.slots, static_cast<int>(book_.ring(layer).size()));
  const Upload copy{{experts.base, count * experts.layout.weight_bytes()}, book_.pool(layer).base, true};
  return time_upload(backend_, *uploads_, kAdmissionLane, copy) / static_cast<float>(count);
}

void ExpertCache::start(std::span<const MissCosts> costs) {
  for (int layer = 0; layer < layers_.count; ++layer) {
    MissPath& path = paths_.emplace_back(MissPath{.store = store_.mapped(layer),
                                                  .costs = costs[policy_.shape().pool_of_layer[layer]],
                                                  .work = cache_memory(memory_).work,
                                                  .timeout_seconds = timeout_.count()});
    book_.connect(layer, path);
    worker_.connect(layer, path);
  }
  if (!cold_) admit(policy_.warm_start());
  land_uploads();
  book_.publish(backend_, step_);
  counts_ = {};
}

void ExpertCache::begin_step(int rows) {
  if (rows_ > 0) {
    rows_ <= kMaxMissRows ? learn_from_mail() : learn_from_counters();
    land_uploads();
    admit(policy_.decide(upload_allowance()));
  }
  rows_ = rows;
  book_.publish(backend_, ++step_);
  if (rows <= kMaxMissRows && host_may_help(rows)) worker_.follow(step_, rows);
  for (int layer = 0; streams_ahead(shape_, rows) && layer < layers_.count; ++layer) {
    stream_.send_for(layer, absent_experts(layer, false));
  }
}

void ExpertCache::mix(int moe_layer, Moe op) {
  const int layer = moe_layer - layers_.first;
  if (op.x.rows <= kMaxMissRows) op.misses = &paths_[layer];
  backend_.fused_moe(op);
  if (op.misses != nullptr) return;
  if (!streams_ahead(shape_, op.x.rows)) stream_.send_for(layer, absent_experts(layer, true));
  stream_.add(layer, op);
}

bool ExpertCache::host_may_help(int rows) const {
  const size_t most_absent = std::min(rows * shape_.top_k, shape_.experts);
  return std::ranges::any_of(paths_, [&](const MissPath& path) {
    return path.store == nullptr || path.costs.host != kNever || path.transit.size() < most_absent;
  });
}

std::vector<int32_t> ExpertCache::absent_experts(int layer, bool only_used) {
  const std::vector<uint64_t> uses =
      only_used ? backend_.download(block(layer).counters.uses) : std::vector<uint64_t>();
  const auto before = std::span(counted_).subspan(static_cast<size_t>(layer) * shape_.experts);
  std::vector<int32_t> experts;
  for (int32_t expert = 0; expert < shape_.experts; ++expert) {
    if (!book_.resident({layer, expert}) && (!only_used || uses[expert] != before[expert])) experts.push_back(expert);
  }
  return experts;
}

void ExpertCache::learn_from_mail() {
  worker_.finish(timeout_);
  std::vector<ExpertUse> uses;
  uses.reserve(static_cast<size_t>(layers_.count) * rows_ * shape_.top_k);
  std::vector<size_t> starts{0};
  for (int layer = 0; layer < layers_.count; ++layer) {
    for (const Route& route : worker_.routes(layer, rows_)) {
      const std::span<ExpertUse> known = std::span(uses).subspan(starts.back());
      if (const auto use = std::ranges::find(known, route.expert, &ExpertUse::expert); use != known.end()) {
        ++use->rows;
        continue;
      }
      uses.push_back({route.expert, 1});
      const ExpertId id{layer, route.expert};
      if (route.slot != kAbsentExpert && !book_.resident(id)) book_.note_fetch(id, route.slot);
    }
    starts.push_back(uses.size());
  }
  // Only now is it known which fetches a later layer overwrote.
  for (int layer = 0; layer < layers_.count; ++layer) {
    observe(layer, std::span(uses).subspan(starts[layer], starts[layer + 1] - starts[layer]));
  }
}

void ExpertCache::learn_from_counters() {
  for (int layer = 0; layer < layers_.count; ++layer) {
    const std::vector<uint64_t> now = backend_.download(block(layer).counters.uses);
    const auto before = std::span(counted_).subspan(static_cast<size_t>(layer) * shape_.experts);
    std::vector<ExpertUse> uses;
    for (int32_t expert = 0; expert < shape_.experts; ++expert) {
      if (now[expert] != before[expert]) uses.push_back({expert, static_cast<int32_t>(now[expert] - before[expert])});
    }
    observe(layer, uses);
  }
}

void ExpertCache::observe(int layer, std::span<ExpertUse> uses) {
  for (ExpertUse& use : uses) {
    const ExpertId id{layer, use.expert};
    use.at_hand = book_.at_hand(id);
    (book_.resident(id) ? counts_.hits : counts_.misses) += use.rows;
    counted_[static_cast<size_t>(layer) * shape_.experts + use.expert] += use.rows;
  }
  policy_.observe(layer, uses, rows_);
}

// Uploads share PCIe with the next step's misses, so a decode step gets few. A prefill chunk gets more, since it says
// much about the experts that the output will use.
int ExpertCache::upload_allowance() const {
  const size_t bytes = 16 * kMiB + std::min(rows_, 2048) * (256 * kKiB);
  return static_cast<int>(std::max<size_t>(bytes / book_.pool(0).layout.weight_bytes(), 1));
}

// Every expert becomes resident through here, in any format. No step is running, so an evicted expert is not in use,
// and the next step's table will not have it.
void ExpertCache::admit(std::span<const Admission> admissions) {
  for (const auto& [id, victim] : admissions) {
    if (victim) {
      book_.evict(*victim);
      std::erase_if(arriving_, [&](const Arrival& arrival) { return arrival.id == victim; });
    }
    const SlotBook::Home home = book_.house(id);
    home.filled ? make_resident({id, home.slot}) : arriving_.push_back({id, home.slot});
  }
  counts_.uploads += admissions.size();
  if (arriving_.empty()) return;
  std::vector<Upload> copies(arriving_.size());
  std::ranges::transform(arriving_, copies.begin(), [this](const Arrival& arrival) {
    return store_.upload(arrival.id, book_.pool(arrival.id.layer), arrival.slot);
  });
  uploads_->release(kAdmissionLane);
  uploads_->start(kAdmissionLane, copies);
}

void ExpertCache::make_resident(Arrival arrival) {
  backend_.admit_experts(book_.pool(arrival.id.layer), {arrival.slot, 1});
  book_.show(arrival.id, arrival.slot);
}

// Uploads count as done exactly one step after they began, however fast PCIe is, so that the ranks of a tensor group
// hit and miss alike.
void ExpertCache::land_uploads() {
  if (arriving_.empty()) return;
  uploads_->await(kAdmissionLane);
  for (const Arrival& arrival : arriving_) make_resident(arrival);
  arriving_.clear();
}

void pin_expert_stores(World& world, const Plan& plan, ExpertCache* cache, int threads, const Progress& progress) {
  if (plan.store_on_disk) return;
  world.all_gather({});
  if (cache != nullptr) cache->pin_store(pinned_share(plan, plan.ranks[world.rank()]), threads, progress);
}

void start_caches(World& world, const Plan& plan, ExpertCache* cache) {
  // Ranks that share a PCIe link or a host's memory measure at the same time, as they will work.
  world.all_gather({});
  std::vector<MissCosts> costs = cache != nullptr ? cache->measure_costs() : std::vector<MissCosts>();
  const std::vector<Message> all = world.all_gather(to_message(std::span(costs)));
  if (cache == nullptr) return;
  for (const Message& message : std::span(all).subspan(size_t{1} * world.rank() / plan.tp * plan.tp, plan.tp)) {
    std::vector<MissCosts> other(costs.size());
    std::memcpy(other.data(), message.data(), std::min(message.size(), other.size() * sizeof(MissCosts)));
    for (size_t pool = 0; pool < costs.size(); ++pool) {
      costs[pool].pcie = std::max(costs[pool].pcie, other[pool].pcie);
      costs[pool].host = std::max(costs[pool].host, other[pool].host);
      costs[pool].device = std::max(costs[pool].device, other[pool].device);
    }
  }
  cache->start(costs);
}

}  // namespace volley
