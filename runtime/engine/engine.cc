#include "runtime/engine/engine.h"

#include <algorithm>

#include "parallel/activity.h"
#include "runtime/engine/stage.h"
#include "runtime/engine/wire.h"

namespace volley {
namespace {

enum class Command : uint8_t {
  kStep,
  kPlace,
  kTakeDistributions,
  kReport,
  kSelfTest,
  kMeasureFloor,
  kStartTrace,
  kTakeTrace,
  kStop
};

// Rank 0's own value, then the one that each other rank sends.
template <class T>
std::vector<T> gather(World& world, T own) {
  std::vector<T> values{std::move(own)};
  for (int rank = 1; rank < world.size(); ++rank) {
    values.push_back(wire::Reader(world.receive(rank, Channel::kReport)).read<T>());
  }
  return values;
}

}  // namespace

Engine::Engine(World& world, Plan plan, std::unique_ptr<Backend> backend, const WeightSource& weights, int threads,
               const Progress& progress, const CacheOptions& cache_options, AllReduce all_reduce)
    : world_(world),
      plan_(std::move(plan)),
      weights_(weights),
      stage_(std::make_unique<Stage>(world, plan_, std::move(backend), weights, threads, progress, cache_options,
                                     all_reduce)) {
  // This also holds the first step back until every rank is ready.
  const std::vector<Message> shapes = world_.all_gather(wire::encode(stage_->cache_shape()));
  for (size_t rank = 0; rank < shapes.size(); rank += plan_.tp) {
    cache_shapes_.push_back(wire::Reader(shapes[rank]).read<CacheShape>());
  }
}

Engine::~Engine() = default;

void Engine::follow() {
  for (;;) {
    wire::Reader message(world_.receive_when_idle(0, Channel::kCommand));
    switch (message.read<Command>()) {
      case Command::kStep: {
        const Busy busy;
        const Step step = message.read<Step>();
        enqueue(step);
        if (world_.rank() == sampling_rank()) {
          world_.send(0, Channel::kSamples, wire::encode(stage_->result(step.requests.size())));
        }
        break;
      }
      case Command::kPlace:
        stage_->place(message.read<Placement>());
        break;
      case Command::kTakeDistributions:
        world_.send(0, Channel::kReport, wire::encode(stage_->take_distributions()));
        break;
      case Command::kSelfTest:
        world_.send(0, Channel::kReport, wire::encode(stage_->self_test()));
        break;
      case Command::kReport:
        world_.send(0, Channel::kReport, wire::encode(stage_->report()));
        break;
      case Command::kMeasureFloor:
        world_.send(0, Channel::kReport, wire::encode(stage_->decode_floor(message.read<int>())));
        break;
      case Command::kStartTrace:
        stage_->start_trace();
        break;
      case Command::kTakeTrace:
        world_.send(0, Channel::kReport, wire::encode(stage_->take_trace()));
        break;
      case Command::kStop:
        return stage_->wait();
    }
  }
}

void Engine::broadcast(const Message& command) {
  for (int rank = 1; rank < world_.size(); ++rank) world_.send(rank, Channel::kCommand, command);
}

// They travel in order with the steps, so the ranks of a tensor group apply one between the same two steps.
void Engine::send_placements() {
  for (const Placement& placement : coordinator_.take_placements()) {
    broadcast(wire::encode(Command::kPlace, placement));
    stage_->place(placement);
  }
}

void Engine::enqueue(const Step& step) {
  if (++steps_ % kStepsPerReport == 0 && coordinator_.send_report) {
    coordinator_.send_report(stage_->cache_report(world_.rank(), steps_));
  }
  stage_->enqueue(step);
}

void Engine::submit(const Step& step) {
  const Busy busy;
  check_step(step, plan_.ranks.front().shard, model().vocabulary);
  // The device holds the samples of one step only.
  if (sampling_rank() == 0 && finished_.size() < uncollected_.size()) {
    finished_.push_back(stage_->result(uncollected_.back()));
  }
  if (coordinator_.take_placements) send_placements();
  if (world_.size() > 1) broadcast(wire::encode(Command::kStep, step));
  enqueue(step);
  uncollected_.push_back(step.requests.size());
}

StepResult Engine::collect() {
  const Busy busy;
  note_operation("taking the samples");
  if (uncollected_.empty()) throw Failure("no step is waiting to be collected");
  const size_t count = uncollected_.front();
  uncollected_.pop_front();
  if (sampling_rank() != 0) {
    return wire::Reader(world_.receive(sampling_rank(), Channel::kSamples)).read<StepResult>();
  }
  if (finished_.empty()) return stage_->result(count);
  StepResult result = std::move(finished_.front());
  finished_.pop_front();
  return result;
}

std::vector<Sample> Engine::run(const Step& step) {
  if (!uncollected_.empty()) throw Failure("{} earlier steps have not been collected", uncollected_.size());
  submit(step);
  return collect().samples;
}

std::vector<Distribution> Engine::take_distributions() {
  broadcast(wire::encode(Command::kTakeDistributions));
  return std::move(gather(world_, stage_->take_distributions())[sampling_rank()]);
}

std::vector<SelfTestResult> Engine::self_test() {
  broadcast(wire::encode(Command::kSelfTest));
  return gather(world_, stage_->self_test());
}

std::vector<RankReport> Engine::reports() {
  const Busy busy;
  note_operation("gathering reports");
  broadcast(wire::encode(Command::kReport));
  return gather(world_, stage_->report());
}

std::vector<uint64_t> Engine::expert_uses() {
  const std::vector<RankReport> all = reports();
  std::vector<uint64_t> uses;
  for (size_t rank = 0; rank < all.size(); rank += plan_.tp) {
    std::ranges::copy(all[rank].expert_uses, std::back_inserter(uses));
  }
  return uses;
}

Seconds Engine::decode_floor(int context) {
  broadcast(wire::encode(Command::kMeasureFloor, context));
  const std::vector<Seconds> floors = gather(world_, stage_->decode_floor(context));
  // Stages take turns, and within one the slowest rank counts.
  Seconds total{};
  for (int stage = 0; stage < plan_.pp; ++stage) {
    total += std::ranges::max(std::span(floors).subspan(static_cast<size_t>(stage) * plan_.tp, plan_.tp));
  }
  return total;
}

std::vector<ClassProfile> Engine::profile() { return stage_->profile(); }

void Engine::start_trace() {
  broadcast(wire::encode(Command::kStartTrace));
  stage_->start_trace();
}

std::vector<std::vector<StepSpan>> Engine::take_trace() {
  broadcast(wire::encode(Command::kTakeTrace));
  std::vector<std::vector<StepSpan>> ranks = gather(world_, stage_->take_trace());
  std::vector<std::vector<StepSpan>> stages;
  for (size_t rank = 0; rank < ranks.size(); rank += plan_.tp) stages.push_back(std::move(ranks[rank]));
  return stages;
}

void Engine::stop() {
  while (!uncollected_.empty()) collect();
  broadcast(wire::encode(Command::kStop));
  stage_->wait();
}

Sequence Engine::new_sequence(int slot) const {
  const int pages = ceil_div(plan_.limits().context, kPageTokens);
  Sequence sequence{.slot = slot};
  for (int page = 0; page < pages; ++page) sequence.pages.push_back(slot * pages + page);
  return sequence;
}

}  // namespace volley
