#include "kernels/kernel_class.h"

#include <array>
#include <utility>

namespace volley {

KernelClass class_of_kernel(std::string_view name) {
  using enum KernelClass;
  constexpr std::array<std::pair<std::string_view, KernelClass>, 7> kPrefixes{{{"hyper_", kHyperConnections},
                                                                               {"gem", kGemms},
                                                                               {"awq_", kExperts},
                                                                               {"experts_", kExperts},
                                                                               {"q2_", kExperts},
                                                                               {"delta_net", kRecurrence},
                                                                               {"attention", kAttention}}};
  for (const auto& [prefix, found] : kPrefixes) {
    if (name.starts_with(prefix)) return found;
  }
  return kOther;
}

}  // namespace volley
