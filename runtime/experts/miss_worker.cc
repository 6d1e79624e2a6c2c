#include "runtime/experts/miss_worker.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two steps of a stream.
constexpr std::chrono::milliseconds kStayAwake{5};

}  // namespace

MissWorker::MissWorker(const ExpertStore& store, const MoeShape& shape, int layers, Backend& backend,
                       std::unique_ptr<HostExperts> kernels)
    : store_(store),
      shape_(shape),
      layers_(layers),
      kernels_(std::move(kernels)),
      pages_(mail_bytes()),
      own_routes_(kMaxMissRoutes) {
  pages_.pin(backend, 1);
  if (pages_.mapped() == nullptr) {
    throw Failure("{} cannot map {} of host memory for the expert cache", backend.name(), format_bytes(mail_bytes()));
  }
  Carver host(pages_.bytes());
  Carver device({pages_.mapped(), pages_.bytes().size()});
  mail_ = carve_mail(host);
  device_mail_ = carve_mail(device);
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

MissWorker::Mail MissWorker::carve_mail(Carver& carver) const {
  return {carver.take<HostMail>(layers_), carver.take_rows<float>(kMaxMissRows, shape_.hidden),
          carver.take_rows<float>(kMaxMissRows, shape_.hidden)};
}

size_t MissWorker::mail_bytes() const {
  Carver counter;
  carve_mail(counter);
  return counter.used();
}

void MissWorker::connect(int layer, MissPath& path) const {
  path.mail = &device_mail_.boxes[layer];
  path.x = device_mail_.x;
  path.results = device_mail_.results;
}

void MissWorker::follow(uint32_t step, int rows) {
  step_ = step;
  rows_ = rows;
  {
    const std::scoped_lock lock(mutex_);
    busy_ = true;
  }
  posted_.notify_one();
}

void MissWorker::finish(Seconds timeout) {
  wait_until([this] { return !busy_; }, timeout, "the host's experts");
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void MissWorker::serve(const std::stop_token& stop) {
  while (await_step(stop)) {
    kernels_->keep_awake(true);
    for (int layer = 0; layer < layers_; ++layer) compute_layer(layer, stop);
    busy_ = false;
  }
}

bool MissWorker::await_step(const std::stop_token& stop) {
  for (const auto end = Clock::now() + kStayAwake; !busy_ && Clock::now() < end;) std::this_thread::yield();
  if (!busy_) kernels_->keep_awake(false);
  std::unique_lock lock(mutex_);
  return posted_.wait(lock, stop, [this] { return busy_.load(); }) && !stop.stop_requested();
}

// It needs no deadline: the rank's own wait for its device has one, and then stops the thread.
void MissWorker::compute_layer(int layer, const std::stop_token& stop) {
  HostMail& box = mail_.boxes[layer];
  while (std::atomic_ref(box.routed).load() != step_) {
    if (stop.stop_requested()) return;
    std::this_thread::yield();
  }
  bool any = false;
  std::ranges::transform(routes(layer, rows_), own_routes_.begin(), [&](Route route) {
    any = any || route.slot == kAbsentExpert;
    route.slot = route.slot == kAbsentExpert ? route.expert : kAbsentExpert;
    return route;
  });
  if (!any) return;
  const Rows<float> results = mail_.results.first(rows_);
  try {
    kernels_->sum(store_.experts(layer), mail_.x.first(rows_), {own_routes_.data(), rows_, shape_.top_k, shape_.top_k},
                  results);
  } catch (...) {
    // The device must not wait for ever, nor give a wrong token.
    error_ = std::current_exception();
    std::ranges::fill(results.flat(), NAN);
  }
  std::atomic_ref(box.answered).store(step_);
}

}  // namespace volley
