#pragma once

#include "parallel/world.h"

namespace volley {

inline constexpr int kTestRanks = 4;

// The world that main joined.
World& job();

}  // namespace volley
