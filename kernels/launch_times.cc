#include "kernels/launch_times.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>

namespace volley {
namespace {

// One kernel multiplies matrices of many sizes, and the kernels around it tell which.
constexpr int kNeighbours = 2;
constexpr size_t kSamples = 4;
// Short runs are quick to time, but the shortest find their weights in the L2 cache. So one part in this many is
// passed.
constexpr size_t kPassedPart = 8;

using Surroundings = std::array<std::string_view, 2 * kNeighbours + 1>;

std::map<Surroundings, std::vector<int>> alike_launches(std::span<const std::string_view> kernels) {
  const auto count = static_cast<int>(kernels.size());
  std::map<Surroundings, std::vector<int>> kinds;
  for (int index = 0; index < count; ++index) {
    Surroundings names;
    for (int other = std::max(index - kNeighbours, 0); other < std::min(index + kNeighbours + 1, count); ++other) {
      names.at(other - index + kNeighbours) = kernels[other];
    }
    kinds[names].push_back(index);
  }
  return kinds;
}

}  // namespace

std::vector<LaunchTime> sample_launch_times(std::span<const std::string_view> kernels,
                                            const std::function<double(int)>& time_first) {
  const auto kinds = alike_launches(kernels);
  const auto sample_of = [](std::span<const int> alike) {
    return alike.subspan(alike.size() / kPassedPart, std::min(alike.size(), kSamples));
  };
  std::map<int, double> totals;
  for (const auto& [names, alike] : kinds) {
    for (const int index : sample_of(alike)) totals[index] = totals[index + 1] = 0;
  }
  // In rising order, so that a drift of the device's clock hardly enters a difference.
  for (auto& [count, seconds] : totals) seconds = count > 0 ? time_first(count) : 0;

  std::vector<LaunchTime> times(kernels.size());
  for (const auto& [names, alike] : kinds) {
    const std::span<const int> sample = sample_of(alike);
    double sum = 0;
    for (const int index : sample) sum += totals.at(index + 1) - totals.at(index);
    for (const int index : alike)
      times[index] = {std::string(kernels[index]), sum / static_cast<double>(sample.size())};
  }
  return times;
}

}  // namespace volley
