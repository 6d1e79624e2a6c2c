#pragma once

#include <memory>
#include <string_view>

#include "kernels/ops/moe.h"

namespace volley {

// The CPU back end's expert kernels, with which a GPU rank computes the experts that it keeps in RAM. For one thread at
// a time.
class HostExperts {
 public:
  virtual ~HostExperts() = default;

  // out[r] is the weighted sum of routes[r], whose slots are those of `pool`. A route with no slot adds nothing.
  virtual void sum(const ExpertPool& pool, Rows<const float> x, Rows<const Route> routes, Rows<float> out) = 0;
  // While it is set the threads do not sleep, since waking them takes longer than an expert.
  virtual void keep_awake(bool awake) = 0;
  virtual int threads() const = 0;
  // Between calls of sum(), and at most as many as it was made with.
  virtual void use_threads(int threads) = 0;
};

// `instructions` as for make_cpu_backend.
std::unique_ptr<HostExperts> make_host_experts(int threads, std::string_view instructions = {});

}  // namespace volley
