#include "kernels/cpu/cpu_backend.h"

#include <fmt/ranges.h>
#include <strings.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace volley {
namespace cpu {
namespace {

// Whether the token is forced or plain greedy, so that only its log probability needs a pass over the logits.
bool draws_nothing(const SampleRequest& request) {
  if (request.ranked) return false;
  return request.forced != kNoToken ||
         (request.settings.temperature <= 0 && request.seen.count == 0 && request.mask.count == 0);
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

const Simd& instruction_set(std::string_view wanted) {
  std::vector<std::string_view> names;
  for (const Simd* simd : usable_instruction_sets()) {
    if (wanted.empty() || strcasecmp(std::string(wanted).c_str(), simd->name) == 0) return *simd;
    names.emplace_back(simd->name);
  }
  throw BadInput("this CPU has no instruction set '{}', only {}", wanted, fmt::to_string(fmt::join(names, ", ")));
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

void CpuBackend::apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed,
                                  Rows<float> state) {
  for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    simd_.delta_step(reference::delta_step(op, mixed, row, head), state);
  }
}

void CpuBackend::convolve_part(const Batch& batch, const reference::Convolution& op, int part) {
  constexpr int kPart = reference::Convolution::kPartChannels;
  const int first = part * kPart;
  const size_t count = std::min(kPart, op.in.cols - first);
  thread_local Scratch scratch;
  const Rows<float> taps = scratch.take_rows(op.taps, kPart);
  for (int tap = 0; tap < op.taps; ++tap) {
    for (size_t i = 0; i < count; ++i) taps[tap][i] = op.weights[(first + i) * op.taps + tap];
  }
  for (int row = 0; row < batch.size(); ++row) {
    const int position = batch.rows[row].position;
    const int slot = batch.segments[batch.rows[row].segment].slot;
    const std::span<float> out = op.out.row(row).subspan(first, count);
    std::copy_n(op.in[row] + first, count, op.history.at(slot, position) + first);
    std::ranges::fill(out, 0.0F);
    for (int tap = 0; tap < op.taps; ++tap) {
      const int earlier = position - (op.taps - 1 - tap) * op.dilation;
      if (earlier >= 0) simd_.accumulate({op.history.at(slot, earlier) + first, count}, 1, taps[tap], out.data());
    }
    simd_.silu(out, 1);
  }
}

void CpuBackend::sample(const Sampling& op) {
  if (!std::ranges::all_of(op.requests, draws_nothing)) return ReferenceBackend::sample(op);
  note_kernel("cpu_sample");
  for_each_row(op.logits.first(static_cast<int>(op.requests.size())),
               [&](int row) { op.put(row, sample_without_draw(simd_, op.logits.row(row), op.requests[row].forced)); });
}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(int threads, std::string_view instructions) {
  return std::make_unique<cpu::CpuBackend>(cpu::instruction_set(instructions), threads);
}

std::unique_ptr<HostExperts> make_host_experts(int threads, std::string_view instructions) {
  return std::make_unique<cpu::CpuBackend>(cpu::instruction_set(instructions), threads);
}

}  // namespace volley
