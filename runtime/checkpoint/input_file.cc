#include "runtime/checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/bytes.h"
#include "base/error.h"

namespace volley {
namespace {

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (descriptor_.get() < 0 || fstat(descriptor_.get(), &status) != 0) {
    throw BadInput("cannot read {}: {}", name_, std::strerror(errno));
  }
  if (!S_ISREG(status.st_mode)) throw BadInput("cannot read {}: it is not a regular file", name_);
  size_ = status.st_size;
}

void InputFile::read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw BadInput("cannot read {}: {}", name_, std::strerror(errno));
    if (count == 0) throw BadInput("{} is cut short: it ends before byte {}", name_, offset + bytes.size());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

bool Folder::has(std::string_view file) const {
  std::error_code ignored;
  return exists(symlink_status(path_ / file, ignored));
}

std::unique_ptr<ByteSource> Folder::open(std::string_view file) const {
  return std::make_unique<InputFile>(path_ / file);
}

MappedRange::MappedRange(const InputFile& file, uint64_t offset, size_t size) : lead_(offset % page_bytes()) {
  // Touching a page past the end would kill the process.
  if (offset + size > file.size())
    throw BadInput("{} is cut short: it ends before byte {}", file.name(), offset + size);
  void* start =
      mmap(nullptr, lead_ + size, PROT_READ, MAP_SHARED, file.descriptor_.get(), static_cast<off_t>(offset - lead_));
  if (start == MAP_FAILED) {
    throw Failure("cannot map {} of {}: {}", format_bytes(size), file.name(), std::strerror(errno));
  }
  pages_ = {static_cast<std::byte*>(start), lead_ + size};
  madvise(pages_.data(), pages_.size(), MADV_RANDOM);
}

MappedRange::~MappedRange() { munmap(pages_.data(), pages_.size()); }

void MappedRange::prefetch(size_t offset, size_t size) const {
  const size_t into_page = (lead_ + offset) % page_bytes();
  madvise(pages_.data() + (lead_ + offset - into_page), into_page + size, MADV_WILLNEED);
}

}  // namespace volley
