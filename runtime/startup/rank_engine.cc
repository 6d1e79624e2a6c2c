#include "runtime/startup/rank_engine.h"

#include <limits>

#include <utility>

#include "runtime/startup/agreement.h"
#include "runtime/startup/devices.h"
#include "runtime/startup/model_files.h"

namespace volley {
namespace {

// Every rank makes the same plan. Rank 0 goes first, so that a refusal is reported only once.
Plan plan_together(World& world, const ModelSpec& model, const PlanConfig& planning,
                   const std::vector<RankDevice>& devices) {
  if (world.rank() != 0) world.all_gather({});
  Plan plan = plan_for_job(model, planning, {devices, DeviceChoice::kAllInOrder});
  if (world.rank() == 0) world.all_gather({});
  check_same_plan(world, plan, model);
  return plan;
}

void force_overlap(bool overlap, Plan& plan) {
  if (overlap && (!plan.all_experts_resident() || plan.ranks.front().shard.cold))
    throw BadInput("--overlap on needs every expert resident, since each half would fetch the absent ones again");
  plan.halved_rows = overlap ? kFewestSharedRows : std::numeric_limits<int>::max();
}

}  // namespace

RankEngine::RankEngine(World& world, EngineConfig config)
    : world_(world),
      config_(std::move(config)),
      weights_(open_weights(config_.weights, config_.planning.settings.weights)) {}

Engine& RankEngine::start(const StartupHooks& hooks) {
  const ModelSpec& model = weights_->model();
  check_same_build(world_);
  check_same_checkpoint(world_, weights_->files());
  caches_ = std::make_unique<CacheControl>(world_, model, config_.planning.settings, config_.heat_file, hooks.notice);
  CacheOptions cache = config_.host.cache;
  cache.heat = caches_->share_earlier_heat();

  OwnDevice device = open_device(world_, config_.devices, config_.host);
  Plan plan = plan_together(world_, model, config_.planning, device.of_all_ranks);
  if (config_.overlap) force_overlap(*config_.overlap, plan);
  hooks.planned(plan);
  const ParkingOptions parking{config_.prefix_store, config_.prefix_store ? digest_of_own_program() : 0, hooks.notice};
  engine_ = std::make_unique<Engine>(world_, std::move(plan), std::move(device.backend), *weights_, device.threads,
                                     hooks.progress, cache, config_.all_reduce, parking);
  caches_->connect(*engine_, hooks.open_report_channel);
  return *engine_;
}

void RankEngine::finish() {
  caches_->finish(*engine_);
  engine_->stop();
}

}  // namespace volley
