#include "runtime/engine/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <string>

#include "parallel/activity.h"
#include "runtime/engine/messages/messages.h"
#include "runtime/engine/parking/parking.h"
#include "runtime/engine/stage.h"

namespace volley {
namespace {

// Rank 0's own value, then the one that each other rank sends.
template <class T>
std::vector<T> gather(World& world, T own) {
  std::vector<T> values{std::move(own)};
  for (int rank = 1; rank < world.size(); ++rank) {
    values.push_back(decode_reply<T>(world.receive(rank, Channel::kReport)));
  }
  return values;
}

// What a rank other than 0 does for `action`. Returns its reply, if rank 0 waits for one.
std::optional<Message> perform(RankAction action, Stage& stage) {
  switch (action) {
    case RankAction::kTakeDistributions:
      return encode_reply(stage.take_distributions());
    case RankAction::kSelfTest:
      return encode_reply(stage.self_test());
    case RankAction::kReport:
      return encode_reply(stage.report());
    case RankAction::kTakeTrace:
      return encode_reply(stage.take_trace());
    case RankAction::kStartTrace:
      stage.start_trace();
      break;
    case RankAction::kStop:
      stage.wait();
      break;
  }
  return std::nullopt;
}

}  // namespace

Engine::Engine(World& world, Plan plan, std::unique_ptr<Backend> backend, const WeightSource& weights, int threads,
               const Progress& progress, const CacheOptions& cache_options, AllReduce all_reduce,
               const ParkingOptions& parking)
    : world_(world),
      plan_(std::move(plan)),
      weights_(weights),
      stage_(std::make_unique<Stage>(world, plan_, std::move(backend), weights, threads, progress, cache_options,
                                     all_reduce, parking)) {
  start_parking(parking);
  // This also holds the first step back until every rank is ready.
  const std::vector<Message> shapes = world_.all_gather(encode_reply(stage_->cache_shape()));
  for (size_t rank = 0; rank < shapes.size(); rank += plan_.tp) {
    cache_shapes_.push_back(decode_reply<CacheShape>(shapes[rank]));
  }
}

Engine::~Engine() = default;

// The RAM is pinned last of all, since a job can do without it.
void Engine::start_parking(const ParkingOptions& options) {
  const bool asked_for = options.store || plan_.parking.asked_bytes.value_or(0) > 0;
  RankParking* own = stage_->parking();
  if (own == nullptr) {
    if (asked_for) throw BadInput("there is too little RAM to park a single prefix. Give a larger --prefix-ram");
    return;
  }
  const std::vector<Message> ranks = world_.all_gather(own->pin() ? to_message(own->identity()) : Message());
  std::string job;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    job += to_text(ranks[rank]) + '\n';
    if (!ranks[rank].empty()) continue;
    const std::string cause = fmt::format("the driver of rank {} refuses to pin {} for parked prefixes", rank,
                                          format_bytes(plan_.ranks[rank].parked.block_bytes * plan_.parking.blocks));
    if (asked_for) throw DoesNotFit("{}. Give a smaller --prefix-ram", cause);
    if (world_.rank() == 0) options.notice(cause + ", so none are parked. A smaller --prefix-ram may work");
    return;
  }
  if (world_.rank() != 0) return;
  const ParkingLink link{[this](const ParkingOrder& order) { send(order); }, [this] { return take_ended_jobs(); }};
  parking_ = std::make_unique<Parking>(plan_, sha256(job), own->store(), link);
}

// Orders share the steps' channel, so every rank carries one out between the same two steps.
std::vector<EndedJob> Engine::send(const ParkingOrder& order) {
  const Busy busy;
  if (world_.size() > 1) broadcast(encode_command(order));
  return stage_->perform(order);
}

// A later stage answers only after the steps that it has in flight. So the answers are received once a newer step has
// come back, or none is in flight.
std::vector<EndedJob> Engine::take_ended_jobs() {
  if (world_.size() == 1) return send({.kind = ParkingOrder::Kind::kReport});
  const Busy busy;
  std::vector<EndedJob> ended;
  if (!jobs_asked_at_) ended = send({.kind = ParkingOrder::Kind::kReport});
  jobs_asked_at_ = jobs_asked_at_.value_or(steps_);
  if (!uncollected_.empty() && steps_ - uncollected_.size() <= *jobs_asked_at_) return ended;
  jobs_asked_at_.reset();
  for (int rank = 1; rank < world_.size(); ++rank) {
    std::ranges::copy(decode_reply<std::vector<EndedJob>>(world_.receive(rank, Channel::kParking)),
                      std::back_inserter(ended));
  }
  return ended;
}

std::optional<Locality> Engine::steered() const { return stage_->steered(); }

void Engine::follow() {
  for (;;) {
    const RankCommand command = decode_command(world_.receive_when_idle(0, Channel::kCommand));
    if (const auto* step = std::get_if<Step>(&command)) {
      const Busy busy;
      enqueue(*step);
      if (world_.rank() == sampling_rank()) {
        world_.send(0, Channel::kSamples, encode_reply(stage_->result(step->requests.size())));
      }
    } else if (const auto* placement = std::get_if<Placement>(&command)) {
      stage_->place(*placement);
    } else if (const auto* order = std::get_if<ParkingOrder>(&command)) {
      const Busy busy;
      const std::vector<EndedJob> ended = stage_->perform(*order);
      if (order->kind == ParkingOrder::Kind::kReport) world_.send(0, Channel::kParking, encode_reply(ended));
    } else if (const auto* load = std::get_if<DecodeLoad>(&command)) {
      world_.send(0, Channel::kReport, encode_reply(stage_->decode_floor(*load)));
    } else {
      const auto action = std::get<RankAction>(command);
      if (auto reply = perform(action, *stage_)) world_.send(0, Channel::kReport, std::move(*reply));
      if (action == RankAction::kStop) return;
    }
  }
}

void Engine::broadcast(const Message& command) {
  for (int rank = 1; rank < world_.size(); ++rank) world_.send(rank, Channel::kCommand, command);
}

// Placements share the steps' channel, so all ranks of a tensor group apply one between the same two steps.
void Engine::send_placements() {
  for (const Placement& placement : coordinator_.take_placements()) {
    broadcast(encode_command(placement));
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
  // The device holds the samples of one step only, so take them before the next step overwrites them.
  if (sampling_rank() == 0 && finished_.size() < uncollected_.size()) {
    finished_.push_back(stage_->result(uncollected_.back()));
  }
  if (coordinator_.take_placements) send_placements();
  if (world_.size() > 1) broadcast(encode_command(step));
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
    return decode_reply<StepResult>(world_.receive(sampling_rank(), Channel::kSamples));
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
  broadcast(encode_command(RankAction::kTakeDistributions));
  return std::move(gather(world_, stage_->take_distributions())[sampling_rank()]);
}

std::vector<SelfTestResult> Engine::self_test() {
  broadcast(encode_command(RankAction::kSelfTest));
  return gather(world_, stage_->self_test());
}

std::vector<RankReport> Engine::reports() {
  const Busy busy;
  note_operation("gathering reports");
  broadcast(encode_command(RankAction::kReport));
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

Seconds Engine::decode_floor(const DecodeLoad& load) {
  broadcast(encode_command(load));
  const std::vector<Seconds> floors = gather(world_, stage_->decode_floor(load));
  // A token passes the stages one after another, and each takes as long as its slowest rank.
  Seconds total{};
  for (int stage = 0; stage < plan_.pp; ++stage) {
    total += std::ranges::max(std::span(floors).subspan(static_cast<size_t>(stage) * plan_.tp, plan_.tp));
  }
  return total;
}

std::vector<ClassProfile> Engine::profile(const Step& step, const DecodeLoad& load) {
  return stage_->profile(step, load);
}

void Engine::start_trace() {
  broadcast(encode_command(RankAction::kStartTrace));
  stage_->start_trace();
}

std::vector<std::vector<StepSpan>> Engine::take_trace() {
  broadcast(encode_command(RankAction::kTakeTrace));
  std::vector<std::vector<StepSpan>> ranks = gather(world_, stage_->take_trace());
  std::vector<std::vector<StepSpan>> stages;
  for (size_t rank = 0; rank < ranks.size(); rank += plan_.tp) stages.push_back(std::move(ranks[rank]));
  return stages;
}

void Engine::stop() {
  while (!uncollected_.empty()) collect();
  if (jobs_asked_at_) take_ended_jobs();
  broadcast(encode_command(RankAction::kStop));
  stage_->wait();
}

Sequence Engine::new_sequence(int slot) const {
  const int pages = ceil_div(plan_.limits().context, kPageTokens);
  Sequence sequence{.slot = slot};
  for (int page = 0; page < pages; ++page) sequence.pages.push_back(slot * pages + page);
  return sequence;
}

}  // namespace volley
