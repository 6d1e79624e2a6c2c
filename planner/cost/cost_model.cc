#include "planner/cost/cost_model.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "planner/cost/hit_rate.h"
#include "planner/cost/traffic.h"
#include "planner/defaults.h"
#include "planner/hardware/host_rates.h"
#include "planner/plan.h"

namespace volley {
namespace {

// The bytes a second that page faults read from an SSD on PCIe 3.
constexpr double kDiskBandwidth = 1.5e9;

// Of the transfers of a step in halves. The rest compete with the arithmetic, or have none beside them. Not measured.
constexpr double kHiddenShare = 0.8;
// How many times the hidden transfers must outweigh what a second half adds.
constexpr double kLeastGainOfHalves = 1.5;

struct LayersCost {
  size_t bytes = 0;  // without slots and temporaries
  StageTemporaries temporaries;
  ByCost work;
  std::optional<ExpertLayout> experts;  // of the first MoE layer
};

LayersCost measure(const ModelSpec& model, StageShard shard, Range layers) {
  shard.layers = layers;
  Arena arena;
  const StageMemory memory = lay_out_stage(model, shard, arena);
  const Ledger ledger = arena.carved();
  LayersCost cost{.temporaries = stage_temporaries(memory, shard), .work = count_work(memory, shard.limits)};
  cost.bytes = ledger.total() - ledger[LedgerItem::kExpertSlots] - cost.temporaries.mixer - cost.temporaries.workspace;
  if (model.moe_layers(layers).count > 0) cost.experts = memory.experts.front().pool.layout;
  return cost;
}

}  // namespace

StageShard whole_shard(const ModelSpec& model, const Settings& settings, int tp) {
  const int context = settings.context.value_or(std::min(model.max_context, kDefaultContext));
  const int guesses = std::max(settings.drafts.value_or(0), settings.lookup.value_or(0));
  const int chunk = settings.chunk.value_or(std::clamp(context, guesses + 1, kDefaultChunk));
  const int rows = std::max(chunk, settings.sequences);
  return {.layers = {0, static_cast<int>(model.layers.size())},
          .tp = tp,
          .limits = {rows, settings.sequences, context},
          .state_slots = settings.sequences + settings.saved_states,
          .kv_pages = settings.sequences * ceil_div(context, kPageTokens),
          .weights = settings.weights,
          .drafts = model.draft ? settings.drafts.value_or(std::min(kDefaultDrafts, rows - 1)) : 0,
          .lookup = settings.lookup.value_or(0),
          .image_tokens = model.tower && settings.vision != Vision::kOff ? settings.image_tokens : 0};
}

template <class T>
void CostModel::add_to_kind(std::vector<Kind<T>>& kinds, int layer, const T& value) {
  if (std::ranges::count(kinds, value, &Kind<T>::value) == 0) kinds.push_back({value, LayerSums(layer)});
  for (Kind<T>& kind : kinds) kind.layers.push_back(kind.value == value ? 1 : 0);
}

CostModel::CostModel(const ModelSpec& model, const Settings& settings, int tp)
    : model_(model), settings_(settings), whole_(whole_shard(model, settings, tp)) {
  common_bytes_ = measure(model, whole_, {}).bytes;
  for (int layer = 0; layer < layer_count(); ++layer) {
    const LayersCost cost = measure(model, whole_, {layer, 1});
    work_.push_back(cost.work);
    bytes_.push_back(cost.bytes - common_bytes_);
    add_to_kind(temporaries_, layer, cost.temporaries);
    is_moe_.push_back(cost.experts ? 1 : 0);
    if (!cost.experts) continue;
    slot_bytes_.push_back(cost.experts->slot_bytes());
    weight_bytes_.push_back(cost.experts->weight_bytes());
    add_to_kind(pools_, moe_layers({layer, 1}).first, {cost.experts->format, cost.experts->slot_bytes()});
  }
  const LayersCost all = measure(model, whole_, whole_.layers);
  whole_bytes_ = all.bytes + all.temporaries.mixer + all.temporaries.workspace;
}

size_t CostModel::expert_bytes() const {
  return weight_bytes_.sum(moe_layers(whole_.layers)) * model_.moe.experts * whole_.tp;
}

StepTimes CostModel::hop(const RankDevice& from, const RankDevice& to) const {
  const StepLimits& limits = whole_.limits;
  StepTimes times;
  times.decode[Part::kHops] = hop_seconds(model_, whole_.tp, from, to, 1);
  times.prefill[Part::kHops] =
      hop_seconds(model_, whole_.tp, from, to, chunk_rows(limits)) * limits.context / chunk_rows(limits);
  return times;
}

size_t CostModel::bytes_without_slots(Range layers) const {
  if (layers == whole_.layers) return whole_bytes_;
  StageTemporaries shared;
  for (const auto& [needed, members] : temporaries_) {
    if (members.sum(layers) == 0) continue;
    shared = {std::max(shared.mixer, needed.mixer), std::max(shared.workspace, needed.workspace)};
  }
  return common_bytes_ + bytes_.sum(layers) + shared.mixer + shared.workspace;
}

Range CostModel::moe_layers(Range layers) const {
  return {static_cast<int>(is_moe_.sum({0, layers.first})), static_cast<int>(is_moe_.sum(layers))};
}

size_t CostModel::slot_bytes(Range moe_layers, int slots, bool cached) const {
  if (moe_layers.count == 0) return 0;
  // The slots are divided as share_of_slots does.
  const size_t each = slots / moe_layers.count;
  const Range with_one_more{moe_layers.first, slots % moe_layers.count};
  std::vector<PoolPlan> pools;
  for (const auto& [pool, members] : pools_) {
    if (members.sum(moe_layers) == 0) continue;
    pools.push_back({pool.slot_bytes, static_cast<int>(each * members.sum(moe_layers) + members.sum(with_one_more))});
  }
  Carver counter;
  if (cached) {
    std::vector<size_t> sizes(pools.size());
    std::ranges::transform(pools, sizes.begin(), &PoolPlan::slot_bytes);
    const CacheMemory cache = carve_cache_memory(model_.moe, whole_.limits.rows, sizes, counter);
    for (size_t pool = 0; pool < pools.size(); ++pool) pools[pool].transit_slots = cache.transits[pool].slots;
  }
  for (const PoolPlan& pool : pools) counter.take<std::byte>((pool.slots + pool.transit_slots) * pool.slot_bytes);
  return counter.used();
}

int CostModel::slots_within(Range moe_layers, size_t bytes) const {
  const size_t one_each = slot_bytes_.sum(moe_layers);
  // An upper bound that ignores the pools' alignment, from which the loop below counts down.
  const size_t spare = bytes - slot_bytes(moe_layers, 0, true) + pools_.size() * Carver::kAlignment;
  int slots = static_cast<int>(std::min<size_t>(spare / one_each, model_.moe.experts)) * moe_layers.count;
  slots += slot_bytes_.count_within(moe_layers, spare % one_each);
  while (slot_bytes(moe_layers, slots, true) > bytes) --slots;
  return slots;
}

double StageCost::fullness() const {
  return static_cast<double>(need_bytes) / static_cast<double>(std::max<size_t>(capacity_bytes, 1));
}

GroupCosts::GroupCosts(const CostModel& cost_model, std::span<const RankDevice> devices)
    : cost_model_(cost_model),
      on_gpus_(devices.front().spec.gpu()),
      capacity_alone_(devices.front().capacity(devices.size() == 1)),
      capacity_(devices.front().capacity(false)),
      pcie_bandwidth_(devices.front().pcie_bandwidth()),
      share_in_ram_(std::min(1.0, static_cast<double>(devices.front().host_spec.ram_bytes.value_or(SIZE_MAX)) /
                                      static_cast<double>(cost_model.expert_bytes() + 1))),
      launch_seconds_(devices.front().spec.seconds(Cost::kLaunch, 1)),
      before_(1),
      second_halves_(1) {
  for (const RankDevice& device : devices.subspan(1)) {
    capacity_ = capacity_alone_ = std::min(capacity_, device.capacity(false));
    pcie_bandwidth_ = std::min(pcie_bandwidth_, device.pcie_bandwidth());
  }
  const auto sharers = static_cast<double>(std::ranges::count(devices, devices.front().host, &RankDevice::host));
  for (const auto& [pool, members] : cost_model.pools_) {
    const ExpertRates rates = expert_rates(devices.front().host_spec, pool.format);
    host_rates_.push_back({rates.one_row / sharers, rates.rows / sharers});
  }
  const ModelSpec& model = cost_model.model_;
  const StepLimits& limits = cost_model.whole_.limits;
  const Link link = slowest_link(devices);
  const int tp = cost_model.whole_.tp;
  for (int layer = 0; layer < cost_model.layer_count(); ++layer) {
    // The ranks wait for each other in every layer.
    StepTimes times;
    for (const RankDevice& device : devices) {
      const StepTimes own = time_work(cost_model.work_[layer], device.spec);
      if (own.decode.total() > times.decode.total()) times.decode = own.decode;
      if (own.prefill.total() > times.prefill.total()) times.prefill = own.prefill;
    }
    const GroupTraffic of_prompt = layer_traffic(model, layer, tp, chunk_rows(limits), cost_model.whole_.drafts > 0);
    times.decode[Part::kCollectives] = decode_sum_seconds(model, layer, link, tp, 1);
    times.prefill[Part::kCollectives] =
        all_reduce_seconds(link, tp, of_prompt.sums * prefill_chunks(limits), of_prompt.bytes * limits.context);
    second_halves_.push_back(second_halves_.back() + chunk_overhead(cost_model.work_[layer], devices.front().spec));
    times.decode.add(before_.back().decode);
    times.prefill.add(before_.back().prefill);
    before_.push_back(times);
  }
  const double transfers_of_row = before_.back().prefill[Part::kCollectives] / limits.context;
  const double rows =
      kLeastGainOfHalves * second_halves_.back() / prefill_chunks(limits) / (kHiddenShare * transfers_of_row);
  if (on_gpus_ && tp > 1 && rows <= limits.rows) halved_rows_ = std::max(static_cast<int>(rows), 2 * kFewestSharedRows);
}

// A second half reads the weights again, and hides most of the transfers behind arithmetic.
void GroupCosts::overlap_halves(Range layers, Times& prefill) const {
  const double transfers = prefill[Part::kCollectives];
  const double again = second_halves_[layers.end()] - second_halves_[layers.first];
  prefill[Part::kCollectives] += again - kHiddenShare * std::min(transfers, prefill.total() - transfers + again);
}

StageCost GroupCosts::cost_of(Range layers) const {
  const Settings& settings = cost_model_.settings_;
  const MoeShape& moe = cost_model_.model_.moe;
  const Range moe_layers = cost_model_.moe_layers(layers);
  const int experts = moe_layers.count * moe.experts;
  const int most = std::min(experts, settings.expert_slots.value_or(experts));
  const bool must_cache = experts > 0 && (settings.cold || most < experts);
  const bool may_cache = must_cache || (experts > 0 && settings.expert_cache);
  const size_t fixed = cost_model_.bytes_without_slots(layers);
  const size_t all_resident = must_cache ? SIZE_MAX : fixed + cost_model_.slot_bytes(moe_layers, experts, false);

  StageCost cost{.need_bytes = all_resident,
                 .capacity_bytes = layers == cost_model_.whole_.layers ? capacity_alone_ : capacity_,
                 .slots = experts,
                 .times = before_[layers.end()]};
  cost.times.decode.add(before_[layers.first].decode, -1);
  cost.times.prefill.add(before_[layers.first].prefill, -1);
  const int fewest = std::min(most, moe.top_k);
  // A few experts may take less than a cache's transit slots.
  const size_t least =
      may_cache && !cost.fits() ? fixed + cost_model_.slot_bytes(moe_layers, fewest, true) : all_resident;
  const bool cached = least < all_resident;
  if (cached) {
    cost.need_bytes = least;
    cost.slots =
        cost.fits() ? std::min(most, cost_model_.slots_within(moe_layers, cost.capacity_bytes - fixed)) : fewest;
    add_misses(moe_layers, cost);
  }
  // A cache would stream its experts once for each half.
  if (!cached) cost.halved_rows = halved_rows_;
  if (chunk_rows(cost_model_.whole_.limits) >= cost.halved_rows) overlap_halves(layers, cost.times.prefill);
  if (!on_gpus_) cost.arena_in_ram = fixed + cost_model_.slot_bytes(moe_layers, cost.slots, cached);
  return cost;
}

void GroupCosts::add_misses(Range moe_layers, StageCost& cost) const {
  const MoeShape& moe = cost_model_.model_.moe;
  const StepLimits& limits = cost_model_.whole_.limits;
  const size_t one_each = cost_model_.weight_bytes_.sum(moe_layers);
  const double resident = static_cast<double>(cost.slots) / (moe_layers.count * moe.experts);
  const Settings& settings = cost_model_.settings_;
  const bool on_disk = settings.expert_store == StorePlace::kDisk;
  (on_disk ? cost.disk_bytes : cost.store_bytes) = one_each * moe.experts;
  cost.hit_rate = hit_rate(settings.hit_curve, moe.experts, moe_layers, resident);
  const double expert_bytes = static_cast<double>(one_each) / moe_layers.count;
  double on_host = 0;
  MissModel misses{moe_layers.count, resident, cost.hit_rate};
  for (size_t pool = 0; pool < host_rates_.size(); ++pool) {
    const size_t members = cost_model_.pools_[pool].layers.sum(moe_layers);
    if (members == 0) continue;
    const double bytes = expert_bytes * static_cast<double>(members) / moe_layers.count;
    on_host += bytes / host_rates_[pool].one_row;
    misses.host_in_batch += bytes / host_rates_[pool].rows;
  }
  misses.costs = {static_cast<float>(expert_bytes / pcie_bandwidth_), static_cast<float>(on_host),
                  on_gpus_ ? kDeviceExpertSeconds : 0};
  misses.launch_seconds = launch_seconds_;
  if (on_disk && cost.hit_rate < 1) {
    // The page cache keeps the experts that are used most.
    const double kept = std::max(resident, share_in_ram_);
    const double from_disk = 1 - hit_rate(settings.hit_curve, moe.experts, moe_layers, kept);
    misses.disk_seconds = from_disk / (1 - cost.hit_rate) * expert_bytes / kDiskBandwidth;
    misses.streamed_disk_seconds = (1 - kept) / (1 - resident) * expert_bytes / kDiskBandwidth;
  }
  const int chunks = prefill_chunks(limits);
  const StepRows chunk{1, chunk_rows(limits), /*prompts=*/true};
  cost.times.decode[Part::kMisses] = misses.seconds(moe, Routing::kUsual, {}, 0);
  cost.times.prefill[Part::kMisses] =
      chunks * misses.seconds(moe, Routing::kUsual, chunk, cost.times.prefill.total() / chunks);
  cost.misses = misses;
}

}  // namespace volley
