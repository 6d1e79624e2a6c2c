#include "runtime/diagnostics/rank/profile.h"

#include <algorithm>

#include "kernels/kernel_class.h"

namespace volley {
namespace {

constexpr Part kOther = Part::kLaunches;

Part part_of(std::string_view kernel) {
  switch (class_of_kernel(kernel)) {
    case KernelClass::kHyperConnections:
      return Part::kHyperConnections;
    case KernelClass::kGemms:
      return Part::kProjections;
    case KernelClass::kExperts:
      return Part::kExperts;
    case KernelClass::kRecurrence:
      return Part::kRecurrence;
    case KernelClass::kAttention:
      return Part::kAttention;
    case KernelClass::kOther:
      break;
  }
  return kOther;
}

}  // namespace

std::vector<ClassProfile> profile_by_class(std::span<const LaunchTime> launches, int first_of_head,
                                           const ByCost& work) {
  std::vector<ClassProfile> classes(kParts);
  for (int index = 0; index < std::ssize(launches); ++index) {
    const auto& [name, seconds] = launches[index];
    Part part = part_of(name);
    if (part == Part::kProjections && index >= first_of_head) part = Part::kHead;
    ClassProfile& own = classes[static_cast<size_t>(part)];
    own.name = part == kOther ? "other" : part_name(part);
    ++own.launches;
    own.seconds += seconds;
    auto kernel = std::ranges::find(own.kernels, name, &KernelProfile::name);
    if (kernel == own.kernels.end()) kernel = own.kernels.insert(kernel, {name});
    ++kernel->launches;
    kernel->seconds += seconds;
  }
  for (const Cost cost : kAllCosts) {
    if (for_one_row(cost) && info(cost).unit == Unit::kBytes)
      classes[static_cast<size_t>(info(cost).part)].bytes += work[cost];
  }
  std::erase_if(classes, [](const ClassProfile& each) { return each.launches == 0; });
  return classes;
}

}  // namespace volley
