#include "runtime/experts/scripted_routes.h"

#include <algorithm>

#include "base/carver.h"

namespace volley {
namespace {

// A prime, so that runs of equal length decode different tokens when the script repeats.
constexpr int kTokens = 20'011;

}  // namespace

ScriptedRoutes::ScriptedRoutes(StageMemory& memory, const StageShard& shard, Locality locality, Backend& backend)
    : backend_(backend), locality_(locality) {
  std::vector<MoeBlock*> blocks;
  for (Layer& layer : memory.layers) {
    if (auto* block = std::get_if<MoeBlock>(&layer.feed_forward)) blocks.push_back(block);
  }
  if (blocks.empty()) return;
  const MoeShape& shape = blocks.front()->shape;
  const auto layers = static_cast<int>(blocks.size());
  routes_ = generate_routes(kTokens, layers, shape.experts, shape.top_k, locality, blocks.front()->index);
  // Sequences start far apart, so that they share only the popular experts.
  for (int slot = 0; slot < shard.state_slots; ++slot) next_token_.push_back(slot * (kTokens / shard.state_slots));

  const int rows = std::min(shard.limits.rows, kTokens);
  memory_ = backend.allocate(sizeof(int16_t) * rows * layers * shape.top_k + Carver::kAlignment);
  backend.zero_bytes(memory_.bytes());
  Carver carver(memory_.bytes());
  of_step_ = carver.take_rows<int16_t>(rows, layers * shape.top_k);
  for (int layer = 0; layer < layers; ++layer) {
    blocks[layer]->script = {of_step_.columns(layer * shape.top_k, shape.top_k)};
  }
}

void ScriptedRoutes::begin_step(std::span<const Segment> segments) {
  if (routes_.empty()) return;
  std::vector<int16_t> routes;
  for (const Segment& segment : segments) {
    int& token = next_token_.at(segment.slot);
    for (int row = 0; row < std::min(segment.rows, of_step_.rows - segment.first_row); ++row) {
      const auto own = std::span(routes_).subspan(static_cast<size_t>(token) * of_step_.cols, of_step_.cols);
      routes.insert(routes.end(), own.begin(), own.end());
      token = (token + 1) % kTokens;
    }
  }
  backend_.upload<int16_t>(routes, of_step_.data);
}

}  // namespace volley
