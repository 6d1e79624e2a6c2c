#include "launch/commands/calibrate.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "launch/cli/output_files.h"
#include "launch/cli/resolve.h"
#include "launch/commands/command.h"
#include "launch/report/plan_reports.h"
#include "model/memory/rank_shapes.h"
#include "planner/cost/fit.h"
#include "planner/cost/work.h"
#include "planner/hardware/catalogue.h"
#include "runtime/checkpoint/dense_format.h"
#include "runtime/diagnostics/benchmark.h"
#include "runtime/diagnostics/step_timer.h"
#include "runtime/startup/devices.h"
#include "runtime/startup/model_files.h"

namespace volley {
namespace {

constexpr int kRuns = 1;
constexpr WeightSettings kNative;
constexpr WeightSettings kInt8{.trunk = Precision::kInt8};

// The numbers are upper limits: a device or a shape may allow less.
struct Trial {
  const char* experts;
  WeightSettings weights;
  int layers;
  int shard;
  int context;
  int chunk;
  const char* dense = "bf16";
  int sequences = 1;             // with more, a GPU's steps of several rows are timed too
  const char* family = nullptr;  // a built-in shape, in place of the one that was asked for
};

// Each kind of work is large in some and small in others.
constexpr std::array kTrials{
    Trial{"awq", kInt8, 48, 1, 3072, 1024, "bf16", 64},
    Trial{"awq", kNative, 24, 1, 1024, 256, "bf16", 64},
    Trial{"awq", kInt8, 8, 1, 3072, 2048, "bf16", 64},
    Trial{"awq", kInt8, 8, 1, 65536, 2048, "bf16", 16},
    Trial{"awq", kNative, 48, 2, 3072, 1024},
    Trial{"awq", {.hyper_connections = Precision::kInt8}, 48, 4, 3072, 512},
    Trial{"awq", kInt8, 36, 4, 4096, 1024, "bf16", 64},
    Trial{"nvfp4", kNative, 36, 4, 6144, 4096},
    Trial{"bf16", {.trunk = Precision::kInt8, .hyper_connections = Precision::kNative}, 12, 1, 3072, 1024, "bf16", 32},
    Trial{"bf16", kInt8, 24, 4, 1024, 128},
    Trial{"q2_0", kNative, 24, 1, 3072, 512},
    Trial{"iq3_xxs", kNative, 16, 1, 1024, 1024, "q6_k", 32},
    Trial{"fp8", kInt8, 24, 1, 3072, 1024},
    Trial{"q4_k", kInt8, 24, 1, 1024, 512, "bf16", 64},
    Trial{"q4_0", kNative, 16, 1, 6144, 6144},
    Trial{"q2_0", kNative, 24, 1, 3072, 2048, "q8_0", 64},
    Trial{"awq", kNative, 24, 1, 3072, 1024, "q5_k", 32},
    Trial{"awq", kNative, 24, 4, 3072, 512, "q4_0"},
    Trial{"q2_0", kNative, 48, 1, 8192, 4096, "q4_k", 16},
    Trial{"", kNative, 32, 1, 2048, 2048, "q4_k", 64, "llama-3.1-8b"},
    Trial{"", kNative, 8, 1, 16384, 1024, "bf16", 16, "llama-3.1-8b"},
    Trial{"", kNative, 16, 1, 1024, 512, "q8_0", 64, "qwen2.5-7b"},
    Trial{"", kNative, 24, 1, 4096, 2048, "q6_k", 32, "qwen3.5-27b"},
    Trial{"", kInt8, 12, 1, 1024, 256, "bf16", 32, "qwen3.5-27b"},
    Trial{"q4_k", kNative, 24, 1, 4096, 1024, "q4_k", 64, "qwen3-30b-a3b"},
    Trial{"awq", kNative, 24, 1, 2048, 2048, "bf16", 64, "qwen3.5-35b-a3b"},
    Trial{"iq3_s", kNative, 20, 1, 1024, 512, "q4_k", 32, "qwen3.5-35b-a3b"},
    Trial{"q8_0", kNative, 16, 1, 8192, 4096, "q8_0", 16, "qwen3.5-35b-a3b"}};

constexpr int kDrafts = 3;
constexpr std::array kPrompts{40, 70, 120, 300};
constexpr std::array<DecodeStep, 13> kSteps{{{2, 2},
                                             {5, 5},
                                             {10, 10},
                                             {16, 16},
                                             {24, 24},
                                             {32, 32},
                                             {64, 64},
                                             {1, 2, 1},
                                             {1, 4, 3},
                                             {4, 12, 2},
                                             {8, 32, 3},
                                             {16, 48, 2},
                                             {64, 256, 3}}};

struct Run {
  ModelSpec model;
  Plan plan;
  std::string name;
  std::optional<Plan> crowded;  // for steps of several rows
};

// With as many of the trial's layers as the device holds.
std::optional<Run> prepare(ModelSpec model, const Trial& trial, const RankDevice& device) {
  if (trial.family != nullptr) model = parse_model_spec(built_in_config(trial.family), trial.family);
  if (model.moe.experts > 0) set_expert_format(model, trial.experts);
  set_dense_format(model, trial.dense);
  const std::vector<int> degrees = valid_tp_degrees(model, trial.weights);
  const auto above = std::ranges::upper_bound(degrees, trial.shard);
  if (above == degrees.begin()) return std::nullopt;
  const int shard = *std::prev(above);
  model = shard_as_model(model, shard);
  const int context = std::min(trial.context, model.max_context);
  const Settings settings{
      .context = context, .chunk = std::min(trial.chunk, context), .weights = trial.weights, .drafts = 0};
  for (size_t layers = std::min<size_t>(trial.layers, model.layers.size()); layers > 0; layers /= 2) {
    model.layers.resize(layers);
    const Plan plan = search_plan(model, settings, {&device, 1}, DeviceChoice::kAllInOrder);
    if (!plan.fits() || !plan.all_experts_resident()) continue;
    Run run{
        model, plan,
        fmt::format("{}{} layers, shard {}, {}dense {}, trunk {}, hc {}, context {}, chunk {}",
                    trial.family != nullptr ? fmt::format("{}, ", trial.family) : "", layers, shard,
                    model.moe.experts > 0 ? fmt::format("{}, ", trial.experts) : "", trial.dense,
                    name_of(trial.weights.trunk),
                    name_of(trial.weights.hyper_connections.value_or(trial.weights.trunk)), context, *settings.chunk)};
    Settings crowd = settings;
    crowd.drafts = model.draft ? kDrafts : 0;
    crowd.lookup = kDrafts;
    if (!device.spec.gpu() || context < 2 * StepTimer::kRoom) return run;
    for (crowd.sequences = trial.sequences; crowd.sequences > 1 && !run.crowded; crowd.sequences /= 2) {
      const Plan crowded = search_plan(model, crowd, {&device, 1}, DeviceChoice::kAllInOrder);
      if (crowded.fits() && crowded.all_experts_resident()) run.crowded = crowded;
    }
    return run;
  }
  return std::nullopt;
}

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
    StepTimer timer(engine_, kBenchSampling);
    for (const int rows : kPrompts) {
      if (rows > limits_.rows || !engine_.plan().ranks.front().device.spec.gpu()) break;
      timed.steps.push_back(
          {fmt::format("a prompt of {}", rows), {prefill_work(memory_, rows, rows), timer.time_prompt(rows)}});
    }
    engine_.stop();
  }

  void time_crowds(TimedSetting& timed) {
    StepTimer timer(engine_, kBenchSampling);
    for (DecodeStep step : kSteps) {
      if (step.sequences > limits_.sequences || step.rows > limits_.rows) continue;
      if (!model_.draft) step.draft_passes = 0;
      timed.steps.push_back(
          {fmt::format("sequences {}, rows {}, drafts {}", step.sequences, step.rows, step.draft_passes),
           {step_work(model_, memory_, limits_.context - StepTimer::kRoom / 2, step), timer.time_decode(step)}});
    }
    engine_.stop();
  }

 private:
  const ModelSpec& model_;
  StepLimits limits_;
  Arena counting_;
  StageMemory memory_;
  std::unique_ptr<WeightSource> weights_;
  Engine engine_;
};

}  // namespace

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
  for (const Trial& trial : kTrials) {
    if (trial.family != nullptr && !device.spec.gpu()) continue;
    const std::optional<Run> run = prepare(shape, trial, device);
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
  }
  output.write(options.json ? calibration_json(calibration) : calibration_table(calibration));
  write_output_file(device_file, device_file_text(spec), output);
}

}  // namespace volley
