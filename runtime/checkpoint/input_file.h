#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

#include "base/descriptor.h"
#include "runtime/checkpoint/byte_source.h"

namespace volley {

// A regular file that any number of threads can read at once. BadInput names it whenever it cannot be read.
class InputFile final : public ByteSource {
 public:
  explicit InputFile(const std::filesystem::path& path);

  const std::string& name() const override { return name_; }
  uint64_t size() const override { return size_; }
  void read(uint64_t offset, std::span<std::byte> bytes) const override;

 private:
  friend class MappedRange;

  std::string name_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
};

// The files under a folder on this machine.
class Folder final : public FileSet {
 public:
  explicit Folder(std::filesystem::path path) : path_(std::move(path)) {}

  std::string name() const override { return path_.string(); }
  // A broken link counts, so that opening it gives the error.
  bool has(std::string_view file) const override;
  std::unique_ptr<ByteSource> open(std::string_view file) const override;

 private:
  std::filesystem::path path_;
};

// A part of a file, mapped for scattered reads. It stays valid after the file is closed.
class MappedRange {
 public:
  MappedRange(const InputFile& file, uint64_t offset, size_t size);
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;
  ~MappedRange();

  std::span<const std::byte> bytes() const { return pages_.subspan(lead_); }
  // Starts reading these of its bytes from disk, without waiting for them.
  void prefetch(size_t offset, size_t size) const;

 private:
  size_t lead_;  // mappings start on a page
  std::span<std::byte> pages_;
};

}  // namespace volley
