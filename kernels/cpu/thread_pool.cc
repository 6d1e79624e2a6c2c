#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"

namespace volley::cpu {
namespace {

constexpr int64_t kSmallestSharedWork = 1 << 16;

// How long a thread spins before it sleeps. That bridges the gaps between the operators of a step, and costs little
// when other ranks want the core.
constexpr std::chrono::microseconds kSpinTime{100};

template <class Condition>
bool spin_until(const Condition& holds) {
  const auto end = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    hwy::Pause();
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : in_use_(threads) {
  if (threads < 1) throw BadInput("the CPU back end needs at least 1 thread, not {}", threads);
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i](const std::stop_token& stop) { serve(i, stop); });
}

void ThreadPool::run(int count, int64_t work, const std::function<void(int)>& task) {
  if (workers_.empty() || count < 2 || work < kSmallestSharedWork) {
    for (int i = 0; i < count; ++i) task(i);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  {
    const std::scoped_lock lock(mutex_);
    unclaimed_ = count;
  }
  started_.notify_all();
  take_tasks();

  const auto done = [this] { return unfinished_ == 0; };
  if (!spin_until(done)) {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, done);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::keep_awake(bool awake) {
  {
    const std::scoped_lock lock(mutex_);
    awake_ = awake;
  }
  if (awake) started_.notify_all();
}

void ThreadPool::use_threads(int threads) {
  {
    const std::scoped_lock lock(mutex_);
    in_use_ = std::clamp(threads, 1, static_cast<int>(workers_.size()) + 1);
  }
  needed_.notify_all();
}

void ThreadPool::serve(int index, const std::stop_token& stop) {
  const auto has_tasks = [this] { return unclaimed_ > 0; };
  while (!stop.stop_requested()) {
    if (index >= in_use_) {
      std::unique_lock lock(mutex_);
      needed_.wait(lock, stop, [&] { return index < in_use_; });
    }
    if (!spin_until(has_tasks)) {
      if (awake_) {
        std::this_thread::yield();
        continue;
      }
      std::unique_lock lock(mutex_);
      started_.wait(lock, stop, [&] { return awake_ || has_tasks(); });
    }
    take_tasks();
  }
}

// task_ and count_ are read only after a task is claimed, and the job cannot end before that task does. A claim is one
// decrement and is never retried, since with many cores a contended write costs as much as a small task.
void ThreadPool::take_tasks() {
  int done = 0;
  for (; unclaimed_ > 0; ++done) {
    const int left = unclaimed_--;
    if (left <= 0) break;
    try {
      (*task_)(count_ - left);
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      error_ = std::current_exception();
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) {
    const std::scoped_lock lock(mutex_);
    finished_.notify_one();
  }
}

}  // namespace volley::cpu
