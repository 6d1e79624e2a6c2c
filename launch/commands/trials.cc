#include "launch/commands/trials.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "model/memory/rank_shapes.h"
#include "runtime/checkpoint/dense_format.h"
#include "runtime/diagnostics/step_timer.h"
#include "runtime/startup/model_files.h"

namespace volley {
namespace {

constexpr WeightSettings kNative;
constexpr WeightSettings kInt8{.trunk = Precision::kInt8};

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
    Trial{"nvfp4", kInt8, 20, 1, 1024, 1024, "bf16", 16},
    Trial{"iq3_s", kNative, 16, 1, 2048, 2048, "q8_0", 16},
    Trial{"", kInt8, 28, 1, 2048, 2048, "bf16", 32, "qwen2.5-7b"},
    Trial{"nvfp4", kInt8, 24, 1, 4096, 4096, "bf16", 32, "qwen3-next-80b-a3b"},
    Trial{"iq3_s", kNative, 24, 1, 1024, 1024, "q6_k", 16, "qwen3-30b-a3b"},
    Trial{"awq", kNative, 24, 1, 300, 64, "q8_0"},
    Trial{"q4_k", kNative, 24, 1, 300, 64, "q4_k"},
    Trial{"nvfp4", kNative, 24, 1, 300, 64, "q6_k"},
    Trial{"q2_0", kInt8, 24, 1, 300, 64},
    Trial{"nvfp4", kNative, 40, 1, 300, 64, "q4_k", 8, "qwen3.5-35b-a3b"},
    Trial{"awq", kNative, 24, 1, 300, 64, "q4_k", 8, "qwen3-next-80b-a3b"},
    Trial{"awq", kInt8, 48, 1, 300, 64, "bf16", 8, "qwen3-30b-a3b"},
    Trial{"", kNative, 32, 1, 300, 128, "q6_k", 8, "llama-3.1-8b"},
    Trial{"", kNative, 32, 1, 300, 128, "q4_k", 8, "qwen3.5-27b"},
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
constexpr std::array<Prompts, 7> kLonePrompts{{{1, 36}, {1, 64}, {1, 90}, {1, 120}, {1, 200}, {1, 320}, {1, 560}}};
constexpr std::array<Prompts, 4> kSharedPrompts{{{3, 40}, {16, 30}, {14, 70}, {6, 160}}};
constexpr std::array<DecodeStep, 15> kSteps{{{2, 2},
                                             {3, 3},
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
                                             {48, 96, 1},
                                             {64, 256, 3}}};

}  // namespace

std::span<const Trial> calibration_trials() { return kTrials; }

std::optional<TrialPlans> plan_trial(ModelSpec model, const Trial& trial, const RankDevice& device) {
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
    TrialPlans run{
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

std::vector<Prompts> prompts_to_time(const Plan& plan) {
  const StepLimits& limits = plan.limits();
  if (!plan.ranks.front().device.spec.gpu()) return {};
  const std::span<const Prompts> all = limits.sequences == 1 ? std::span<const Prompts>(kLonePrompts) : kSharedPrompts;
  std::vector<Prompts> fitting;
  std::ranges::copy_if(all, std::back_inserter(fitting), [&](Prompts prompts) {
    return prompts.count <= limits.sequences && prompts.count * prompts.tokens <= limits.rows &&
           prompts.tokens < limits.context - StepTimer::kRoom;
  });
  return fitting;
}

ByCost prompts_work(const ModelSpec& model, const StageMemory& memory, const Plan& plan, Prompts prompts) {
  ByCost work = prefill_work(memory, prompts.tokens, plan.limits().rows, prompts.count);
  const ByCost with = step_work(model, memory, prompts.tokens, {prompts.count, prompts.count, plan.drafts()});
  const ByCost without = step_work(model, memory, prompts.tokens, {prompts.count, prompts.count});
  for (const Cost cost : kAllCosts) work[cost] += with[cost] - without[cost];
  return work;
}

std::vector<DecodeStep> steps_to_time(const Plan& plan) {
  std::vector<DecodeStep> fitting;
  for (DecodeStep step : kSteps) {
    if (step.sequences > plan.limits().sequences || step.rows > plan.limits().rows) continue;
    if (plan.drafts() == 0) step.draft_passes = 0;
    fitting.push_back(step);
  }
  return fitting;
}

}  // namespace volley
