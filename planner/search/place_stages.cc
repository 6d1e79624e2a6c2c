#include <algorithm>

#include "planner/cost/cost_model.h"
#include "planner/parking.h"
#include "planner/plan.h"
#include "planner/search/fixed_placement.h"

namespace volley {
namespace {

// A config does not say how the table is stored, so it counts at 16 bits.
size_t ple_table_bytes(const NgramSpec& ngram) {
  return ngram.stored_bytes.value_or(sizeof(Half) * ngram.vocabulary_base * ngram.embedding);
}

// The ranks of a stage that share a host share its pages of the table.
void add_to_hosts(const ModelSpec& model, Range layers, const StageCost& stage_cost, std::span<const RankDevice> group,
                  std::vector<HostPlan>& hosts) {
  const auto tables = std::ranges::count_if(std::span(model.layers).subspan(layers.first, layers.count),
                                            [](const LayerSpec& layer) { return layer.ngram_index >= 0; });
  for (const RankDevice& device : group) {
    const auto known = std::ranges::find(hosts, device.host, &HostPlan::name);
    HostPlan& host =
        known != hosts.end() ? *known : hosts.emplace_back(HostPlan{device.host, device.host_spec.ram_bytes});
    host.expert_store_bytes += stage_cost.store_bytes;
    host.disk_store_bytes += stage_cost.disk_bytes;
    host.arena_bytes += stage_cost.arena_in_ram;
    host.staging_bytes += kStagingReserve;
    if (&*std::ranges::find(group, device.host, &RankDevice::host) == &device) {
      host.ple_table_bytes += tables * ple_table_bytes(model.ngram);
    }
  }
}

RankPlan lay_out_rank(const ModelSpec& model, const RankDevice& device, const StageShard& shard, bool alone) {
  Arena arena;
  const StageMemory memory = lay_out_stage(model, shard, arena);
  RankPlan rank{.device = device,
                .shard = shard,
                .ledger = arena.carved(),
                .experts = model.moe_layers(shard.layers).count * model.moe.experts,
                .capacity_bytes = device.capacity(alone),
                .reserve_bytes = device.reserve(alone),
                .parked = parked_sizes(memory)};
  for (size_t index = 0; index < memory.pools.size(); ++index) {
    const ExpertPool& pool = memory.pools[index];
    const int transit = memory.cache ? memory.cache->transits[index].slots : 0;
    rank.pools.push_back({pool.layout.slot_bytes(), pool.slots - transit, transit});
    rank.expert_slots += pool.slots - transit;
  }
  return rank;
}

}  // namespace

FixedPlacement placement_of(const Plan& plan, const Settings& settings) {
  FixedPlacement fixed{settings};
  for (const RankPlan& rank : plan.ranks) {
    fixed.devices.push_back(rank.device);
    if (rank.shard.tp_rank == 0) fixed.stages.push_back({rank.shard.layers, rank.expert_slots});
  }
  fixed.settings.chunk = plan.limits().rows;
  fixed.settings.weights = plan.ranks.front().shard.weights;
  fixed.settings.vision = plan.image_tokens() > 0 ? Vision::kOn : Vision::kOff;
  if (plan.store_on_disk) fixed.settings.expert_store = StorePlace::kDisk;
  if (plan.drafts() == 0) fixed.settings.drafts = 0;
  return fixed;
}

Plan place_stages(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices,
                  std::span<const StagePlacement> stages) {
  Plan plan{.tp = static_cast<int>(devices.size() / stages.size()),
            .pp = static_cast<int>(stages.size()),
            .drafts_asked_for = settings.drafts.has_value(),
            .store_on_disk = settings.expert_store == StorePlace::kDisk};
  Settings of_stage = settings;
  const CostModel cost_model(model, of_stage, plan.tp);
  Prediction& predicted = plan.predicted;
  double slowest_prefill = 0;
  for (int stage = 0; stage < plan.pp; ++stage) {
    const auto [layers, slots] = stages[stage];
    const auto group = devices.subspan(static_cast<size_t>(stage) * plan.tp, plan.tp);
    of_stage.expert_slots = slots ? slots : settings.expert_slots;
    const StageCost stage_cost = GroupCosts(cost_model, group).cost_of(layers);
    StepTimes times =
        stage == 0 ? StepTimes{} : cost_model.hop(plan.ranks[plan.ranks.size() - plan.tp].device, group[0]);
    times.decode.add(stage_cost.times.decode);
    times.prefill.add(stage_cost.times.prefill);
    predicted.decode.add(times.decode);
    predicted.prefill.add(times.prefill);
    predicted.slowest_stage = std::max(predicted.slowest_stage, times.decode.total());
    slowest_prefill = std::max(slowest_prefill, times.prefill.total());

    // A row must have the same owner in every stage.
    plan.halved_rows = stage == 0 ? stage_cost.halved_rows : std::max(plan.halved_rows, stage_cost.halved_rows);

    StageShard shard = cost_model.whole();
    shard.layers = layers;
    shard.expert_slots = stage_cost.slots;
    shard.cold = settings.cold;
    for (shard.tp_rank = 0; shard.tp_rank < plan.tp; ++shard.tp_rank) {
      RankPlan& rank = plan.ranks.emplace_back(lay_out_rank(model, group[shard.tp_rank], shard, devices.size() == 1));
      rank.stage = stage;
      rank.hit_rate = stage_cost.hit_rate;
      rank.misses = stage_cost.misses;
      rank.decode_seconds = times.decode.total();
    }
    add_to_hosts(model, layers, stage_cost, group, plan.hosts);
  }
  // The first chunk passes every stage, and the others follow at the pace of the slowest.
  const int chunks = prefill_chunks(plan.limits());
  predicted.prefill_seconds = (predicted.prefill.total() + (chunks - 1) * slowest_prefill) / chunks;
  plan.decode_traffic = token_traffic(model, plan.tp, plan.pp, 1, /*drafts=*/false);
  plan.prefill_traffic = token_traffic(model, plan.tp, plan.pp, chunk_rows(plan.limits()), plan.drafts() > 0);
  plan_parking(settings, plan);
  return plan;
}

}  // namespace volley
