#pragma once

#include <cstring>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "parallel/world.h"
#include "runtime/engine/distribution.h"
#include "runtime/engine/rank_report.h"
#include "runtime/engine/step.h"
#include "runtime/experts/coordinator.h"

// Values as messages between the ranks of one job, which all run the same build.
namespace volley::wire {

template <class T, class Type>
concept MaybeConst = std::is_same_v<std::remove_const_t<T>, Type>;

// Naming every member makes a forgotten one a compile error.
auto fields(MaybeConst<Step> auto& step) {
  auto& [copies, page_copies, rows, segments, pages, preceding, output_rows, requests, seen, masks, ranked, describe,
         buckets, drafts] = step;
  return std::tie(copies, page_copies, rows, segments, pages, preceding, output_rows, requests, seen, masks, ranked,
                  describe, buckets, drafts);
}

auto fields(MaybeConst<StepResult> auto& result) {
  auto& [samples, alternatives, drafts] = result;
  return std::tie(samples, alternatives, drafts);
}

auto fields(MaybeConst<Distribution> auto& distribution) {
  auto& [likeliest, logprobs] = distribution;
  return std::tie(likeliest, logprobs);
}

auto fields(MaybeConst<RankReport> auto& report) {
  auto& [device, planned, allocated, slots, hits, misses, uploads, placement, residents, uses, kernels, launches] =
      report;
  return std::tie(device, planned, allocated, slots, hits, misses, uploads, placement, residents, uses, kernels,
                  launches);
}

auto fields(MaybeConst<CacheShape> auto& shape) {
  auto& [experts, top_k, pool_of_layer, slots_of_layer] = shape;
  return std::tie(experts, top_k, pool_of_layer, slots_of_layer);
}

auto fields(MaybeConst<Placement> auto& placement) {
  auto& [stage, version, slots_of_layer] = placement;
  return std::tie(stage, version, slots_of_layer);
}

template <class T>
void write(Message& message, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    message.resize(message.size() + sizeof(T));
    std::memcpy(message.data() + message.size() - sizeof(T), &value, sizeof(T));
  } else if constexpr (std::ranges::range<T>) {
    write(message, value.size());
    for (const auto& element : value) write(message, element);
  } else {
    std::apply([&](const auto&... field) { (write(message, field), ...); }, fields(value));
  }
}

template <class... T>
Message encode(const T&... values) {
  Message message;
  (write(message, values), ...);
  return message;
}

class Reader {
 public:
  explicit Reader(Message message) : message_(std::move(message)) {}

  template <class T>
  T read() {
    T value{};
    if constexpr (std::is_trivially_copyable_v<T>) {
      if (sizeof(T) > message_.size() - at_) throw Failure("a message from another rank ends after {} bytes", at_);
      std::memcpy(&value, message_.data() + at_, sizeof(T));
      at_ += sizeof(T);
    } else if constexpr (std::ranges::range<T>) {
      for (auto count = read<size_t>(); count > 0; --count) value.push_back(read<typename T::value_type>());
    } else {
      std::apply([&]<class... Field>(Field&... field) { ((field = this->read<Field>()), ...); }, fields(value));
    }
    return value;
  }

 private:
  Message message_;
  size_t at_ = 0;
};

}  // namespace volley::wire
