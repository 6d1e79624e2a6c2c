#include "runtime/experts/report_sender.h"

#include <utility>

namespace volley {

ReportSender::ReportSender(std::function<void(CacheReport)> deliver)
    : thread_([this, deliver = std::move(deliver)](const std::stop_token& stop) {
        while (std::optional<CacheReport> report = take(stop)) deliver(std::move(*report));
      }) {}

void ReportSender::send(CacheReport report) {
  const std::scoped_lock lock(mutex_);
  waiting_ = std::move(report);
  arrived_.notify_one();
}

std::optional<CacheReport> ReportSender::take(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, stop, [this] { return waiting_.has_value(); });
  return stop.stop_requested() ? std::nullopt : std::exchange(waiting_, std::nullopt);
}

}  // namespace volley
