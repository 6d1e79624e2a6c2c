#include "kernels/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace volley {
namespace cpu {
namespace {

// The likeliest token or a given one: no pass over the logits but those that the log probability needs.
bool draws_nothing(const SampleRequest& request) {
  return request.forced != kNoToken || (request.settings.temperature <= 0 && !request.settings.penalizes());
}

Sample sample_without_draw(const Simd& simd, std::span<const float> logits, int32_t forced) {
  const float top = simd.largest(logits);
  std::array<float, 512> powers;
  double total = 0;  // an FP32 sum would lose the long tail
  for (size_t first = 0; first < logits.size(); first += powers.size()) {
    total +=
        simd.exponentiate(logits.subspan(first, std::min(powers.size(), logits.size() - first)), top, powers.data());
  }
  const auto argmax = static_cast<int32_t>(std::ranges::find(logits, top) - logits.begin());
  const int32_t token = forced == kNoToken ? argmax : forced;
  if (std::isnan(total) || token < 0 || token >= std::ssize(logits)) {
    return {kNoToken, std::numeric_limits<float>::quiet_NaN(), kNoToken};
  }
  return {token, static_cast<float>(double{logits[token]} - top - std::log(total)), argmax};
}

}  // namespace

DeviceMemory CpuBackend::allocate(size_t bytes) {
  DeviceMemory memory = ReferenceBackend::allocate(bytes);
  // Every step reads all the weights, which misses the TLB far less in large pages. It is only advice.
  if (bytes >= 2 * kMiB) madvise(memory.bytes().data(), bytes, MADV_HUGEPAGE);
  return memory;
}

std::string CpuBackend::name() const {
  const int threads = pool_.threads();
  return std::string("CPU (") + simd_.name + ", " + std::to_string(threads) + (threads == 1 ? " thread)" : " threads)");
}

void CpuBackend::for_each(int count, const std::function<void(int)>& body) {
  pool_.run(count, std::numeric_limits<int64_t>::max(), body);
}

void CpuBackend::apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed) {
  const Rows<float> state = reference::starting_state(op, segment, head);
  for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    simd_.delta_step(reference::delta_step(op, mixed, row, head), state);
  }
}

void CpuBackend::sample(const Sampling& op) {
  if (!std::ranges::all_of(op.requests, draws_nothing)) return ReferenceBackend::sample(op);
  note_kernel("cpu_sample");
  for_each_row(op.logits.first(static_cast<int>(op.requests.size())),
               [&](int row) { op.out[row] = sample_without_draw(simd_, op.logits.row(row), op.requests[row].forced); });
}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<cpu::CpuBackend>(*cpu::usable_instruction_sets().front(), threads);
}

}  // namespace volley
