#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "runtime/checkpoint/safetensors/matrix_finder.h"

namespace volley {

struct ExpertNames {
  std::string prefix;   // of separate experts, before their numbers
  std::string gate_up;  // of fused ones, as is the next
  std::string down;
};

// One layer's routed experts in a safetensors checkpoint, fused or each on its own.
class StoredExperts {
 public:
  // Checks all their tensors, and refers to them. The experts of a layer share their slots' layout, so
  // BadInput names one that is quantized differently from the first.
  StoredExperts(const MatrixFinder& finder, const ExpertNames& names, const MoeShape& shape);

  ExpertFormat format() const;
  // As CheckpointReader's locate_expert and read_expert.
  Extent locate(const ExpertLoad& load, int expert) const;
  void read(const ExpertLoad& load, int expert, ReadBuffers& buffers, std::span<std::byte> slot) const;

 private:
  void find_fused(const MatrixFinder& finder, const ExpertNames& names);
  void find_separate(const MatrixFinder& finder, const std::string& prefix);

  int hidden_;
  int width_;
  std::vector<std::array<StoredMatrix, 3>> experts_;  // by ExpertPart
};

}  // namespace volley
