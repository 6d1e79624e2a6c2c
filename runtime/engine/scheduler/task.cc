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

bool allows_some_token(std::span<const uint32_t> mask, int vocabulary) {
  const auto word = std::ranges::find_if(mask, [](uint32_t bits) { return bits != 0; });
  for (auto token = static_cast<int32_t>(word - mask.begin()) * std::numeric_limits<uint32_t>::digits;
       token < vocabulary; ++token) {
    if (allows(mask, token)) return true;
  }
  return false;
}

}  // namespace

Task::Task(RequestId request_id, Request request, std::shared_ptr<RequestOutput> output, int context, int vocabulary)
    : id(request_id),
      prompt_length(static_cast<int>(request.prompt.size())),
      sequence{.tokens = std::move(request.prompt)},
      request_(std::move(request)),
      output_(std::move(output)),
      context_(context),
      vocabulary_(vocabulary),
      scored_(request_.score_from.value_or(prompt_length)),
      seen_(request_, sequence.tokens, vocabulary) {
  sequence.take_images(std::move(request_.images));
  std::erase_if(request_.boundaries, [&](int length) { return length < 1 || length >= prompt_length; });
  std::ranges::sort(request_.boundaries);
  if (request_.max_tokens == 0 && !scoring()) finish(FinishReason::kMaxTokens);
  for (const int32_t token : request_.answered) extend(token);
}

int Task::tokens_left() const { return std::min(request_.max_tokens, context_ - prompt_length) - generated(); }

void Task::choose_guesses(int most_drafted, int most_copied, const DraftLoad& load) {
  guesses_ = draft_policy_.choose_guesses(sequence.tokens, most_drafted, most_copied, load);
}

std::span<const int32_t> Task::resumable() const {
  return scoring() ? std::span(sequence.tokens).first(scored_) : std::span(sequence.tokens);
}

std::optional<Task::Outputs> Task::add_to(Step& step, int rows, Allowance allowance) {
  const int begin = static_cast<int>(step.rows.size());
  if (rows < unprocessed() || request_.max_tokens == 0) {
    step.add(sequence, rows);
    return ask_for_scores(step, begin);
  }
  trim_guesses(allowance.guesses);
  std::vector<Mask> masks;
  try {
    if (request_.constraint) masks = masks_for_guesses();
  } catch (const std::exception& error) {
    finish(FinishReason::kFailed, error.what());
    return std::nullopt;
  }
  const int first_row = guesses_.empty() ? step.add(sequence, rows) + rows - 1 : step.verify(sequence, guesses_);
  Outputs outputs = ask_for_scores(step, begin);
  // Each row is sampled as if the guesses before it had been generated, so that speculation does not change penalties.
  SeenTokens seen = seen_;
  outputs.count = guesses() + 1;
  for (int index = 0; index < outputs.count; ++index) {
    if (index > 0) seen.add_generated(guesses_[index - 1]);
    step.sample(first_row + index, request_.sampling, seen.all());
    if (!masks.empty() && !masks[index].empty()) step.restrict_to(masks[index]);
    if (request_.alternatives > 0) step.rank_alternatives();
  }
  if (allowance.drafts > 0) {
    outputs.drafts = static_cast<int>(step.drafts.size());
    step.draft(sequence, allowance.drafts);
  }
  return outputs;
}

// The rows from `first_row` on are its own. Each gives the log probability of the token after it.
Task::Outputs Task::ask_for_scores(Step& step, int first_row) const {
  int count = 0;
  for (int row = first_row; scoring() && row < std::ssize(step.rows); ++row) {
    const int next = step.rows[row].position + 1;
    if (next < scored_ || next >= prompt_length) continue;
    step.score(row, sequence.tokens[next]);
    if (request_.alternatives > 0) step.rank_alternatives();
    ++count;
  }
  return {.first = static_cast<int>(step.requests.size()),
          .first_ranked = static_cast<int>(step.ranked.size()),
          .scored = count};
}

void Task::take_scores(const StepResult& result, const Outputs& outputs) {
  std::vector<OutputToken> tokens;
  for (int index = -outputs.scored; index < 0 && !spoiled; ++index) {
    OutputToken token = output_token(result, outputs.first + index, outputs.first_ranked + index);
    spoiled = token.token == kNoToken;
    if (!spoiled) tokens.push_back(std::move(token));
  }
  if (tokens.empty()) return;
  unproven_source.reset();
  scored_ += static_cast<int>(tokens.size());
  output_->add_scored(std::move(tokens));
  if (request_.max_tokens == 0 && !scoring()) finish(FinishReason::kMaxTokens);
}

OutputToken Task::output_token(const StepResult& result, int sample, int ranked) const {
  OutputToken token{result.samples.at(sample).token, result.samples.at(sample).logprob};
  if (request_.alternatives == 0) return token;
  const std::vector<TokenLogprob>& all = result.alternatives.at(ranked);
  token.alternatives.assign(all.begin(), all.begin() + std::min<ptrdiff_t>(std::ssize(all), request_.alternatives));
  return token;
}

// Keeps at most `most` guesses, and no more than the sequence's pages hold. Verifying a guess yields the token after
// it, so none is kept from a stop token or the token limit on.
void Task::trim_guesses(int most) {
  const int reach = static_cast<int>(sequence.pages.size()) * kPageTokens - static_cast<int>(sequence.tokens.size());
  guesses_.resize(std::min({guesses(), most, reach, tokens_left() - 1}));
  guesses_.erase(std::ranges::find_if(guesses_, [&](int32_t token) { return stops_at(token); }), guesses_.end());
}

Task::Mask Task::mask_after(int guess_count) const {
  const std::span<const uint32_t> whole = request_.constraint->allowed_after(std::span(guesses_).first(guess_count));
  const auto mask = whole.first(std::min<size_t>(whole.size(), mask_words(vocabulary_)));
  if (!mask.empty() && !allows_some_token(mask, vocabulary_)) throw Failure("the constraint allows no token");
  return {mask.begin(), mask.end()};
}

// Returns a mask for each row to sample. Drops the first guess that the constraint forbids, and all after it.
std::vector<Task::Mask> Task::masks_for_guesses() {
  std::vector<Mask> masks{mask_after(0)};
  for (int index = 0; index < guesses() && allows(masks.back(), guesses_[index]); ++index) {
    try {
      masks.push_back(mask_after(index + 1));
    } catch (const std::exception&) {
      break;  // if this guess is really sampled, the error comes again and then fails the request
    }
  }
  guesses_.resize(masks.size() - 1);
  return masks;
}

DraftCounts Task::take(const StepResult& result, const Outputs& outputs) {
  take_scores(result, outputs);
  if (outputs.count == 0 || spoiled) return {};
  const std::vector<int32_t> window = std::exchange(guesses_, {});
  const size_t length = sequence.tokens.size();
  int accepted = 0;
  for (int index = 0;; ++index) {
    const Sample& sample = result.samples.at(outputs.first + index);
    spoiled = sample.token == kNoToken;
    if (spoiled) return {};
    unproven_source.reset();
    if (finished()) return {};
    emit(output_token(result, outputs.first + index, outputs.first_ranked + index));
    if (finished() || index == std::ssize(window) || sample.token != window[index]) break;
    ++sequence.processed;
    ++accepted;
  }
  draft_policy_.record(std::span(sequence.tokens).subspan(length),
                       outputs.drafts ? result.drafts.at(*outputs.drafts) : std::vector<int32_t>());
  const DraftCounts round{window.size(), static_cast<uint64_t>(accepted)};
  drafts_ += round;
  return round;
}

bool Task::stops_at(int32_t token) const {
  return !request_.ignore_eos && std::ranges::count(request_.stop_tokens, token) > 0;
}

void Task::emit(OutputToken token) {
  const int32_t drawn = token.token;
  if (stops_at(drawn)) {
    output_->set_stop_token(std::move(token));
    return finish(FinishReason::kStopToken);
  }
  output_->add(std::move(token));
  extend(drawn);
}

void Task::extend(int32_t token) {
  sequence.tokens.push_back(token);
  seen_.add_generated(token);
  try {
    if (request_.constraint) request_.constraint->accept(token);
  } catch (const std::exception& error) {
    finish(FinishReason::kFailed, error.what());
  }
  if (generated() == request_.max_tokens) finish(FinishReason::kMaxTokens);
  if (std::ssize(sequence.tokens) == context_) finish(FinishReason::kContextFull);
}

void Task::finish(FinishReason finish_reason, std::string error) {
  if (finished()) return;
  finish_reason_ = finish_reason;
  error_ = std::move(error);
}

void Task::report() const {
  if (finish_reason_) output_->end(*finish_reason_, error_, drafts_);
}

}  // namespace volley
