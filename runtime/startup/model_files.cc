#include "runtime/startup/model_files.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "model/config/config_section.h"
#include "model/family.h"
#include "model/memory/rank_shapes.h"
#include "planner/built_in_files.h"
#include "planner/plan.h"
#include "runtime/checkpoint/dense_format.h"
#include "runtime/checkpoint/gguf/model.h"
#include "runtime/checkpoint/gguf/paths.h"
#include "runtime/checkpoint/gguf/projector.h"
#include "runtime/checkpoint/local_checkpoint.h"
#include "runtime/checkpoint/mtp_file.h"
#include "runtime/text/tiktoken.h"
#include "runtime/text/tokenizer_names.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

ModelSpec generated_shape(const fs::path& path, const GeneratedWeights& changes, const WeightSettings& settings) {
  ModelSpec model = read_shape(path);
  if (changes.experts) set_expert_format(model, *changes.experts);
  if (changes.dense) set_dense_format(model, *changes.dense);
  if (!changes.shard) return model;
  check_settings(model, {.tp = changes.shard, .weights = settings});
  return shard_as_model(model, *changes.shard);
}

std::unique_ptr<WeightSource> open_with_head(const WeightsConfig& config) {
  const CompanionFile& head = config.mtp_head;
  // Without a path, the search finds out again why no file would do.
  if (head.path.empty()) return head.wanted ? open_checkpoint(config.path) : open_model_alone(config.path);
  std::unique_ptr<WeightSource> model = open_model_alone(config.path);
  MtpFile file = open_mtp_file(head.path, model->model());
  return with_mtp_file(std::move(model), std::move(file));
}

SamplingSettings read_sampling(const ConfigSection& config) {
  constexpr double kLarge = 1e6;
  const auto number = [&](std::string_view field, double low, double high, double fallback) {
    return static_cast<float>(config.number(field, low, high, fallback));
  };
  // Many files recommend values and leave do_sample out.
  const bool recommends =
      config.has("temperature") || config.has("top_k") || config.has("top_p") || config.has("min_p");
  return {.temperature = config.flag("do_sample", recommends) ? number("temperature", 0, kLarge, 1) : 0,
          // Some files write -1 for no limit.
          .top_k = std::max(static_cast<int32_t>(config.integer("top_k", -1, INT32_MAX, 0)), 0),
          .top_p = number("top_p", 0, 1, 1),
          .min_p = number("min_p", 0, 1, 0),
          .repetition_penalty = number("repetition_penalty", 0, kLarge, 1),
          .presence_penalty = number("presence_penalty", -kLarge, kLarge, 0),
          .frequency_penalty = number("frequency_penalty", -kLarge, kLarge, 0)};
}

}  // namespace

fs::path config_in(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? path / "config.json" : path;
}

std::string_view built_in_config(std::string_view name) {
  const auto* file = std::ranges::find(kBuiltInFiles, "models/" + std::string(name) + ".json", &BuiltInFile::name);
  if (file == kBuiltInFiles.end()) throw Failure("no shape called {} is built in", name);
  return file->text;
}

ModelSpec read_shape(const fs::path& path) {
  if (path.empty()) return parse_model_spec(built_in_config(), "the built-in shape");
  const fs::path config = config_in(path);
  return find_gguf(config) ? open_checkpoint(config)->model() : read_model_spec(config);
}

std::unique_ptr<WeightSource> open_weights(const WeightsConfig& config, const WeightSettings& settings) {
  std::unique_ptr<WeightSource> weights =
      config.generated ? generated_weights(generated_shape(config.path, *config.generated, settings), /*seed=*/0)
                       : open_with_head(config);
  if (const CompanionFile& projector = config.projector; !projector.path.empty() && !config.generated) {
    weights = with_projector(std::move(weights), projector.path);
  }
  if (config.yarn) weights->stretch_context(*config.yarn);
  return weights;
}

std::unique_ptr<Tokenizer> open_tokenizer(const fs::path& model) {
  if (const auto gguf = find_gguf(model)) return make_tokenizer(read_text_metadata(Gguf(*gguf).metadata()));
  const fs::path file = tokenizer_file_in(model);
  if (file.filename() == kTokenizerJson) return read_tokenizer(file);
  return read_tiktoken(file, family_named(read_model_spec(config_in(model)).family).pre_tokenizer);
}

std::unique_ptr<ChatTemplate> open_chat_template(const fs::path& model) {
  if (const auto gguf = find_gguf(model)) return make_chat_template(read_text_metadata(Gguf(*gguf).metadata()));
  return read_chat_template(model);
}

GenerateOptions read_generation_config(const fs::path& model, const ModelSpec& spec) {
  GenerateOptions options{.max_tokens = spec.max_context, .stop_tokens = spec.stop_tokens};
  if (const auto gguf = find_gguf(model)) {
    options.sampling = read_sampling_defaults(Gguf(*gguf).metadata());
  } else if (const fs::path file = model / "generation_config.json"; fs::exists(file)) {
    const ConfigSection config(file);
    options.sampling = read_sampling(config);
    if (config.has("eos_token_id")) {
      std::ranges::copy(config.integers("eos_token_id", 0, INT32_MAX), std::back_inserter(options.stop_tokens));
    }
  }
  return options;
}

}  // namespace volley
