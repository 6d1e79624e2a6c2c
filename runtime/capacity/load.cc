#include "runtime/capacity/load.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "runtime/capacity/priced_engine.h"
#include "runtime/engine/scheduler/batcher.h"

namespace volley {
namespace {

// Enough for the luck of the drafts to even out.
constexpr int kLeastMeasuredTokens = 4000;

class Crowd {
 public:
  Crowd(const ModelSpec& model, const Plan& plan, const StepPrices& prices, const Traffic& workload, int users)
      : requests_(workload.requests),
        engine_(model, plan, prices, workload.acceptance),
        batcher_(engine_, {.paced_rows = paced_rows(model, plan, workload.max_pause)}),
        users_(users) {}

  LoadPrediction play() {
    const int users = static_cast<int>(users_.size());
    const int rounds = std::min(ceil_div(kLeastMeasuredTokens, users * requests_.answer_tokens), 16);
    // Each user's first request is not measured. They end one after another, so that the users are out of step.
    for (int index = 0; index < users; ++index) {
      ask(users_[index], 1, ceil_div(int64_t{requests_.answer_tokens} * (index + 1), int64_t{users}));
    }
    while (measured_ < users * rounds) {
      if (!batcher_.advance() && on_their_way_.empty())
        throw Failure("the scheduler stood still under a simulated load");
      // By the time that a user's next request arrives, the next step has begun without it.
      for (auto& [request, output] : std::exchange(on_their_way_, {}))
        batcher_.add(std::move(request), std::move(output));
      for (User& user : users_) look_at(user, rounds);
    }
    const double tokens = requests_.answer_tokens;
    return {.users = users,
            .tokens_per_second_per_user = measured_ * (tokens - 1) / answering_,
            .tokens_per_second = users * measured_ * tokens / (waiting_ + answering_),
            .first_token_seconds = waiting_ / measured_};
  }

 private:
  struct User {
    std::shared_ptr<RequestOutput> output;
    int round = 0;
    double asked_at = 0;
    std::optional<double> first_token_at;
  };

  void ask(User& user, int prompt_tokens, int64_t answer_tokens) {
    const uint64_t seed = mix_bits(++asked_);
    Request request{.sampling = {.seed = seed}, .max_tokens = static_cast<int>(answer_tokens)};
    for (int position = 0; position < prompt_tokens; ++position) {
      request.prompt.push_back(static_cast<int32_t>(random_bits(seed + 1, position) % engine_.model().vocabulary));
    }
    user = {.output = std::make_shared<RequestOutput>(), .round = user.round, .asked_at = engine_.now()};
    on_their_way_.emplace_back(std::move(request), user.output);
  }

  void look_at(User& user, int rounds) {
    if (!user.first_token_at && !user.output->wait({}).tokens.empty()) user.first_token_at = engine_.now();
    if (!user.first_token_at || !user.output->ended()) return;
    if (user.round > 0 && user.round <= rounds) {
      waiting_ += *user.first_token_at - user.asked_at;
      answering_ += engine_.now() - *user.first_token_at;
      ++measured_;
    }
    ++user.round;
    // The cached tokens count only in the prices.
    ask(user, requests_.prompt_tokens - requests_.cached_tokens, requests_.answer_tokens);
  }

  RequestShape requests_;
  PricedEngine engine_;
  Batcher batcher_;
  std::vector<User> users_;
  std::vector<std::pair<Request, std::shared_ptr<RequestOutput>>> on_their_way_;
  uint64_t asked_ = 0;
  int measured_ = 0;
  double waiting_ = 0;
  double answering_ = 0;
};

}  // namespace

LoadPrediction predict_load(const ModelSpec& model, const Settings& settings, std::span<const Plan> replicas,
                            const Traffic& workload, int users) {
  LoadPrediction all{.users = users, .tokens_per_second_per_user = std::numeric_limits<double>::infinity()};
  std::map<std::pair<int, double>, LoadPrediction> played;  // replicas are mostly alike
  const int count = static_cast<int>(replicas.size());
  for (int index = 0; index < std::min(count, users); ++index) {
    const Plan& plan = replicas[index];
    const int own_users = ceil_div(users - index, count);
    const auto [entry, is_new] = played.try_emplace({own_users, plan.predicted.decode.total()});
    LoadPrediction& own = entry->second;
    if (is_new) {
      const StepPrices prices(model, settings, plan, workload.requests);
      own = Crowd(model, plan, prices, workload, own_users).play();
    }
    all.tokens_per_second_per_user = std::min(all.tokens_per_second_per_user, own.tokens_per_second_per_user);
    all.queues |= own_users > plan.limits().sequences;
    all.tokens_per_second += own.tokens_per_second;
    all.first_token_seconds = std::max(all.first_token_seconds, own.first_token_seconds);
  }
  return all;
}

double predict_speculation(const ModelSpec& model, const Settings& settings, const Plan& plan, double acceptance) {
  constexpr int kAnswerTokens = 500;
  const int context = plan.limits().context;
  const int answer = std::min(kAnswerTokens, context - 1);
  if (plan.drafts() == 0 || answer < 2) return plan.decode_tokens_per_second();
  const StepPrices prices(model, settings, plan, {.prompt_tokens = context, .answer_tokens = 0});
  const Traffic workload{{.prompt_tokens = 1, .answer_tokens = answer}, acceptance};
  return Crowd(model, plan, prices, workload, 1).play().tokens_per_second_per_user;
}

}  // namespace volley
