#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/rows.h"
#include "planner/temporaries.h"

namespace volley {

// What a layer adds to its stage. The first includes the embedding and the last the head.
struct LayerBytes {
  size_t own = 0;
  StageTemporaries temporaries;
};

// The part of `capacity` that `bytes` take; above 1 they do not fit.
double fullness(size_t bytes, size_t capacity);

// Gives each stage at least one layer, in order, so that the largest fullness is as small as it can be. Every stage
// also holds `common` bytes. There are no more stages than layers.
std::vector<Range> split_layers(std::span<const LayerBytes> layers, size_t common, std::span<const size_t> capacities);

}  // namespace volley
