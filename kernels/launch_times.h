#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/backend.h"

namespace volley {

// What each launch adds to the time of those before it. `time_first(n)` runs the first n launches and gives their
// seconds. Layers repeat, so launches with the same kernel and the same neighbours get the mean of a few of them.
std::vector<LaunchTime> sample_launch_times(std::span<const std::string_view> kernels,
                                            const std::function<double(int)>& time_first);

}  // namespace volley
