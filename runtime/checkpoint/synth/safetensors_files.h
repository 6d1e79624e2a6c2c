#pragma once

#include <vector>

#include "runtime/checkpoint/synth/recipe.h"

namespace volley::synth {

// A checkpoint's folder as transformers saves one, config.json last.
std::vector<File> safetensors_files(const Recipe& recipe, uint64_t shard_bytes);

}  // namespace volley::synth
