#include "runtime/engine/rollback.h"

#include <utility>

#include "base/error.h"

namespace volley {

Rollback::Rollback(const StageMemory& memory, const StageShard& shard, Backend& backend)
    : memory_(memory), backend_(backend), windows_(shard.state_slots) {
  for (const Layer& layer : memory.layers) {
    const auto* block = std::get_if<DeltaNetBlock>(&layer.mixer);
    if (block == nullptr) continue;
    shape_ = block->shape;
    layers_.push_back({block->parameters, block->state});
  }
}

void Rollback::settle(const Step& step) {
  // Without recurrent state a slot is never copied, and a new sequence may take it over at any position.
  if (memory_.state.empty()) return;
  for (const auto [from, to] : step.copies) windows_[to] = windows_[from];
  std::vector<Segment> kept;
  for (const Segment& segment : step.segments) {
    const int next = segment.first_position;
    const Range window = std::exchange(windows_[segment.slot], {next, segment.tentative != 0 ? segment.rows : 0});
    if (window.count == 0 || next == 0 || next == window.first) continue;
    if (!window.contains(next - 1)) {
      throw Failure("state slot {} can go on at positions {} to {}, but a step starts it at {}", segment.slot,
                    window.first, window.end(), next);
    }
    kept.push_back({0, next - window.first, window.first, segment.slot});
  }
  if (kept.empty() || layers_.empty()) return;
  backend_.upload<Segment>(kept, memory_.activations.segments.data());
  backend_.replay_delta_net({shape_, layers_, memory_.activations.segments.first(kept.size())});
}

}  // namespace volley
