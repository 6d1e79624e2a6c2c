#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/weight_reader.h"

namespace volley {

// One layer's routed experts in a safetensors checkpoint. There is an implementation for each way of storing them.
class StoredExperts {
 public:
  virtual ~StoredExperts() = default;

  virtual ExpertFormat format() const = 0;
  // As WeightReader's locate_expert and read_expert.
  virtual Extent locate(int expert, Range channels) const = 0;
  virtual void read(int expert, Range channels, const ExpertLayout& layout, ReadBuffers& buffers,
                    std::span<std::byte> slot) const = 0;
};

// Tells the format of the experts under `prefix` from names and types, and checks all their tensors.
// The result refers to `tensors`.
std::unique_ptr<StoredExperts> find_experts(const Safetensors& tensors, const std::string& prefix,
                                            const MixtureShape& shape);

}  // namespace volley
