#pragma once

#include <memory>

#include "runtime/checkpoint/byte_source.h"
#include "runtime/checkpoint/weight_source.h"

namespace volley {

// As open_checkpoint, for the model that a config describes. Only files on this machine can give n-gram tables.
std::unique_ptr<WeightSource> open_safetensors(ModelSpec config, const FileSet& files);

}  // namespace volley
