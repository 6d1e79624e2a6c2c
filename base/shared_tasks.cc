#include "base/shared_tasks.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace volley {

void share_tasks(size_t count, int threads, const std::function<void(size_t task, int thread)>& run) {
  std::atomic<size_t> next = 0;
  std::mutex error_mutex;
  std::exception_ptr error;
  const auto work = [&](int thread) {
    try {
      for (size_t task = next++; task < count; task = next++) run(task, thread);
    } catch (...) {
      next = count;
      const std::scoped_lock lock(error_mutex);
      if (!error) error = std::current_exception();
    }
  };
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads && std::cmp_less(thread, count); ++thread) others.emplace_back(work, thread);
  work(0);
  others.clear();
  if (error) std::rethrow_exception(error);
}

}  // namespace volley
