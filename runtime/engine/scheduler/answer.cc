#include "runtime/engine/scheduler/answer.h"

#include <utility>

namespace volley {

AnswerUpdate Answer::wait(Seconds patience) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return !unread_.tokens.empty() || unread_.ending; };
  if (patience > Seconds::zero()) changed_.wait_for(lock, patience, has_news);
  std::vector<AnswerToken> tokens = std::exchange(unread_.tokens, {});
  AnswerUpdate update = unread_;
  update.tokens = std::move(tokens);
  return update;
}

void Answer::cancel() {
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  if (signal_) *signal_ = true;
}

void Answer::signal_cancellation(std::shared_ptr<std::atomic<bool>> flag) {
  const std::scoped_lock lock(mutex_);
  signal_ = std::move(flag);
}

bool Answer::ended() const {
  const std::scoped_lock lock(mutex_);
  return unread_.ending.has_value();
}

void Answer::start(int cached_tokens) {
  const std::scoped_lock lock(mutex_);
  unread_.cached_tokens = cached_tokens;
}

void Answer::add(AnswerToken token) {
  {
    const std::scoped_lock lock(mutex_);
    unread_.tokens.push_back(std::move(token));
  }
  changed_.notify_all();
}

void Answer::end(Ending ending, std::string error, DraftCounts drafts) {
  {
    const std::scoped_lock lock(mutex_);
    if (unread_.ending) return;
    unread_.ending = ending;
    unread_.error = std::move(error);
    unread_.drafts = drafts;
  }
  changed_.notify_all();
}

}  // namespace volley
