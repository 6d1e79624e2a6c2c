#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "parallel/communicator.h"
#include "runtime/engine/step.h"
#include "runtime/engine/step_span.h"

namespace volley {

// A communicator that can also time a rank's steps, leaving out the waits for the stages before and after. Timing makes
// the host wait for the device. A replayed CUDA graph does not call it, so the span of such a step includes the waits.
// So does that of a step in halves.
class TracedCommunicator final : public Communicator {
 public:
  TracedCommunicator(std::unique_ptr<Communicator> communicator, Backend& backend)
      : communicator_(std::move(communicator)), backend_(backend) {}

  void start() { tracing_ = true; }
  void begin_step(const Step& step);
  void end_step();
  // Queues `work`, and times it on the device as a part of the step.
  void note_part(int half, bool transfers, const std::function<void()>& work);
  // Ends the trace.
  std::vector<StepSpan> take();

  void all_reduce(std::span<float> values) override { communicator_->all_reduce(values); }
  void all_gather_columns(Rows<float> values) override { communicator_->all_gather_columns(values); }
  void gather_columns(Rows<float> values, int rows_each) override { communicator_->gather_columns(values, rows_each); }
  void all_gather(std::span<std::byte> shares) override { communicator_->all_gather(shares); }
  void all_to_all(std::span<const std::byte> outgoing, std::span<std::byte> incoming) override {
    communicator_->all_to_all(outgoing, incoming);
  }
  void send_to_next_stage(std::span<const float> values) override;
  void receive_from_previous_stage(std::span<float> values) override;

 private:
  std::chrono::system_clock::time_point when_done();

  std::unique_ptr<Communicator> communicator_;
  Backend& backend_;
  bool tracing_ = false;
  bool in_step_ = false;
  bool in_part_ = false;
  std::vector<StepSpan> spans_;
  std::deque<std::pair<size_t, HalfSpan>> parts_;  // with their steps; the device fills them in
};

}  // namespace volley
