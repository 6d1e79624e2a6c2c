#include "runtime/experts/miss_timing.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/random.h"
#include "kernels/formats/stored.h"
#include "planner/hardware/host_rates.h"
#include "runtime/checkpoint/host_pages.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;

float seconds_since(Clock::time_point start) { return std::chrono::duration<float>(Clock::now() - start).count(); }

// In every format these bytes are weights and scales of ordinary sizes. Subnormal numbers would be slow.
void fill_with_weights(std::span<std::byte> bytes) {
  for (size_t first = 0; first < bytes.size(); first += sizeof(uint64_t)) {
    const uint64_t word = (mix_bits(first) & 0x0707070707070707) | 0x3030303030303030;
    std::memcpy(&bytes[first], &word, sizeof(word));
  }
}

}  // namespace

float time_upload(Backend& backend, UploadQueue& queue, int lane, const Upload& copy) {
  constexpr int kTries = 3;
  float fastest = std::numeric_limits<float>::infinity();
  for (int attempt = 0; attempt < kTries; ++attempt) {
    backend.wait();
    const auto start = Clock::now();
    queue.start(lane, {&copy, 1});
    queue.await(lane);
    backend.wait();
    fastest = std::min(fastest, seconds_since(start));
  }
  return fastest;
}

float RouteTimer::seconds(const ExpertPool& pool, int rows) {
  // About what a layer leaves to the host.
  const int each_row = rows == 1 ? std::min(3, pool.slots) : 1;
  const int tries = rows == 1 ? 64 : 16;
  const int hidden = pool.layout.hidden;
  std::vector<float> x(static_cast<size_t>(rows) * hidden, 0x1p-6F);
  std::vector<float> out(x.size());
  std::vector<Route> routes(static_cast<size_t>(rows) * each_row);
  std::vector<float> times;
  int next = static_cast<int>(place_ * pool.slots);
  kernels_.keep_awake(true);
  for (int attempt = 0; attempt < tries; ++attempt) {
    for (Route& route : routes) {
      route = {next, next, 1};
      next = (next + 1) % pool.slots;
    }
    const auto start = Clock::now();
    kernels_.sum(pool, {x.data(), rows, hidden, hidden}, {routes.data(), rows, each_row, each_row},
                 {out.data(), rows, hidden, hidden});
    times.push_back(seconds_since(start));
  }
  kernels_.keep_awake(false);
  place_ = static_cast<double>(next) / pool.slots;
  std::ranges::sort(times);
  // A thread that often loses its core must count, but not the tries that wake the threads.
  const int counted = tries * 15 / 16;
  return std::reduce(times.begin(), times.begin() + counted) / static_cast<float>(counted * routes.size());
}

void RouteTimer::choose_threads(const ExpertPool& pool) {
  constexpr float kClearlyFaster = 0.9F;
  int chosen = kernels_.threads();
  float fastest = seconds(pool);
  for (int threads = chosen * 3 / 4; threads >= 2; threads = threads * 3 / 4) {
    kernels_.use_threads(threads);
    const float taken = seconds(pool);
    if (taken < kClearlyFaster * fastest) {
      chosen = threads;
      fastest = taken;
    }
    if (taken > 1.5F * fastest) break;
  }
  kernels_.use_threads(chosen);
}

HostSpec measure_host(Backend& backend, int threads, std::string_view instructions) {
  // The experts are those of Qwen3.8-Flash-Next, and fill more than any CPU's caches.
  constexpr int kHidden = 2560;
  constexpr int kWidth = 640;
  constexpr size_t kStoreBytes = kGiB;
  constexpr size_t kCopyBytes = 128 * kMiB;
  constexpr int kBatchRows = 12;
  HostPages store(kStoreBytes);
  fill_with_weights(store.bytes());
  HostSpec host;
  if (backend.cuda_stream() != nullptr) {
    store.pin(backend, threads);
    const DeviceMemory target = backend.allocate(kCopyBytes);
    const Upload copy{store.bytes().first(kCopyBytes), target.bytes().data(), store.mapped() != nullptr};
    host.pcie_bandwidth = kCopyBytes / double{time_upload(backend, *backend.make_upload_queue(), 0, copy)};
  }

  const auto pool_of = [&](std::string_view name) {
    const ExpertLayout layout{expert_format(named_expert_formats(name, kHidden, kWidth), kHidden, kWidth), kHidden,
                              kWidth};
    return ExpertPool{layout, store.bytes().data(), static_cast<int>(kStoreBytes / layout.slot_bytes())};
  };
  const std::unique_ptr<HostExperts> kernels = make_host_experts(miss_threads(threads), instructions);
  RouteTimer timer(*kernels);
  timer.choose_threads(pool_of("q4_k"));
  for (const std::string_view name : kTimedExpertFormats) {
    const ExpertPool pool = pool_of(name);
    const auto bytes = static_cast<double>(pool.layout.weight_bytes());
    host.expert_rates[std::string(name)] = {bytes / timer.seconds(pool), bytes / timer.seconds(pool, kBatchRows)};
  }
  host.ram_bandwidth = host.expert_rates.at("bf16").one_row;
  return host;
}

}  // namespace volley
