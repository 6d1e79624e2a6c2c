#pragma once

#include <filesystem>

#include "launch/cli/options.h"
#include "model/model_spec.h"
#include "runtime/engine/generate.h"

namespace volley {

// BadInput names a setting that is out of range.
SamplingSettings with_flags(const SamplingSettings& defaults, const SamplingFlags& flags);

// The model's own generation config with the flags applied over it. An unset seed is drawn at random.
GenerateOptions read_generate_options(const std::filesystem::path& path, const ModelSpec& model, const RunOptions& run);

}  // namespace volley
