#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "runtime/engine/scheduler/batcher.h"
#include "tests/runtime/engine/job.h"

namespace volley {

using Tokens = std::vector<int32_t>;

// No text or answer of these tests has it, unless one puts it there.
inline constexpr int32_t kPoison = 0;

Tokens random_text(uint64_t seed, int length);
Tokens operator+(Tokens head, const Tokens& tail);
Tokens first(const Tokens& tokens, int count);
// A request that draws from the whole distribution, so that its answer is varied.
Request sampled(Tokens prompt, int max_tokens, uint64_t seed = 1);

// The same weights, but kPoison's embedding is NaN.
std::unique_ptr<WeightSource> poisoned(std::unique_ptr<WeightSource> weights);
// The same weights, but the last norm's are a million, so that the head's input is far past FP16's range.
std::unique_ptr<WeightSource> overflowing(std::unique_ptr<WeightSource> weights);
// The same weights, but routers and indexers are zero, so that all experts tie, and so do all blocks of keys.
std::unique_ptr<WeightSource> with_ties(std::unique_ptr<WeightSource> weights);
// The same weights, but routers and indexers take all their candidates. A GPU rounds differently in steps of different
// lengths, and among hundreds of answers that tips a few near ties of so small a model.
std::unique_ptr<WeightSource> without_choices(std::unique_ptr<WeightSource> weights, bool indexers_choose = false);
// The same weights, but only tokens 2 and 3 have logits other than zero, so that even a random MTP head is often right.
std::unique_ptr<WeightSource> predictable(std::unique_ptr<WeightSource> weights);
// The same weights, but the MTP head chooses among these tokens.
std::unique_ptr<WeightSource> with_short_vocabulary(std::unique_ptr<WeightSource> weights, ShortVocabulary tokens);
// The same weights, but the MTP head's are NaN.
std::unique_ptr<WeightSource> with_poisoned_head(std::unique_ptr<WeightSource> weights);
// The same weights, but every router and indexer gives all its candidates the same score.
std::unique_ptr<WeightSource> tied(std::unique_ptr<WeightSource> weights);

// `choose` is given the answer so far, and returns the tokens that may follow, or none for any.
std::shared_ptr<Constraint> constraint_of(std::function<Tokens(const Tokens&)> choose);
std::shared_ptr<Constraint> forcing(Tokens answer);

// A request and all that has come of it.
struct Exchange {
  void read(Seconds patience = {});

  Request request;
  std::shared_ptr<RequestOutput> answer;
  Tokens tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> alternatives;
  OutputUpdate last;
  std::vector<OutputToken> scored;
};

// Holds each answer's log probabilities against those of `score`, which runs it alone and cold, without the scheduler.
// That overwrites the engine's memory.
void expect_solo_logprobs(Engine& engine, const std::list<Exchange>& exchanges);
void expect_nothing_held(const SchedulerStats& stats, const Engine& engine);

// Drives a Batcher by hand, so that a test is the same each time.
class Client {
 public:
  explicit Client(Engine& engine, const SchedulerOptions& options = {}) : engine_(engine), batcher_(engine, options) {}

  Exchange& send(Request request);
  // Sends a request and waits for its end.
  Exchange& ask(Request request);
  void advance();
  void advance_until(const std::function<bool()>& done);
  SchedulerStats stats() const { return batcher_.stats(); }
  void store_prefixes() { batcher_.store_prefixes(); }
  // Lets all requests end, and checks their log probabilities and the accounts.
  void finish_and_check();

 private:
  Engine& engine_;
  Batcher batcher_;
  std::list<Exchange> exchanges_;
};

}  // namespace volley
