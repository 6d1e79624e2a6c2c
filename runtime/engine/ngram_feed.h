#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "runtime/checkpoint/weight_source.h"
#include "runtime/engine/step.h"

namespace volley {

// Looks a step's PLE embeddings up on the host and uploads them. The device waits meanwhile, so threads share the rows.
class NgramFeed {
 public:
  explicit NgramFeed(int threads) : pool_(threads) {}

  void add(std::unique_ptr<NgramTable> table, Rows<float> embeddings);
  void upload(const Step& step, Backend& backend);

 private:
  struct Lookup {
    std::unique_ptr<NgramTable> table;
    Rows<float> embeddings;  // on the device
  };

  cpu::ThreadPool pool_;
  std::vector<Lookup> lookups_;
};

}  // namespace volley
