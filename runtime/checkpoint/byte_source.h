#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace volley {

// A file, here or on a server. Its name starts every error about it.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  virtual const std::string& name() const = 0;
  virtual uint64_t size() const = 0;
  virtual void read(uint64_t offset, std::span<std::byte> bytes) const = 0;
};

// The files of one checkpoint.
class FileSet {
 public:
  virtual ~FileSet() = default;

  virtual std::string name() const = 0;
  virtual bool has(std::string_view file) const = 0;
  // BadInput names the file if it is missing.
  virtual std::unique_ptr<ByteSource> open(std::string_view file) const = 0;
};

}  // namespace volley
