#pragma once

#include <memory>
#include <string>

#include "launch/options.h"
#include "runtime/checkpoint/weight_source.h"

namespace volley {

// The local path of options.model, after any download.
std::string locate_model(const Options& options);

// options.model has been located.
std::unique_ptr<WeightSource> open_weights(const Options& options);

}  // namespace volley
