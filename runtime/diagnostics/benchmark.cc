#include "runtime/diagnostics/benchmark.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "planner/cost/step_prices.h"
#include "runtime/engine/scheduler/batcher.h"
#include "runtime/engine/tower.h"
#include "runtime/image/patches.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;
constexpr int kDecodeTokens = BenchmarkOptions::kDecodeTokens;

// Passes steps on to an engine, and keeps copies of the latest and of the last of the largest.
class StepRecorder final : public StepRunner {
 public:
  explicit StepRecorder(Engine& engine) : engine_(engine) {}

  const Plan& plan() const override { return engine_.plan(); }
  const ModelSpec& model() const override { return engine_.model(); }
  void submit(const Step& step) override {
    if (step.rows.size() >= largest_.rows.size()) largest_ = step;
    engine_.submit(latest_ = step);
  }
  StepResult collect() override { return engine_.collect(); }

  const Step& latest() const { return latest_; }
  const Step& largest() const { return largest_; }

 private:
  Engine& engine_;
  Step latest_;
  Step largest_;
};

// One set of prompts on its way through the scheduler's loop.
class Run {
 public:
  Run(StepRunner& engine, const BenchmarkOptions& options, int prompt_tokens, int index)
      : batcher_(engine, {.prefix_cache = false}) {
    for (int sequence = 0; sequence < options.sequences; ++sequence) {
      const uint64_t key = static_cast<uint64_t>(index) * options.sequences + sequence;
      Request request{
          .sampling = options.sampling, .max_tokens = kDecodeTokens + 1, .alternatives = options.alternatives};
      request.sampling.seed += sequence;
      for (int position = 0; position < prompt_tokens; ++position) {
        request.prompt.push_back(
            static_cast<int32_t>(random_bits(mix_bits(key), position) % engine.model().vocabulary));
      }
      batcher_.check(request);
      batcher_.add(std::move(request), outputs_.emplace_back(std::make_shared<RequestOutput>()));
    }
  }

  void prefill() {
    batcher_.hold_decodes(true);
    for (bool busy = true; busy;) busy = batcher_.advance();
    batcher_.hold_decodes(false);
    first_has_new_tokens();
  }

  void decode_one_step() {
    batcher_.advance();
    batcher_.collect_all();
  }

  // Returns the seconds of each of the first sequence's rounds.
  std::vector<double> decode() {
    std::vector<double> rounds;
    for (auto then = Clock::now(); batcher_.advance();) {
      if (!first_has_new_tokens()) continue;
      const auto now = Clock::now();
      rounds.push_back(Seconds(now - std::exchange(then, now)).count());
    }
    for (const std::shared_ptr<RequestOutput>& output : outputs_) {
      const OutputUpdate update = output->wait(Seconds::zero());
      if (update.finish_reason == FinishReason::kFailed) throw Failure("{}", update.error);
    }
    return rounds;
  }

  DraftCounts drafts() const { return batcher_.stats().drafts; }

 private:
  bool first_has_new_tokens() { return !outputs_.front()->wait(Seconds::zero()).tokens.empty(); }

  Batcher batcher_;
  std::vector<std::shared_ptr<RequestOutput>> outputs_;
};

struct TypicalSteps {
  Step prefill;
  Step decode;
};

// Reading the counters stalls the pipeline, so this run is not timed. It doubles as the warm-up.
TypicalSteps count_experts(Engine& engine, const BenchmarkOptions& options, BenchmarkResult& result) {
  constexpr int kSteps = 4;
  using Uses = std::vector<uint64_t>;
  const auto distinct = [&](const Uses& before, const Uses& after) {
    double used = 0;
    for (size_t index = 0; index < after.size(); ++index) used += after[index] != before[index] ? 1 : 0;
    return used / std::max(engine.model().moe_layer_count(), 1);
  };
  StepRecorder recorder(engine);
  Run run(recorder, options, result.prompt_tokens, 0);
  run.prefill();
  TypicalSteps typical{.prefill = recorder.largest()};
  std::vector<Uses> uses{engine.expert_uses()};
  for (int step = 0; step < kSteps; ++step) {
    run.decode_one_step();
    uses.push_back(engine.expert_uses());
    result.distinct_experts_step += distinct(uses[step], uses.back()) / kSteps;
  }
  result.distinct_experts_4 = distinct(uses.front(), uses.back());
  typical.decode = recorder.latest();
  run.decode();
  result.distinct_experts_64 = distinct(uses.front(), engine.expert_uses());
  return typical;
}

std::pair<double, double> hits_and_routes(Engine& engine) {
  uint64_t hits = 0;
  uint64_t misses = 0;
  for (const RankReport& rank : engine.reports()) hits += rank.expert_hits, misses += rank.expert_misses;
  return {static_cast<double>(hits), static_cast<double>(hits + misses)};
}

void check_profile(const Plan& plan) {
  const RankPlan& first = plan.ranks.front();
  if (plan.ranks.size() > 1 || !first.device.spec.gpu()) {
    throw BadInput("--profile needs one rank on a GPU; --shard times the part of one of several");
  }
  if (!plan.all_experts_resident() || first.shard.cold) throw BadInput("--profile needs every expert resident");
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

Seconds time_image(Engine& engine, const TowerSpec& tower, int runs) {
  const StageShard& shard = engine.plan().ranks.front().shard;
  const PatchGrid grid = choose_grid({1920, 1080}, tower, shard.image_tokens);
  Step step{.tower = {grid, {0, count_pieces(tower, grid, piece_patches(tower, shard))}}};
  for (int byte = 0; byte < grid.patches() * tower.patch_bytes(); ++byte)
    step.tower.pixels.push_back(static_cast<uint8_t>(mix_bits(byte)));
  std::vector<double> seconds;
  for (int run = 0; run <= runs; ++run) {
    const auto start = Clock::now();
    engine.run(step);
    // A step waits for the one before, which gave no sample to wait for.
    engine.run({});
    if (run > 0) seconds.push_back(Seconds(Clock::now() - start).count());
  }
  return Seconds(median(seconds));
}

}  // namespace

double time_prefill(Engine& engine, const BenchmarkOptions& options, int prompt_tokens) {
  std::vector<double> seconds;
  for (int index = 0; index < options.runs; ++index) {
    Run run(engine, options, prompt_tokens, index);
    const auto start = Clock::now();
    run.prefill();
    seconds.push_back(Seconds(Clock::now() - start).count());
  }
  return median(seconds);
}

BenchmarkResult benchmark(Engine& engine, const BenchmarkOptions& options) {
  const int context = engine.plan().limits().context;
  BenchmarkResult result{.prompt_tokens = context - kDecodeTokens - 1};
  if (result.prompt_tokens < 1)
    throw BadInput("a benchmark needs a context of {} or more, not {}", kDecodeTokens + 2, context);
  if (options.runs < 1) throw BadInput("a benchmark needs at least one run, not {}", options.runs);
  if (const int most = engine.plan().limits().sequences; options.sequences < 1 || options.sequences > most) {
    throw BadInput("a benchmark of {} sequences was asked for, and the plan runs 1 to {}", options.sequences, most);
  }
  if (options.profile) check_profile(engine.plan());
  const auto [chunk, step] = count_experts(engine, options, result);
  DecodeLoad load{
      .context = context, .sequences = static_cast<int>(step.segments.size()), .experts = result.distinct_experts_step};
  for (const DraftRequest& request : step.drafts) load.drafts = std::max(load.drafts, request.count);

  std::vector<double> prefill;
  std::vector<double> decode;
  std::vector<double> rounds;
  const double sequences = options.sequences;
  double hits = 0;
  double routes = 0;
  for (int index = 1; index <= options.runs; ++index) {
    Run run(engine, options, result.prompt_tokens, index);
    const auto start = Clock::now();
    run.prefill();
    prefill.push_back(sequences * result.prompt_tokens / Seconds(Clock::now() - start).count());
    const auto [hits_before, routes_before] = hits_and_routes(engine);
    const auto prefilled = Clock::now();
    rounds.push_back(median(run.decode()));
    decode.push_back(sequences * kDecodeTokens / Seconds(Clock::now() - prefilled).count());
    const auto [hits_after, routes_after] = hits_and_routes(engine);
    hits += hits_after - hits_before;
    routes += routes_after - routes_before;
    result.drafts += run.drafts();
  }
  if (routes > 0) result.decode_hit_rate = hits / routes;
  result.round = Seconds(median(rounds));
  result.prefill_tokens_per_second = median(prefill);
  result.decode_tokens_per_second = median(decode);

  const std::vector<RankReport> reports = engine.reports();
  for (size_t rank = 0; rank < reports.size(); rank += engine.plan().tp) {
    result.launches_per_token += reports[rank].decode_launches;
  }
  const StepCosts costs = step_costs(engine.model(), engine.plan(), context - kDecodeTokens / 2, options.routing);
  result.predicted_round = Seconds(costs.seconds({load.sequences, static_cast<int>(step.rows.size()), load.drafts}));
  result.predicted_prefill =
      sequences * result.prompt_tokens /
      prefill_seconds(engine.model(), engine.plan(), options.sequences, result.prompt_tokens, options.routing);
  result.floor = engine.decode_floor(load);
  const double tokens_a_round =
      result.drafts.proposed > 0 ? result.decode_tokens_per_second * result.round.count() : sequences;
  result.floor_tokens_per_second = tokens_a_round / result.floor.count();
  if (const std::optional<TowerSpec>& tower = engine.model().tower; tower && engine.plan().image_tokens() > 0)
    result.image = time_image(engine, *tower, options.runs);
  if (options.profile) {
    result.profile = engine.profile(step, load);
    result.prefill_profile = engine.profile(chunk, load);
    for (ClassProfile& each : result.prefill_profile) each.bytes = 0;
  }
  return result;
}

}  // namespace volley
