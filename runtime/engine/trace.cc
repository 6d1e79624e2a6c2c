#include "runtime/engine/trace.h"

#include <algorithm>
#include <utility>

namespace volley {

void TracedCommunicator::begin_step(const Step& step) {
  if (!tracing_) return;
  in_step_ = true;
  spans_.push_back({.begin = when_done(),
                    .rows = static_cast<int>(step.rows.size()),
                    .sequences = static_cast<int>(step.segments.size()),
                    .first_position = std::ranges::max(step.segments, {}, &Segment::rows).first_position});
}

void TracedCommunicator::end_step() {
  if (std::exchange(in_step_, false)) spans_.back().end = when_done();
}

void TracedCommunicator::note_part(int half, bool transfers, const std::function<void()>& work) {
  if (!in_step_) return work();
  HalfSpan& part = parts_.emplace_back(spans_.size() - 1, HalfSpan{.half = half, .transfers = transfers}).second;
  backend_.when_reached([&part] { part.begin = std::chrono::system_clock::now(); });
  in_part_ = true;
  work();
  in_part_ = false;
  backend_.when_reached([&part] { part.end = std::chrono::system_clock::now(); });
}

std::vector<StepSpan> TracedCommunicator::take() {
  tracing_ = false;
  for (const auto& [step, part] : std::exchange(parts_, {})) spans_[step].parts.push_back(part);
  return std::exchange(spans_, {});
}

void TracedCommunicator::send_to_next_stage(std::span<const float> values) {
  if (!in_part_) end_step();
  communicator_->send_to_next_stage(values);
}

void TracedCommunicator::receive_from_previous_stage(std::span<float> values) {
  communicator_->receive_from_previous_stage(values);
  if (in_step_ && !in_part_) spans_.back().begin = when_done();
}

std::chrono::system_clock::time_point TracedCommunicator::when_done() {
  backend_.wait();
  return std::chrono::system_clock::now();
}

}  // namespace volley
