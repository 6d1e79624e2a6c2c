#include "launch/cli/generate_options.h"

#include <random>

#include "runtime/startup/model_files.h"

namespace volley {

SamplingSettings with_flags(const SamplingSettings& defaults, const SamplingFlags& flags) {
  const SamplingSettings settings{.temperature = flags.temperature.value_or(defaults.temperature),
                                  .top_k = flags.top_k.value_or(defaults.top_k),
                                  .top_p = flags.top_p.value_or(defaults.top_p),
                                  .min_p = flags.min_p.value_or(defaults.min_p),
                                  .repetition_penalty = flags.repetition_penalty.value_or(defaults.repetition_penalty),
                                  .presence_penalty = flags.presence_penalty.value_or(defaults.presence_penalty),
                                  .frequency_penalty = flags.frequency_penalty.value_or(defaults.frequency_penalty),
                                  .seed = flags.seed.value_or(defaults.seed)};
  check_sampling(settings);
  return settings;
}

GenerateOptions read_generate_options(const std::filesystem::path& path, const ModelSpec& model,
                                      const RunOptions& run) {
  GenerateOptions options = read_generation_config(path, model);
  if (run.max_tokens) options.max_tokens = *run.max_tokens;
  // A random seed has 32 bits, which every JSON reader keeps exactly.
  options.sampling.seed = std::random_device()();
  options.sampling = with_flags(options.sampling, run.sampling);
  return options;
}

}  // namespace volley
