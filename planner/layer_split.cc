#include "planner/layer_split.h"

#include <algorithm>
#include <limits>

namespace volley {

double fullness(size_t bytes, size_t capacity) {
  return static_cast<double>(bytes) / static_cast<double>(std::max<size_t>(capacity, 1));
}

std::vector<Range> split_layers(std::span<const LayerBytes> layers, size_t common, std::span<const size_t> capacities) {
  struct Cut {
    double fullest = std::numeric_limits<double>::infinity();
    int first = 0;  // of the last stage
  };
  const int count = static_cast<int>(layers.size());
  const int stages = static_cast<int>(capacities.size());
  // best[s][n] puts the first n layers on the first s stages.
  std::vector<std::vector<Cut>> best(stages + 1, std::vector<Cut>(count + 1));
  best[0][0].fullest = 0;
  for (int stage = 0; stage < stages; ++stage) {
    for (int end = stage + 1; end <= count; ++end) {
      size_t own = common;
      StageTemporaries shared;
      for (int first = end - 1; first >= stage; --first) {
        const LayerBytes& layer = layers[first];
        own += layer.own;
        shared.mixer = std::max(shared.mixer, layer.temporaries.mixer);
        shared.workspace = std::max(shared.workspace, layer.temporaries.workspace);
        const double last = fullness(own + shared.mixer + shared.workspace, capacities[stage]);
        const double fullest = std::max(best[stage][first].fullest, last);
        if (fullest < best[stage + 1][end].fullest) best[stage + 1][end] = {fullest, first};
      }
    }
  }

  std::vector<Range> split(stages);
  int end = count;
  for (int stage = stages; stage > 0; --stage) {
    const int first = best[stage][end].first;
    split[stage - 1] = {first, end - first};
    end = first;
  }
  return split;
}

}  // namespace volley
