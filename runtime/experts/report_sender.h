#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "runtime/experts/coordinator.h"

namespace volley {

// Delivers a rank's reports on a thread of its own, so that no step waits for the coordinator.
class ReportSender {
 public:
  // `deliver` must have a deadline, and must not throw.
  explicit ReportSender(std::function<void(CacheReport)> deliver);

  // Replaces a report that still waits.
  void send(CacheReport report);

 private:
  std::optional<CacheReport> take(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::optional<CacheReport> waiting_;
  std::jthread thread_;
};

}  // namespace volley
