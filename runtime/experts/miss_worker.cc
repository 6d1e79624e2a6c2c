#include "runtime/experts/miss_worker.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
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

float MissWorker::time_route(int layer) {
  constexpr int kTries = 64;
  // About what a layer of one row leaves to the host. Each try takes other experts, which are not in the CPU's cache.
  const int count = std::min(3, shape_.top_k);
  std::vector<float> seconds;
  kernels_->keep_awake(true);
  for (int attempt = 0; attempt < kTries; ++attempt) {
    for (int route = 0; route < count; ++route) {
      const int expert = timed_routes_++ % shape_.experts;
      own_routes_[route] = {expert, expert, 1};
    }
    const auto start = Clock::now();
    kernels_->sum(store_.experts(layer), mail_.x.first(1), {own_routes_.data(), 1, count, count},
                  mail_.results.first(1));
    seconds.push_back(std::chrono::duration<float>(Clock::now() - start).count());
  }
  kernels_->keep_awake(false);
  std::ranges::sort(seconds);
  // A thread that often loses its core must count, but not the tries that wake the threads.
  constexpr int kCounted = kTries * 15 / 16;
  return std::reduce(seconds.begin(), seconds.begin() + kCounted) / static_cast<float>(kCounted * count);
}

void MissWorker::choose_threads(int layer) {
  constexpr float kClearlyFaster = 0.9F;
  int chosen = kernels_->threads();
  float fastest = time_route(layer);
  for (int threads = chosen * 3 / 4; threads >= 2; threads = threads * 3 / 4) {
    kernels_->use_threads(threads);
    const float seconds = time_route(layer);
    if (seconds < kClearlyFaster * fastest) {
      chosen = threads;
      fastest = seconds;
    }
    if (seconds > 1.5F * fastest) break;
  }
  kernels_->use_threads(chosen);
}

}  // namespace volley
