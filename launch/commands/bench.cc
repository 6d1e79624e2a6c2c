#include "base/error.h"
#include "launch/cli/console.h"
#include "launch/cli/generate_options.h"
#include "launch/commands/command.h"
#include "launch/report/reports.h"
#include "runtime/diagnostics/benchmark.h"

namespace volley {
namespace {

class BenchCommand final : public Command {
 public:
  BenchCommand(const BenchConfig& config, const CommandModel& model)
      : json_(config.json), options_(config.options), sampling_(with_flags(kBenchSampling, options_.sampling)) {
    const std::optional<int> asked = model.settings.context;
    if (asked && *asked <= BenchmarkOptions::kDecodeTokens) {
      throw BadInput("bench decodes {} tokens after a prompt, which --context {} cannot hold",
                     BenchmarkOptions::kDecodeTokens, *asked);
    }
  }

  void drive(Engine& engine, const Output& output) override {
    const Plan& plan = engine.plan();
    const RankDevice& device = plan.ranks.front().device;
    // The driver counts a GPU's memory as a whole, so nothing is reported where ranks share one.
    const bool watched = device.spec.gpu() && (plan.ranks.size() == 1 || plan.ranks[1].device.index != device.index);
    const auto outside_arena = [&] {
      return static_cast<int64_t>(device.free_bytes - plan.ranks.front().ledger.total() - free_gpu_bytes(device.index));
    };
    std::optional<ReserveUse> reserve = watched ? std::optional(ReserveUse{outside_arena()}) : std::nullopt;
    const BenchmarkResult result = timed_runs(engine);
    if (reserve) reserve->at_end = outside_arena();
    output.write((json_ ? bench_json : bench_table)(result, reserve, plan, options_));
  }

 private:
  Routing routing_of(const Engine& engine) const {
    if (const std::optional<Locality> text = engine.steered())
      return text == Locality::kProse ? Routing::kProse : Routing::kCode;
    return options_.synthetic ? Routing::kEven : Routing::kUsual;
  }

  BenchmarkResult timed_runs(Engine& engine) const {
    const WaitDisplay wait("timing");
    return benchmark(engine, {.runs = options_.runs,
                              .sampling = sampling_,
                              .alternatives = options_.top_logprobs,
                              .sequences = options_.sequences,
                              .profile = options_.profile,
                              .routing = routing_of(engine)});
  }

  bool json_;
  BenchOptions options_;
  SamplingSettings sampling_;
};

}  // namespace

std::unique_ptr<Command> make_command(const BenchConfig& config, const CommandModel& model) {
  return std::make_unique<BenchCommand>(config, model);
}

}  // namespace volley
