#include "runtime/engine/scheduler/task.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace volley {
namespace {

bool allows(std::span<const uint32_t> mask, int32_t token) {
  return mask_allows({.mask = {0, static_cast<int>(mask.size())}}, mask, token);
}

void require_some_token(std::span<const uint32_t> mask, int vocabulary) {
  const auto word = std::ranges::find_if(mask, [](uint32_t bits) { return bits != 0; });
  for (auto token = static_cast<int32_t>(word - mask.begin()) * std::numeric_limits<uint32_t>::digits;
       token < vocabulary; ++token) {
    if (allows(mask, token)) return;
  }
  throw Failure("the constraint allows no token");
}

}  // namespace

Task::Task(RequestId request_id, Request request, std::shared_ptr<Answer> answer, int context)
    : id(request_id),
      prompt_length(static_cast<int>(request.prompt.size())),
      sequence{.tokens = std::move(request.prompt)},
      request_(std::move(request)),
      answer_(std::move(answer)),
      context_(context),
      seen_(request_.sampling, sequence.tokens) {
  std::erase_if(request_.boundaries, [&](int length) { return length < 1 || length >= prompt_length; });
  std::ranges::sort(request_.boundaries);
  if (request_.max_tokens == 0) finish(Ending::kMaxTokens);
}

std::optional<Task::Outputs> Task::add_to(Step& step, int rows, int vocabulary) {
  Outputs outputs{.first = static_cast<int>(step.requests.size()),
                  .first_ranked = static_cast<int>(step.ranked.size())};
  if (rows < unprocessed()) {
    step.add(sequence, rows);
    return outputs;
  }
  std::span<const uint32_t> mask;
  try {
    if (request_.constraint) mask = request_.constraint->allowed();
    if (!mask.empty()) require_some_token(mask, vocabulary);
  } catch (const std::exception& error) {
    finish(Ending::kFailed, error.what());
    return std::nullopt;
  }
  step.sample(step.add(sequence, rows) + rows - 1, request_.sampling, seen_.all());
  if (!mask.empty()) step.restrict_to(mask.first(std::min<size_t>(mask.size(), mask_words(vocabulary))));
  if (request_.alternatives > 0) step.rank_alternatives();
  outputs.count = 1;
  return outputs;
}

int Task::take(const StepResult& result, Outputs outputs) {
  if (outputs.count == 0) return 0;
  const Sample& sample = result.samples.at(outputs.first);
  if (sample.token == kNoToken) {
    spoiled = true;
    return 0;
  }
  unproven_source.reset();
  if (finished()) return 0;
  if (stops_at(sample.token)) {
    finish(Ending::kStopToken);
    return 0;
  }
  AnswerToken token{sample.token, sample.logprob};
  if (request_.alternatives > 0) {
    token.alternatives = result.alternatives.at(outputs.first_ranked);
    token.alternatives.resize(std::min<size_t>(token.alternatives.size(), request_.alternatives));
  }
  emit(std::move(token));
  return 1;
}

bool Task::stops_at(int32_t token) const {
  return !request_.ignore_eos && std::ranges::count(request_.stop_tokens, token) > 0;
}

void Task::emit(AnswerToken token) {
  sequence.tokens.push_back(token.token);
  seen_.add_generated(token.token);
  answer_->add(std::move(token));
  try {
    if (request_.constraint) request_.constraint->accept(sequence.tokens.back());
  } catch (const std::exception& error) {
    finish(Ending::kFailed, error.what());
  }
  if (generated() == request_.max_tokens) finish(Ending::kMaxTokens);
  if (std::ssize(sequence.tokens) == context_) finish(Ending::kContextFull);
}

void Task::finish(Ending ending, std::string error) {
  if (finished()) return;
  ending_ = ending;
  error_ = std::move(error);
}

void Task::report() const {
  if (ending_) answer_->end(*ending_, error_);
}

}  // namespace volley
