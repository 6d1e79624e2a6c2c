#include "kernels/reference/reference_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/bytes.h"
#include "base/error.h"

namespace volley {
namespace {

class ImmediateUploads final : public UploadQueue {
 public:
  void release(int /*lane*/) override {}
  void start(int /*lane*/, std::span<const Upload> uploads) override {
    for (const Upload& upload : uploads) std::ranges::copy(upload.source, upload.target);
  }
  void await(int /*lane*/) override {}
};

}  // namespace

DeviceMemory ReferenceBackend::allocate(size_t bytes) {
  if (bytes == 0) return {};
  void* block = nullptr;
  if (posix_memalign(&block, sysconf(_SC_PAGESIZE), bytes) != 0) {
    throw DoesNotFit("the host cannot provide {} of memory", format_bytes(bytes));
  }
  return {static_cast<std::byte*>(block), bytes, [](std::byte* data) { std::free(data); }};
}

DeviceMemory ReferenceBackend::map_host(std::span<std::byte> memory) {
  return {memory.data(), memory.size(), [](std::byte* /*data*/) {}};
}

std::unique_ptr<UploadQueue> ReferenceBackend::make_upload_queue() { return std::make_unique<ImmediateUploads>(); }

void ReferenceBackend::upload_bytes(std::span<const std::byte> source, std::byte* target) {
  copy_bytes(source, target);
}

void ReferenceBackend::upload_together(std::span<const Upload> uploads) {
  for (const Upload& upload : uploads) upload_bytes(upload.source, upload.target);
}

void ReferenceBackend::download_bytes(const std::byte* source, std::span<std::byte> target) {
  copy_bytes({source, target.size()}, target.data());
}

void ReferenceBackend::copy_bytes(std::span<const std::byte> source, std::byte* target) {
  std::ranges::copy(source, target);
}

void ReferenceBackend::read_through(std::span<const std::byte> memory) {
  // Memory moves in cache lines, so one byte of each is enough.
  constexpr size_t kCacheLine = 64;
  for_each(static_cast<int>(ceil_div(memory.size(), kMiB)), [&](int piece) {
    const volatile std::byte* bytes = memory.data();
    const size_t end = std::min(memory.size(), (piece + 1) * kMiB);
    for (size_t at = piece * kMiB; at < end; at += kCacheLine) static_cast<void>(std::byte{bytes[at]});
  });
}

void ReferenceBackend::zero_bytes(std::span<std::byte> target) {
  std::fill(target.begin(), target.end(), std::byte{0});
}

void ReferenceBackend::for_each(int count, const std::function<void(int)>& body) {
  for (int index = 0; index < count; ++index) body(index);
}

void ReferenceBackend::note_kernel(std::string_view kernel) {
  if (!kernels_run_.contains(kernel)) kernels_run_.emplace(kernel);
}

void ReferenceBackend::generate(const Matrix& matrix, uint64_t key, float deviation) {
  note_kernel("generate_matrix");
  const size_t pieces = generated_pieces(matrix);
  for_each(matrix.rows, [&](int part) {
    const size_t end = pieces * (part + 1) / matrix.rows;
    for (size_t piece = pieces * part / matrix.rows; piece < end; ++piece) {
      generate_piece(matrix, piece, key, deviation);
    }
  });
}

void ReferenceBackend::generate(const ExpertPool& pool, uint64_t key, ExpertDeviations deviations) {
  note_kernel("generate_experts");
  const size_t pieces = generated_pieces(pool.layout);
  for_each(pool.slots, [&](int slot) {
    for (size_t piece = 0; piece < pieces; ++piece) generate_piece(pool, slot, piece, key, deviations);
  });
}

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace volley
