#include "launch/commands/calibrate.h"

#include <fmt/format.h>

#include "base/error.h"
#include "launch/cli/output_files.h"
#include "launch/cli/resolve.h"
#include "launch/commands/command.h"
#include "launch/commands/trials.h"
#include "launch/report/plan_reports.h"
#include "planner/cost/fit.h"
#include "planner/cost/work.h"
#include "planner/hardware/catalogue.h"
#include "planner/hardware/host_rates.h"
#include "runtime/diagnostics/benchmark.h"
#include "runtime/diagnostics/step_timer.h"
#include "runtime/experts/miss_timing.h"
#include "runtime/startup/devices.h"
#include "runtime/startup/model_files.h"

namespace volley {
namespace {

constexpr int kRuns = 1;
constexpr int kPromptRuns = 3;

// A plan's engine, with generated weights.
class Rig {
 public:
  Rig(World& world, OwnDevice device, const ModelSpec& model, const Plan& plan)
      : model_(model),
        limits_(plan.limits()),
        memory_(lay_out_stage(model, plan.ranks.front().shard, counting_)),
        weights_(generated_weights(model, /*seed=*/0)),
        engine_(world, plan, std::move(device.backend), *weights_, device.threads, {}) {}

  void time_request(TimedSetting& timed) {
    const BenchmarkResult result = benchmark(engine_, {.runs = kRuns, .sampling = kBenchSampling});
    timed.token = {step_work(model_, memory_, limits_.context, {}), result.round.count()};
    timed.prefill = {prefill_work(memory_, result.prompt_tokens, limits_.rows),
                     result.prompt_tokens / result.prefill_tokens_per_second};
    time_prompts(timed);
    engine_.stop();
  }

  void time_crowds(TimedSetting& timed) {
    time_prompts(timed);
    StepTimer timer(engine_, kBenchSampling);
    for (const DecodeStep& step : steps_to_time(engine_.plan())) {
      timed.steps.push_back(
          {fmt::format("sequences {}, rows {}, drafts {}", step.sequences, step.rows, step.draft_passes),
           {step_work(model_, memory_, limits_.context - StepTimer::kRoom / 2, step), timer.time_decode(step)}});
    }
    engine_.stop();
  }

 private:
  void time_prompts(TimedSetting& timed) {
    for (const auto [count, tokens] : prompts_to_time(engine_.plan())) {
      const BenchmarkOptions options{.runs = kPromptRuns, .sampling = kBenchSampling, .sequences = count};
      timed.steps.push_back(
          {count == 1 ? fmt::format("a prompt of {}", tokens) : fmt::format("{} prompts of {}", count, tokens),
           {prompts_work(model_, memory_, engine_.plan(), {count, tokens}), time_prefill(engine_, options, tokens)}});
    }
  }

  const ModelSpec& model_;
  StepLimits limits_;
  Arena counting_;
  StageMemory memory_;
  std::unique_ptr<WeightSource> weights_;
  Engine engine_;
};

HostSpec time_host(World& world, const DeviceConfig& devices, const HostConfig& host) {
  notice("timing the host");
  const OwnDevice device = open_device(world, devices, host);
  return measure_host(*device.backend, device.threads, host.cache.instructions);
}

}  // namespace

void calibrate_host(const Options& options, const std::string& device_file) {
  if (started_by_mpi()) throw BadInput("--calibrate-host times one host; start it without mpirun or srun");
  const Output output;
  check_output_files(options, {});
  const HostSpec host =
      time_host(*make_lone_world(), resolve_devices(options, choose_device(options.device)), options.host);
  output.write(options.json ? host_rates_json(host) : host_rates_table(host));
  write_output_file(device_file, host_file_text(host), output);
}

void calibrate(const Options& options, const std::string& device_file) {
  if (started_by_mpi()) throw BadInput("--calibrate times one device; start it without mpirun or srun");
  const Output output;
  const DeviceKind kind = choose_device(options.device);
  const WeightsConfig weights = resolve_weights(options, options.settings);
  check_output_files(options, weights.path);
  const DeviceConfig devices = resolve_devices(options, kind);
  const ModelSpec shape = open_weights(weights, {})->model();
  const std::unique_ptr<World> world = make_lone_world();
  const RankDevice device = open_device(*world, devices, options.host).of_all_ranks.front();

  Calibration calibration{device.spec};
  std::vector<Measurement> measurements;
  for (const Trial& trial : calibration_trials()) {
    if (trial.family != nullptr && !device.spec.gpu()) continue;
    const std::optional<TrialPlans> run = plan_trial(shape, trial, device);
    if (!run) {
      notice(trial.family != nullptr
                 ? fmt::format("leaving out {}, which the device cannot take", trial.family)
                 : fmt::format("leaving out a setting with {} experts, which the shape or the device cannot take",
                               trial.experts));
      continue;
    }
    notice("timing " + run->name);
    TimedSetting& timed = calibration.settings.emplace_back(run->name);
    const auto rig = [&](const Plan& plan) {
      return Rig(*world, open_device(*world, devices, options.host), run->model, plan);
    };
    rig(run->plan).time_request(timed);
    if (run->crowded) rig(*run->crowded).time_crowds(timed);
    measurements.insert(measurements.end(), {timed.token, timed.prefill});
    for (const auto& step : timed.steps) measurements.push_back(step.second);
  }
  if (measurements.empty()) throw DoesNotFit("{} cannot hold one layer of this model", device.name);

  DeviceSpec& spec = calibration.device;
  spec.constants = fit_constants(spec, measurements);
  if (spec.gpu()) {
    // Another process on the card must not count as the driver's context.
    constexpr size_t kLargestContext = kGiB;
    spec.memory_bytes = survey_gpus().gpus.at(device.index).total_bytes;
    if (const size_t taken = spec.memory_bytes - device.free_bytes; taken < kLargestContext) spec.context_bytes = taken;
    calibration.host = time_host(*world, devices, options.host);
  }
  output.write(options.json ? calibration_json(calibration) : calibration_table(calibration));
  write_output_file(device_file, device_file_text(spec) + (calibration.host ? host_rates_text(*calibration.host) : ""),
                    output);
}

}  // namespace volley
