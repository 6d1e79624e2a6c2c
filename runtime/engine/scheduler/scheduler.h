#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/engine/scheduler/answer.h"
#include "runtime/engine/scheduler/request.h"

namespace volley {

class Engine;

struct SchedulerOptions {
  int max_queue = 256;       // requests beyond those that can run at once
  int save_interval = 4096;  // recurrent state is also saved at each multiple of this many tokens
  int kv_pages = 0;          // uses only this many of the plan's; 0 for all
};

struct SchedulerStats {
  int waiting = 0;
  int running = 0;
  int kv_pages = 0;
  int kv_pages_running = 0;
  int kv_pages_cached = 0;  // held by the prefix cache alone, and given up on demand
  int saved_prefixes = 0;

  // Since the start.
  uint64_t prompt_tokens = 0;  // of the requests that have started
  uint64_t cached_tokens = 0;  // of those
  uint64_t generated_tokens = 0;
  uint64_t steps = 0;
  uint64_t rows = 0;
  uint64_t overlapped_steps = 0;  // started while another was in flight
  uint64_t preemptions = 0;
};

// Serves many requests at once on rank 0's engine. Settings::sequences of them run together, and the prefix cache of a
// model with recurrent state keeps Settings::saved_states prefixes, and more while fewer run.
// run() is for the thread that made the engine; all else is for any thread.
class Scheduler {
 public:
  explicit Scheduler(Engine& engine, const SchedulerOptions& options = {});

  // Null if the queue is full or the scheduler drains. BadInput for a request that can never run.
  std::shared_ptr<Answer> submit(Request request);
  // Takes no more requests; run() returns once those that it has have ended.
  void drain();
  SchedulerStats stats() const;

  // If the engine throws, every request ends as kFailed and the error is passed on. It leaves the engine running.
  // `when_quiet` may use the engine, as for reports(): it is called with no step in flight, once after each
  // call_soon().
  void run(const std::function<void()>& when_quiet = {});
  void call_soon();

 private:
  struct Arrival {
    Request request;
    std::shared_ptr<Answer> answer;
  };

  void check(const Request& request) const;

  Engine& engine_;
  SchedulerOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Arrival> arrivals_;
  SchedulerStats stats_;
  bool draining_ = false;
  bool call_wanted_ = false;
};

}  // namespace volley
