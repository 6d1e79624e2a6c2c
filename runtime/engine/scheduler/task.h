#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/scheduler/draft_policy.h"
#include "runtime/engine/scheduler/request.h"
#include "runtime/engine/scheduler/request_output.h"
#include "runtime/engine/scheduler/save_points.h"
#include "runtime/engine/scheduler/seen_tokens.h"
#include "runtime/engine/step.h"

namespace volley {

struct DiskJob;

// A request inside the batcher: it adds its rows to each step, and reads its tokens from the step's result.
class Task {
 public:
  // Where its part of a step's result is.
  struct Outputs {
    int first = 0;
    int count = 0;
    int first_ranked = 0;
    std::optional<int> drafts;
    int scored = 0;  // outputs for the prompt's own tokens, which lie just before `first` and `first_ranked`
  };

  // How much speculation a step allows it. Guesses are the drafts that choose_guesses() took.
  struct Allowance {
    int guesses = 0;  // to verify now
    int drafts = 0;   // to make for the next round
  };

  // `context` is the most tokens that its sequence can have.
  Task(RequestId request_id, Request request, std::shared_ptr<RequestOutput> output, int context, int vocabulary);

  // Chooses the guesses that its next step verifies: up to `most_drafted` of the head's, or `most_copied` copied ones.
  void choose_guesses(int most_drafted, int most_copied, const DraftLoad& load);
  // Adds `rows` unprocessed tokens to the step, asks for the scores that they give and, if they are the last ones, for
  // samples and drafts. Returns nothing if the constraint throws, which fails the request.
  std::optional<Outputs> add_to(Step& step, int rows, Allowance allowance);
  // Hands the sampled tokens to the request output. Returns how many drafts were proposed and accepted in this round.
  DraftCounts take(const StepResult& result, const Outputs& outputs);
  void finish(FinishReason finish_reason, std::string error = {});
  // Gives the caller the finish reason.
  void report() const;

  bool finished() const { return finish_reason_.has_value(); }
  int unprocessed() const { return static_cast<int>(sequence.tokens.size()) - sequence.processed; }
  // Whether its prefill is over: it has generated a token, and at most the latest one is unprocessed.
  bool decoding() const { return generated() > 0 && unprocessed() <= 1; }
  int generated() const { return static_cast<int>(sequence.tokens.size()) - prompt_length; }
  int tokens_left() const;
  // Its tokens up to the first whose logits it needs. Those before that one may come from the prefix cache.
  std::span<const int32_t> resumable() const;
  int guesses() const { return static_cast<int>(guesses_.size()); }
  const DraftPolicy& draft_policy() const { return draft_policy_; }
  std::span<const int> boundaries() const { return request_.boundaries; }
  const CachePartition& partition() const { return request_.partition; }
  Author author() const { return {id, partition()}; }
  RequestOutput& output() const { return *output_; }

  const RequestId id;
  const int prompt_length;
  Sequence sequence;
  int steps_in_flight = 0;
  bool started = false;
  bool spoiled = false;  // its logits were not finite, so none of its memory can be trusted
  SavePoints save_points;

  // A running request that is prefilling a prefix of this prompt. This one waits, and then takes it from the cache.
  struct Leader {
    RequestId id;
    int length;
  };
  std::optional<Leader> leader;
  // The request that saved the prefix at which this one resumed. It is cleared by the first sample with finite logits;
  // until then, bad logits are blamed on that prefix.
  std::optional<RequestId> unproven_source;
  bool avoids_cache = false;
  // Brings its prefix from the store. It is tried once: after a failure the request reads its tokens instead.
  std::shared_ptr<const DiskJob> fetch;

 private:
  using Mask = std::vector<uint32_t>;

  bool scoring() const { return scored_ < prompt_length; }
  Outputs ask_for_scores(Step& step, int first_row) const;
  void take_scores(const StepResult& result, const Outputs& outputs);
  OutputToken output_token(const StepResult& result, int sample, int ranked) const;
  void trim_guesses(int most);
  Mask mask_after(int guess_count) const;
  std::vector<Mask> masks_for_guesses();
  bool stops_at(int32_t token) const;
  void emit(OutputToken token);
  void extend(int32_t token);

  Request request_;  // without the prompt
  std::shared_ptr<RequestOutput> output_;
  int context_;
  int vocabulary_;
  int scored_;  // the first position of the prompt whose log probability it still has to report
  SeenTokens seen_;
  std::vector<int32_t> guesses_;  // drafted tokens that the next step verifies
  DraftPolicy draft_policy_;
  DraftCounts drafts_;
  std::optional<FinishReason> finish_reason_;
  std::string error_;
};

}  // namespace volley
