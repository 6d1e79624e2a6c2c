#include "runtime/engine/generate.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "base/error.h"
#include "runtime/engine/scheduler/batcher.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;

// Runs a sequence up to token `end` in chunks, with one in flight for each stage. `ask` adds a step's requests.
std::vector<Sample> run_in_chunks(Engine& engine, Sequence& sequence, int end, const std::function<void(Step&)>& ask) {
  std::vector<Sample> samples;
  while (sequence.processed < end || engine.in_flight() > 0) {
    if (sequence.processed < end && engine.in_flight() < engine.plan().pp) {
      Step step;
      step.add(sequence, std::min(engine.plan().limits().rows, end - sequence.processed));
      ask(step);
      engine.submit(step);
    } else {
      std::ranges::copy(engine.collect().samples, std::back_inserter(samples));
    }
  }
  return samples;
}

void require_finite(const Sample& sample, size_t position) {
  if (sample.token == kNoToken) throw Failure("the model's logits are not finite at position {}", position);
}

}  // namespace

Generation generate(Batcher& batcher, Request request, const std::function<void(int32_t)>& on_token) {
  batcher.check(request);
  const auto answer = std::make_shared<Answer>();
  batcher.add(std::move(request), answer);
  Generation result;
  for (auto then = Clock::now();;) {
    batcher.advance();
    const auto now = Clock::now();
    (result.tokens.empty() ? result.prefill_time : result.decode_time) += now - std::exchange(then, now);
    const AnswerUpdate update = answer->wait(Seconds::zero());
    for (const AnswerToken& token : update.tokens) {
      result.tokens.push_back(token.token);
      if (on_token) on_token(token.token);
    }
    if (!update.ending) continue;
    if (update.ending == Ending::kFailed) throw Failure("{}", update.error);
    result.ending = *update.ending;
    result.cached_tokens = update.cached_tokens;
    result.drafts = update.drafts;
    return result;
  }
}

Scores score(Engine& engine, std::span<const int32_t> tokens, const ScoreDetail& detail) {
  const int context = engine.plan().limits().context;
  if (tokens.size() < 2) throw BadInput("scoring needs at least 2 tokens, and the text has {}", tokens.size());
  if (std::ssize(tokens) > context)
    throw BadInput("the text has {} tokens, and the context {}", tokens.size(), context);
  if (!detail.reference.empty() && detail.reference.size() != tokens.size() - 1) {
    throw BadInput("the text has {} positions, and the reference {}", tokens.size() - 1, detail.reference.size());
  }
  Sequence sequence = engine.new_sequence();
  sequence.tokens.assign(tokens.begin(), tokens.end());
  const auto ask_everywhere = [&](Step& step) {
    step.describe = detail.distributions;
    for (int row = 0; row < std::ssize(step.rows); ++row) {
      const int position = step.rows[row].position;
      step.score(row, tokens[position + 1]);
      if (detail.reference.empty()) continue;
      std::ranges::copy(detail.reference[position].likeliest, std::back_inserter(step.buckets));
    }
  };
  Scores scores;
  for (const Sample& sample : run_in_chunks(engine, sequence, static_cast<int>(tokens.size()) - 1, ask_everywhere)) {
    require_finite(sample, scores.logprobs.size());
    scores.logprobs.push_back(sample.logprob);
    scores.argmax.push_back(sample.argmax);
  }
  if (detail.distributions) scores.distributions = engine.take_distributions();
  return scores;
}

}  // namespace volley
