#include "runtime/engine/trace.h"

#include <algorithm>
#include <utility>

namespace volley {

void TracedLinks::begin_step(const Step& step) {
  if (!tracing_) return;
  in_step_ = true;
  spans_.push_back({.begin = when_done(),
                    .rows = static_cast<int>(step.rows.size()),
                    .sequences = static_cast<int>(step.segments.size()),
                    .first_position = std::ranges::max(step.segments, {}, &Segment::rows).first_position});
}

void TracedLinks::end_step() {
  if (std::exchange(in_step_, false)) spans_.back().end = when_done();
}

std::vector<StepSpan> TracedLinks::take() {
  tracing_ = false;
  return std::exchange(spans_, {});
}

void TracedLinks::send_to_next_stage(std::span<const float> values) {
  end_step();
  links_->send_to_next_stage(values);
}

void TracedLinks::receive_from_previous_stage(std::span<float> values) {
  links_->receive_from_previous_stage(values);
  if (in_step_) spans_.back().begin = when_done();
}

std::chrono::system_clock::time_point TracedLinks::when_done() {
  backend_.wait();
  return std::chrono::system_clock::now();
}

}  // namespace volley
