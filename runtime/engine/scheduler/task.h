#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "runtime/engine/scheduler/answer.h"
#include "runtime/engine/scheduler/request.h"
#include "runtime/engine/scheduler/save_points.h"
#include "runtime/engine/scheduler/seen_tokens.h"
#include "runtime/engine/step.h"

namespace volley {

// A request on its way: what it asks of a step, and what it makes of the result.
class Task {
 public:
  // Where its samples are in a step's result.
  struct Outputs {
    int first = 0;
    int count = 0;
    int first_ranked = 0;
  };

  // `context` is the most tokens that its sequence can have.
  Task(RequestId request_id, Request request, std::shared_ptr<Answer> answer, int context);

  // Adds `rows` of its unprocessed tokens, and a draw if they are the last. Nothing if its constraint fails it.
  std::optional<Outputs> add_to(Step& step, int rows, int vocabulary);
  // Passes the tokens on, and returns their number.
  int take(const StepResult& result, Outputs outputs);
  void finish(Ending ending, std::string error = {});
  // Tells the caller of the ending.
  void report() const;

  bool finished() const { return ending_.has_value(); }
  int unprocessed() const { return static_cast<int>(sequence.tokens.size()) - sequence.processed; }
  // Whether all that it lacks is its latest token, or the sample that is in flight.
  bool decoding() const { return generated() > 0 && unprocessed() <= 1; }
  int generated() const { return static_cast<int>(sequence.tokens.size()) - prompt_length; }
  std::span<const int> boundaries() const { return request_.boundaries; }
  Answer& answer() const { return *answer_; }

  const RequestId id;
  const int prompt_length;
  Sequence sequence;
  int steps_in_flight = 0;
  bool started = false;
  bool spoiled = false;  // its logits were not finite, so none of its memory can be trusted
  SavePoints save_points;

  // A running request that is reading a prefix of this one's prompt.
  struct Leader {
    RequestId id;
    int length;
  };
  std::optional<Leader> leader;
  // The author of the prefix that it resumed, until a sample shows that prefix to be sound.
  std::optional<RequestId> unproven_source;
  bool avoids_cache = false;

 private:
  bool stops_at(int32_t token) const;
  void emit(AnswerToken token);

  Request request_;  // without the prompt
  std::shared_ptr<Answer> answer_;
  int context_;
  SeenTokens seen_;
  std::optional<Ending> ending_;
  std::string error_;
};

}  // namespace volley
