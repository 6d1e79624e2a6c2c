#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/backend.h"
#include "kernels/formats/stored.h"
#include "kernels/reference/q2.h"

namespace volley {

// One of `shards` slices of a Q2_0 expert, with room for the QPN8 copy.
inline ExpertLayout q2_layout(int hidden, int width, int shards) {
  const ExpertFormat whole = expert_format(named_expert_formats("q2_0", hidden, width), hidden, width);
  ExpertLayout layout = expert_shard_layout(whole, hidden, width, shards);
  layout.format.qpn8 = true;
  return layout;
}

// Experts on the host that keep unit-scale data so, and are not yet admitted.
class GeneratedExperts {
 public:
  GeneratedExperts(const ExpertLayout& layout, int slots)
      : memory_(backend_->allocate(slots * layout.slot_bytes())), pool_{layout, memory_.bytes().data(), slots} {
    const auto deviation = [](int inputs) { return 1 / std::sqrt(static_cast<float>(inputs)); };
    std::memset(pool_.base, 0xFF, bytes().size());
    backend_->generate(pool_, 7, {deviation(layout.hidden), deviation(layout.width)});
  }

  void admit(Range slots) { backend_->admit_experts(pool_, slots); }
  const ExpertPool& pool() const { return pool_; }
  std::span<std::byte> bytes() const { return memory_.bytes().first(pool_.slots * pool_.layout.slot_bytes()); }

 private:
  std::unique_ptr<Backend> backend_ = make_reference_backend();
  DeviceMemory memory_;
  ExpertPool pool_;
};

inline std::vector<float> unit_values(uint64_t key, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = generated_weight(key, i, 1);
  return values;
}

inline testing::AssertionResult same_bytes(std::span<const std::byte> got, std::span<const std::byte> want) {
  if (got.size() != want.size()) return testing::AssertionFailure() << got.size() << " bytes, not " << want.size();
  if (std::memcmp(got.data(), want.data(), got.size()) == 0) return testing::AssertionSuccess();
  size_t first = 0;
  while (got[first] == want[first]) ++first;
  return testing::AssertionFailure() << "byte " << first << " of " << got.size() << " is "
                                     << static_cast<int>(got[first]) << ", not " << static_cast<int>(want[first]);
}

}  // namespace volley
