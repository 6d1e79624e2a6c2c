#pragma once

#include <string>
#include <vector>

#include "runtime/checkpoint/synth/recipe.h"

namespace volley::synth {

// The file `name`, or the shards of it if the tensors take more than `shard_bytes`.
std::vector<File> gguf_files(const Recipe& recipe, const std::string& name, uint64_t shard_bytes);

}  // namespace volley::synth
