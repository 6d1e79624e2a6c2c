#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace volley::cpu {

// Shares numbered tasks between the caller and `threads - 1` workers. The caller waits only for tasks that a worker
// has begun, so a worker that gets no core holds nothing up. For one caller at a time; tasks start no jobs.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);

  int threads() const { return in_use_; }
  // Between jobs. The other workers sleep. There are never more threads than at the start.
  void use_threads(int threads);

  // Calls task(0) to task(count - 1) and rethrows what one of them threw. `work` is roughly the job's multiply-adds
  // in vector code; a job that is too small to be worth sharing runs on the caller.
  void run(int count, int64_t work, const std::function<void(int)>& task);
  // While it is set, idle workers spin instead of sleeping.
  void keep_awake(bool awake);

 private:
  void serve(int index, const std::stop_token& stop);
  void take_tasks();

  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;
  std::exception_ptr error_;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<bool> awake_ = false;
  std::atomic<int> in_use_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable_any needed_;
  std::condition_variable finished_;
  std::vector<std::jthread> workers_;
};

}  // namespace volley::cpu
