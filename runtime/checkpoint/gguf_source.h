#pragma once

#include <memory>

#include "runtime/checkpoint/gguf.h"
#include "runtime/checkpoint/weight_source.h"

namespace volley {

// As open_checkpoint. Only files on this machine can give n-gram tables.
std::unique_ptr<WeightSource> open_gguf(Gguf gguf);

}  // namespace volley
