#include "runtime/engine/benchmark.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/random.h"
#include "runtime/engine/generate.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;
constexpr int kDecodeTokens = BenchmarkOptions::kDecodeTokens;

// Prefills a prompt that is different in each run and decodes. `after_step` is told the decode steps so far, from 0.
void run_once(Engine& engine, const BenchmarkOptions& options, int prompt_tokens, int run,
              const std::function<void(int)>& after_step) {
  Sequence sequence = engine.new_sequence();
  for (int position = 0; position < prompt_tokens; ++position) {
    sequence.tokens.push_back(static_cast<int32_t>(random_bits(mix_bits(run), position) % engine.model().vocabulary));
  }
  int steps = 0;
  generate(engine, sequence, {.sampling = options.sampling, .max_tokens = kDecodeTokens + 1}, [&](int32_t) {
    after_step(steps++);
    return true;
  });
}

double distinct_experts_since(Engine& engine, const std::vector<uint64_t>& before) {
  const std::vector<uint64_t> now = engine.expert_uses();
  double used = 0;
  for (size_t index = 0; index < now.size(); ++index) used += now[index] != before[index] ? 1 : 0;
  return used / static_cast<double>(engine.model().layers.size());
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace

BenchmarkResult benchmark(Engine& engine, const BenchmarkOptions& options) {
  const int context = engine.plan().limits().context;
  BenchmarkResult result{.prompt_tokens = context - kDecodeTokens - 1};
  if (result.prompt_tokens < 1)
    throw BadInput("a benchmark needs a context of {} or more, not {}", kDecodeTokens + 2, context);
  if (options.runs < 1) throw BadInput("a benchmark needs at least one run, not {}", options.runs);

  // Reading the counters stalls the pipeline, so it happens in a run that is not timed and doubles as the warm-up.
  std::vector<uint64_t> uses;
  run_once(engine, options, result.prompt_tokens, 0, [&](int steps) {
    if (steps == 0) uses = engine.expert_uses();
    if (steps == 4) result.distinct_experts_4 = distinct_experts_since(engine, uses);
    if (steps == kDecodeTokens) result.distinct_experts_64 = distinct_experts_since(engine, uses);
  });

  std::vector<double> prefill;
  std::vector<double> decode;
  for (int run = 1; run <= options.runs; ++run) {
    std::vector<Clock::time_point> times{Clock::now()};
    run_once(engine, options, result.prompt_tokens, run, [&](int) { times.push_back(Clock::now()); });
    prefill.push_back(result.prompt_tokens / Seconds(times[1] - times[0]).count());
    decode.push_back(kDecodeTokens / Seconds(times.back() - times[1]).count());
  }
  result.prefill_tokens_per_second = median(prefill);
  result.decode_tokens_per_second = median(decode);

  const std::vector<RankReport> reports = engine.reports();
  for (size_t rank = 0; rank < reports.size(); rank += engine.plan().tp) {
    result.launches_per_token += reports[rank].decode_launches;
  }
  result.floor_tokens_per_second = 1 / engine.decode_floor(context).count();
  return result;
}

}  // namespace volley
