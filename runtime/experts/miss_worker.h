#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/host_experts.h"
#include "kernels/ops/expert_misses.h"
#include "runtime/experts/expert_store.h"

namespace volley {

// The host's side of kernels/ops/expert_misses.h: a thread that follows the device through a step's layers and computes
// the routes that are left to it. `store` and `backend` must outlive it.
class MissWorker {
 public:
  MissWorker(const ExpertStore& store, const MoeShape& shape, int layers, Backend& backend,
             std::unique_ptr<HostExperts> kernels);

  void connect(int layer, MissPath& path) const;

  // Before the device starts a step of which the host may get a part.
  void follow(uint32_t step, int rows);
  // Call once the device has ended the step. Rethrows any error of the thread.
  void finish(Seconds timeout);
  // The routes [rows, top_k] of a finished step. The device writes them even if follow() was not called.
  std::span<const Route> routes(int layer, int rows) const {
    return std::span(mail_.boxes[layer].routes).first(static_cast<size_t>(rows) * shape_.top_k);
  }

  // Only between steps.
  HostExperts& kernels() { return *kernels_; }

 private:
  struct Mail {
    std::span<HostMail> boxes;
    Rows<float> x;
    Rows<float> results;
  };

  Mail carve_mail(Carver& carver) const;
  size_t mail_bytes() const;
  void serve(const std::stop_token& stop);
  bool await_step(const std::stop_token& stop);
  void compute_layer(int layer, const std::stop_token& stop);

  const ExpertStore& store_;
  MoeShape shape_;
  int layers_;
  std::unique_ptr<HostExperts> kernels_;
  HostPages pages_;
  Mail mail_;
  Mail device_mail_;
  std::vector<Route> own_routes_;

  // `busy_` hands these three to the thread and back.
  uint32_t step_ = 0;
  int rows_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> busy_ = false;
  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::jthread thread_;
};

}  // namespace volley
