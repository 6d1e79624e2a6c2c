#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/engine/scheduler/image_encoder.h"
#include "runtime/engine/scheduler/options.h"
#include "runtime/engine/scheduler/sequence_memory.h"
#include "runtime/engine/scheduler/task.h"
#include "runtime/engine/step_runner.h"

namespace volley {

// Whether a sequence keeps anything in its state slot, besides its KV pages.
bool has_recurrent_state(const StepRunner& engine);

// The generation loop: it turns requests into steps, and samples into request outputs. docs/scheduling.md has its
// rules. Any thread may call check() and stats(); only the engine's thread may call the rest.
class Batcher {
 public:
  explicit Batcher(StepRunner& engine, const SchedulerOptions& options = {});

  // BadInput for a request that can never run.
  void check(const Request& request) const;
  // The request must have passed check().
  void add(Request request, std::shared_ptr<RequestOutput> output);
  // Starts a step if a stage is free and there is work. Otherwise it waits for the oldest step in flight. Returns false
  // if it could do neither, and no request waits for the prefix store.
  bool advance();
  // Waits for every step in flight, and takes its results.
  void collect_all();
  // Before a stop: see SequenceMemory::store_all.
  void store_prefixes();
  bool idle() const { return waiting_.empty() && running_.empty(); }
  SchedulerStats stats() const;

  // While held, a request gets no token after its first. A benchmark uses it to time the two phases apart.
  void hold_decodes(bool held) { decodes_held_ = held; }

 private:
  using Tasks = std::list<Task>;

  // A task's segment in a step.
  struct Part {
    Task* task;
    Task::Outputs outputs;
    int first_position;
  };

  struct Batch {
    int group = 0;  // the most sequences that decode in it
    Step step;
    std::vector<Part> parts;
  };

  void admit();
  bool waits_for_store(Task& task, int cached);
  bool follows_another(Task& task, int cached);
  bool start(Task& task, PrefixCache::Match match, const std::optional<ParkedPrefix>& parked);
  void requeue(Tasks::iterator task);
  Tasks take_ended_from_queue();
  void retire_ended();
  void vacate(Task& task);

  bool submit_step();
  bool add_decodes(Batch& batch);
  int rows_for_copies(int group, int most_drafted) const;
  void add_prefills(Batch& batch);
  void add_rows(Batch& batch, Task& task, int rows, int guesses);
  int drafts_for(const Task& task) const;
  bool make_room_for_next_token(Task& task);
  int rows_until_save(const Task& task) const;
  void save_if_due(Task& task, int processed_before);
  void collect();
  void publish_stats();

  StepRunner& engine_;
  SchedulerOptions options_;
  StepLimits limits_;
  StepCosts step_costs_;
  SequenceMemory memory_;
  ImageEncoder images_;
  Tasks waiting_;  // both lists are oldest first
  Tasks running_;
  // Raised when a waiting request may have ended, so that a step need not search the whole queue. It is shared because
  // a RequestOutput, which raises it, may outlive the batcher.
  std::shared_ptr<std::atomic<bool>> queue_needs_sweep_ = std::make_shared<std::atomic<bool>>();
  std::deque<std::vector<Part>> in_flight_;
  RequestId next_id_ = 0;
  bool decodes_held_ = false;
  bool store_awaited_ = false;  // by a request, at the latest admit()
  SchedulerStats counts_;

  mutable std::mutex stats_mutex_;
  SchedulerStats stats_;
};

}  // namespace volley
