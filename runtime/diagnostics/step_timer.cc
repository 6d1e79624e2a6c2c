#include "runtime/diagnostics/step_timer.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>

#include "base/random.h"

namespace volley {
namespace {

// The first two runs of a shape may capture its graphs, and the median leaves them out.
double median_time(Engine& engine, const auto& make_step) {
  std::array<double, 7> seconds{};
  for (double& each : seconds) {
    const Step step = make_step();
    const auto start = std::chrono::steady_clock::now();
    engine.run(step);
    each = Seconds(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[(seconds.size() - 2) / 2];
}

}  // namespace

int32_t StepTimer::next_token() { return static_cast<int32_t>(mix_bits(++drawn_) % engine_.model().vocabulary); }

Sequence StepTimer::new_sequence(int slot, int tokens) {
  Sequence sequence{.slot = slot};
  std::generate_n(std::back_inserter(sequence.tokens), tokens, [this] { return next_token(); });
  sequence.pages.resize(ceil_div(engine_.plan().limits().context, kPageTokens));
  std::iota(sequence.pages.begin(), sequence.pages.end(), slot * static_cast<int>(sequence.pages.size()));
  return sequence;
}

// One prompt is prefilled, and copied to the others.
void StepTimer::fill_sequences() {
  const StepLimits& limits = engine_.plan().limits();
  const int length = limits.context - kRoom;
  Sequence first = new_sequence(0, length);
  while (first.processed < length) {
    Step step;
    step.add(first, std::min(limits.rows, length - first.processed));
    engine_.run(step);
  }
  first.offered = length;
  sequences_.assign(limits.sequences, first);
  for (int slot = 1; slot < limits.sequences; ++slot) {
    Sequence& copy = sequences_[slot];
    copy.slot = slot;
    copy.pages = new_sequence(slot, 0).pages;
    Step step{.copies = {{0, slot}}};
    for (size_t page = 0; page < copy.pages.size(); ++page)
      step.page_copies.push_back({first.pages[page], copy.pages[page]});
    engine_.run(step);
  }
}

double StepTimer::time_decode(const DecodeStep& shape) {
  if (sequences_.empty()) fill_sequences();
  std::vector<int32_t> guesses(shape.rows / shape.sequences - 1);
  return median_time(engine_, [&] {
    Step step;
    for (Sequence& sequence : std::span(sequences_).first(shape.sequences)) {
      sequence.tokens.push_back(next_token());
      std::ranges::generate(guesses, [this] { return next_token(); });
      for (int row = step.verify(sequence, guesses); row < std::ssize(step.rows); ++row) step.sample(row, sampling_);
      if (shape.draft_passes > 0) step.draft(sequence, shape.draft_passes);
    }
    return step;
  });
}

}  // namespace volley
