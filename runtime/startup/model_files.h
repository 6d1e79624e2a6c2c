#pragma once

#include <filesystem>
#include <memory>

#include "runtime/checkpoint/weight_source.h"
#include "runtime/engine/generate.h"
#include "runtime/startup/engine_config.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/tokenizer.h"

// Opens the parts of a model that is on this host, whether it is a safetensors folder or a GGUF file.
namespace volley {

// The config.json of a folder. Any other path is returned as it is.
std::filesystem::path config_in(const std::filesystem::path& path);
// The text of configs/models/NAME.json.
std::string_view built_in_config(std::string_view name = "qwen3.8-flash-next");
// From a config.json, its folder or a GGUF file. An empty path gives the built-in shape.
ModelSpec read_shape(const std::filesystem::path& path);

// It reads headers only. `settings` decide whether generated weights can be cut into the shard that is asked for.
std::unique_ptr<WeightSource> open_weights(const WeightsConfig& config, const WeightSettings& settings);

std::unique_ptr<Tokenizer> open_tokenizer(const std::filesystem::path& model);
std::unique_ptr<ChatTemplate> open_chat_template(const std::filesystem::path& model);

// The model's recommended sampling, from generation_config.json or a GGUF file's metadata. The stop tokens are that
// file's and those of `spec`.
GenerateOptions read_generation_config(const std::filesystem::path& model, const ModelSpec& spec);

}  // namespace volley
