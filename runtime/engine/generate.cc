#include "runtime/engine/generate.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/error.h"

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

// What the penalties need to know of a sequence; nothing if there are none.
class SeenTokens {
 public:
  SeenTokens(const SamplingSettings& settings, std::span<const int32_t> prompt) : needed_(settings.penalizes()) {
    for (const int32_t token : prompt) add(token, 0);
  }

  void add(int32_t token, int times_generated) {
    if (!needed_) return;
    auto place = std::ranges::lower_bound(tokens_, token, {}, &SeenToken::token);
    if (place == tokens_.end() || place->token != token) place = tokens_.insert(place, {token, 0});
    place->times_generated += times_generated;
  }
  std::span<const SeenToken> all() const { return tokens_; }

 private:
  bool needed_;
  std::vector<SeenToken> tokens_;
};

}  // namespace

void check_sampling(const SamplingSettings& settings) {
  const auto require = [](const char* name, double value, bool valid, const char* range) {
    if (!valid || !std::isfinite(value)) throw BadInput("{} is {:g}, and must be {}", name, value, range);
  };
  require("the temperature", settings.temperature, settings.temperature >= 0, "0 or more");
  require("top-k", settings.top_k, settings.top_k >= 0, "0 or more");
  require("top-p", settings.top_p, settings.top_p > 0 && settings.top_p <= 1, "above 0 and at most 1");
  require("min-p", settings.min_p, settings.min_p >= 0 && settings.min_p <= 1, "from 0 to 1");
  require("the repetition penalty", settings.repetition_penalty, settings.repetition_penalty > 0, "above 0");
  require("the presence penalty", settings.presence_penalty, true, "finite");
  require("the frequency penalty", settings.frequency_penalty, true, "finite");
}

Generation generate(Engine& engine, Sequence& sequence, const GenerateOptions& options,
                    const std::function<bool(int32_t)>& on_token) {
  check_sampling(options.sampling);
  const int context = engine.plan().limits().context;
  std::vector<int32_t>& tokens = sequence.tokens;
  if (sequence.processed >= std::ssize(tokens)) throw BadInput("the prompt has no tokens to continue from");
  if (std::ssize(tokens) >= context) {
    throw BadInput("the prompt has {} tokens, which leaves no room in a context of {}", tokens.size(), context);
  }
  SeenTokens seen(options.sampling, tokens);
  const auto ask_at_end = [&](Step& step) {
    if (sequence.processed < std::ssize(tokens)) return;
    step.sample(static_cast<int>(step.rows.size()) - 1, options.sampling, seen.all());
  };

  Generation result;
  while (std::ssize(result.tokens) < options.max_tokens) {
    if (std::ssize(tokens) == context) {
      result.reason = FinishReason::kContextFull;
      break;
    }
    const auto start = Clock::now();
    const Sample sample = run_in_chunks(engine, sequence, static_cast<int>(tokens.size()), ask_at_end).front();
    (result.tokens.empty() ? result.prefill_time : result.decode_time) += Clock::now() - start;
    require_finite(sample, tokens.size() - 1);
    tokens.push_back(sample.token);
    if (std::ranges::count(options.stop_tokens, sample.token) > 0) {
      result.reason = FinishReason::kStopToken;
      break;
    }
    seen.add(sample.token, 1);
    result.tokens.push_back(sample.token);
    if (!on_token(sample.token)) {
      result.reason = FinishReason::kCancelled;
      break;
    }
  }
  return result;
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
