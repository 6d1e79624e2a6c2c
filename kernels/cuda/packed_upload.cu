// Small uploads as the parameters of one kernel, since each copy costs as much as a launch. Like a copy, the kernel
// overlaps no other: it neither starts early nor releases the next one.

#include <cstdint>
#include <cstring>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/packed_upload.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 128;

struct Packet {
  static constexpr int kPieces = 32;
  static constexpr int kWords = 896;

  uint32_t* targets[kPieces];
  int starts[kPieces + 1];  // in `words`
  uint32_t words[kWords];
};
// The limit on a kernel's parameters.
static_assert(sizeof(Packet) <= 4096);

// A block for each piece.
__global__ void __launch_bounds__(kThreads) unpack(const __grid_constant__ Packet packet) {
  const int first = packet.starts[blockIdx.x];
  const int count = packet.starts[blockIdx.x + 1] - first;
  for (int word = threadIdx.x; word < count; word += kThreads) {
    packet.targets[blockIdx.x][word] = packet.words[first + word];
  }
  __threadfence();
}

bool is_few_words(const Upload& upload) {
  const size_t bytes = upload.source.size();
  return bytes <= sizeof(Packet::words) / 2 && bytes % sizeof(uint32_t) == 0 &&
         reinterpret_cast<uintptr_t>(upload.target) % sizeof(uint32_t) == 0;
}

}  // namespace

void upload_packed(const Queue& queue, Transfers& transfers, std::span<const Upload> uploads) {
  Packet packet{};
  int pieces = 0;
  const auto send = [&] {
    launch<unpack>(queue, "packed_upload", {.grid = dim3(pieces), .block = kThreads, .starts_early = false}, packet);
    pieces = 0;
  };
  for (const Upload& upload : uploads) {
    if (upload.source.empty()) continue;
    if (!is_few_words(upload)) {
      transfers.upload(upload.source, upload.target);
      continue;
    }
    const int words = static_cast<int>(upload.source.size() / sizeof(uint32_t));
    if (pieces == Packet::kPieces || packet.starts[pieces] + words > Packet::kWords) send();
    std::memcpy(packet.words + packet.starts[pieces], upload.source.data(), upload.source.size());
    packet.targets[pieces] = reinterpret_cast<uint32_t*>(upload.target);
    packet.starts[pieces + 1] = packet.starts[pieces] + words;
    ++pieces;
  }
  send();
}

}  // namespace volley::cuda
