// Stands in for engine.cc, so that the scheduler can be timed alone at the real model's sizes: a step takes no time.
#include "runtime/engine/engine.h"
#include "runtime/engine/stage.h"

namespace volley {

Engine::Engine(World& world, Plan plan, std::unique_ptr<Backend> /*backend*/, const WeightSource& weights,
               int /*threads*/, const Progress& /*progress*/, const CacheOptions& /*cache*/, AllReduce /*all_reduce*/)
    : world_(world), plan_(std::move(plan)), weights_(weights) {}

Engine::~Engine() = default;

void Engine::submit(const Step& step) {
  const Sample sample{.token = static_cast<int32_t>(++steps_ % model().vocabulary)};
  finished_.push_back({.samples = std::vector(step.requests.size(), sample)});
}

StepResult Engine::collect() {
  StepResult result = std::move(finished_.front());
  finished_.pop_front();
  return result;
}

}  // namespace volley
